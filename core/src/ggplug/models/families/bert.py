"""BERT and RoBERTa: encoders with learned positions, and a layer norm after each block.

Nomic's has RoPE in place of the positions, and SwiGLU in place of GELU.
"""

import re
from dataclasses import replace
from math import prod
from typing import Any

from ggplug.backend import hookimpl
from ggplug.formats.metadata import Metadata
from ggplug.graph import Tensor, ops
from ggplug.models.kit import (
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Layer,
    Rotary,
    Shape,
    Source,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    attention_matrices,
    attention_tensors,
    count,
    embed,
    float_rows,
    glu_tensors,
    layers,
    number,
    pool,
    read_tensor,
    rotary,
    tiny_shape,
)
from ggplug.models.kit.step import POSITIONS, SEGMENTS


def bert(model: Checkpoint, g: Step) -> Tensor:
    positions = model.weight("position_embd.weight", model.context, model.width)
    return _encoder(model, g, g(ops.Add(embed(model, g), g(ops.Lookup(positions, POSITIONS)))))


def nomic_bert(model: Checkpoint, g: Step) -> Tensor:
    return _encoder(model, g, embed(model, g), rotary(model, g))


def _encoder(model: Checkpoint, g: Step, x: Tensor, rope: Rotary | None = None) -> Tensor:
    x = _with_segments(model, g, x)
    weight, bias = (model.weight(f"token_embd_norm.{own}", x.width) for own in ("weight", "bias"))
    x = g(ops.LayerNorm(x, weight, bias, model.eps))
    for layer in layers(model, g):
        x, heads = layer.wanted(x, _attention(layer, x, rope))
        x = layer.layer_norm(layer.add_projection(x, heads, "attn_output"), "attn_output_norm")
        y = _feed_forward(layer, x)
        x = layer.layer_norm(layer.add_projection(x, y, "ffn_down"), "layer_output_norm")
    return pool(model, g, x)


def _with_segments(model: Checkpoint, g: Step, x: Tensor) -> Tensor:
    """RoBERTa has one row for both texts of a pair."""
    if not model.has(name := "token_types.weight"):
        return x
    if (kinds := prod(model.shape(name)[:-1])) == 1:
        return g(ops.Add(x, model.weight(name, x.width)))
    return g(ops.Add(x, g(ops.Lookup(model.weight(name, kinds, x.width), SEGMENTS))))


def _attention(layer: Layer, x: Tensor, rope: Rotary | None) -> Tensor:
    g, size = layer.g, layer.model.key_size
    matrices = attention_matrices(layer, attn_q=x.width, attn_k=x.width, attn_v=x.width)
    q, k, v = (layer.linear(x, weight, bias) for weight, bias in zip(*matrices, strict=True))
    if rope:
        q, k = rope.turn(g, q, size), rope.turn(g, k, size)
    return g(ops.SpanAttention(q, k, v, g.spans(), size, size**-0.5))


def _feed_forward(layer: Layer, x: Tensor) -> Tensor:
    size = layer.size("feed_forward_length")
    up = layer.linear(x, layer.weight("ffn_up", size, x.width), layer.optional("ffn_up.bias", size))
    if layer.has("ffn_gate"):
        return layer.g(ops.Glu(layer.project(x, "ffn_gate", size), up))
    return layer.g(ops.Gelu(up, exact=True))


def _norms(shape: Shape, *modules: str) -> TensorShapes:
    return {f"{module}.{own}": (shape.width,) for module in modules for own in ("weight", "bias")}


def _model_tensors(shape: Shape) -> TensorShapes:
    """`Shape.extra` is the number of segments."""
    tensors = {"token_types.weight": (shape.extra, shape.width)} | _norms(shape, "token_embd_norm")
    if shape.architecture == "bert":
        tensors["position_embd.weight"] = (shape.context, shape.width)
    return tensors


def _bert_tensors(shape: Shape, layer: int) -> TensorShapes:
    matrices = attention_tensors(shape) | glu_tensors(shape)
    del matrices["ffn_gate.weight"]
    biases = {name.replace(".weight", ".bias"): size[:1] for name, size in matrices.items()}
    return matrices | biases | _norms(shape, "attn_output_norm", "layer_output_norm")


def _nomic_tensors(shape: Shape, layer: int) -> TensorShapes:
    matrices = attention_tensors(shape, {"attn_qkv": 3 * shape.width}) | glu_tensors(shape)
    return matrices | _norms(shape, "attn_output_norm", "layer_output_norm")


def _keys(shape: Shape) -> dict[str, Any]:
    return {
        "attention.causal": False,
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": float(shape.norm_epsilon),
    }


def _defaults(metadata: Metadata) -> dict[str, Any]:
    key = f"{metadata['general.architecture']}.attention.layer_norm_epsilon"
    return {"attention.layer_norm_rms_epsilon": metadata.number(key)}


def _bert_config(config: Config) -> Config:
    """RoBERTa's positions start after its padding id."""
    is_roberta = re.search("roberta|camembert", str(config["architectures"]).lower())
    unused = 1 + count(config, "pad_token_id", 1) if is_roberta else 0
    return {
        "max_position_embeddings": count(config, "max_position_embeddings", 512) - unused,
        "rms_norm_eps": number(config, "layer_norm_eps", 1e-12),
    }


_NOMIC_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
    "layer_norm_epsilon": "rms_norm_eps",
    "layer_norm_eps": "rms_norm_eps",
}
_NOMIC_RULES = ConfigRules(
    {"max_position_embeddings": 2048, "rms_norm_eps": 1e-12, "rope_theta": 1000.0},
    {
        **dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), (False,)),
        **dict.fromkeys(("use_rms_norm", "parallel_block"), (False,)),
        "activation_function": ("swiglu",),
        "moe_every_n_layers": (0,),
        "rotary_emb_fraction": (1,),
        "rotary_emb_scale_base": (),
    },
)


def _renamed(name: str) -> str:
    name = re.sub(
        r"^(bert\.|roberta\.)?(encoder\.layers?\.)?", lambda found: "layers." * bool(found[2]), name
    )
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    if wanted.module != "position_embd":
        return read_tensor(tensors, wanted)
    stored = max((*tensors.shape(wanted.name), 0)[0], wanted.shape[0])
    weight = tensors.take(wanted.name, (stored, wanted.shape[1]))
    return Source(weight.name, float_rows(weight.cut("", stored - wanted.shape[0], stored)))


def _is_unread(shape: Shape, name: str) -> bool:
    """The heads of pre-training."""
    return bool(re.match(r"(model\.)?(cls|lm_head|pooler)\.", name))


_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
}
_BERT_NAMES = _EMBEDDINGS | {
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_NOMIC_NAMES = _EMBEDDINGS | {
    "token_embd_norm": "emb_ln",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_up": "mlp.fc11",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}


def _missing_pooler(model: Checkpoint) -> str | None:
    if model.pooling != "rank" or model.has("cls.weight"):
        return None
    return (
        "the file lacks BERT's pooler, which llama.cpp's converter drops, so its scores are "
        "not the model's; load the original repository with -hf"
    )


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    fixed = {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    }
    classes = ("Bert", "Roberta", "XLMRoberta", "Camembert")
    conversion = Conversion(
        classes=dict.fromkeys(classes, ConfigRules({}, fixed)),
        respell=_bert_config,
        rename=_renamed,
        sizes=lambda config: {"extra": count(config, "type_vocab_size", 2)},
        names=_BERT_NAMES,
        read=_read,
        is_unread=_is_unread,
    )
    plain = Architecture(
        graph=bert,
        models="MiniLM, BGE, E5, XLM-RoBERTa, and rerankers made of them",
        features="An encoder, with learned positions and layer norms",
        tiny=tiny_shape("bert", kv_heads=4, extra=2),
        layer_tensors=_bert_tensors,
        model_tensors=_model_tensors,
        keys=_keys,
        defaults=_defaults,
        conversion=conversion,
        is_encoder=True,
        has_final_norm=False,
    )
    nomic = replace(
        plain,
        graph=nomic_bert,
        models="nomic-embed-text v1 and v1.5",
        features="The same, with RoPE and SwiGLU",
        tiny=replace(plain.tiny, architecture="nomic-bert"),
        layer_tensors=_nomic_tensors,
        conversion=replace(
            conversion,
            classes={"NomicBert": _NOMIC_RULES},
            respell=lambda config: {
                ours: config[key] for key, ours in _NOMIC_KEYS.items() if key in config
            },
            names=_NOMIC_NAMES,
        ),
    )
    return [replace(plain, caveat=_missing_pooler), nomic]
