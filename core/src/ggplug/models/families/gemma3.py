"""Gemma 3: five layers in six attend to a window, and each block is normalized on both sides."""

from typing import Any

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.formats.metadata import Metadata
from ggplug.graph import Activation, Tensor, Weight, ops
from ggplug.models.kit import (
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Shape,
    Spelling,
    Step,
    TensorShapes,
    attention,
    attention_tensors,
    embed,
    glu,
    glu_tensors,
    layers,
    local_rotary,
    norm_tensors,
    number,
    read_with_norms_from_zero,
    rope_type,
    rotary,
    section,
    tiny_shape,
    unembed,
)

LAYERS_OF_1B, LAYERS_OF_27B = 26, 62


def gemma3(model: Checkpoint, g: Step) -> Tensor:
    window = model.size("attention.sliding_window", 0, least=0)
    local, full = (local_rotary(model, model.key_size), window), (rotary(model, g), None)
    query_heads = model.size("attention.head_count")
    scale = _score_divisor(model.layers, model.width, query_heads, model.key_size) ** -0.5
    x = embed(model, g, model.width**0.5)
    for layer in layers(model, g):
        reach = local if window and layer.slides(period=6) else full
        heads = attention(layer, x, *reach, normalized_heads=True, scale=scale, whole_images=True)
        x, heads = layer.wanted(x, heads)
        x = g(ops.Add(x, layer.norm(layer.project(heads, "attn_output"), "post_attention_norm")))
        y = layer.project(glu(layer, x, activation=Activation.GELU), "ffn_down")
        x = g(ops.Add(x, layer.norm(y, "post_ffw_norm")))
    return unembed(model, g, x, cap=model.number("final_logit_softcapping", 0.0))


def _score_divisor(depth: int, width: int, heads: int, head_size: int) -> float:
    """Scores are divided by its root. The 27B model differs, and files tell it only by depth."""
    return width / heads if depth == LAYERS_OF_27B else head_size


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    return (
        norm_tensors(shape, "attn_norm")
        | attention_tensors(shape, normalized_heads=True)
        | norm_tensors(shape, "ffn_norm", "post_attention_norm", "post_ffw_norm")
        | glu_tensors(shape)
    )


def _mend_ollamas(keys: dict[str, Any], weights: dict[str, Weight]) -> None:
    """All sizes but the 1B scale their positions by 8, and the 1B was given Gemma 2's cap."""
    sizes = Metadata(keys)
    depth = sizes.integer("block_count", 0)
    if depth in (34, 48, LAYERS_OF_27B) or sizes.integer("context_length", 0) >= 131_072:
        keys.setdefault("rope.scaling.factor", 8.0)
    if depth == LAYERS_OF_1B and sizes.number("final_logit_softcapping", 0) == 30:
        del keys["final_logit_softcapping"]


_EPSILON = "attention.layer_norm_rms_epsilon"
_OLLAMA = Spelling(
    signs=(
        *("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image"),
        *("vision.block_count", "dense.0.weight"),
        *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
    ),
    lacks=(_EPSILON,),
    keys={
        "rope.global.freq_base": "rope.freq_base",
        "rope.local.freq_base": "rope.freq_base_swa",
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    },
    defaults={_EPSILON: 1e-6, "rope.freq_base": 1e6},
    mend=_mend_ollamas,
)
_OLLAMA_EMBEDDING = Spelling(
    means="gemma-embedding",
    signs=("dense.0.weight",),
    keys={"attention.causal": None, "attention.sliding_window_pattern": None},
    tensors={"dense.0": "dense_2", "dense.1": "dense_3", "norm": "output_norm"},
)


def seeded_scale(shape: Shape, tensor: str) -> float | None:
    """The graph multiplies the embedding by the root of the width."""
    return shape.width**-0.5 if tensor == "token_embd.weight" else None


def config_keys(shape: Shape, config: Config) -> dict[str, Any]:
    local = section(section(config, "rope_parameters"), "sliding_attention")
    if rope_type(local) != "default" or local.get("partial_rotary_factor", 1) != 1:
        raise ModelError(f"the RoPE parameters {local!r} are not supported in a window")
    cap = "final_logit_softcapping"
    return {
        cap: number(config, cap) if config.get(cap) else 0.0,
        "rope.freq_base_swa": number(local, "rope_theta", number(config, "rope_local_base_freq")),
    }


def _checked_config_keys(shape: Shape, config: Config) -> dict[str, Any]:
    divisor = _score_divisor(shape.layers, shape.width, shape.heads, shape.head_size)
    if number(config, "query_pre_attn_scalar") != divisor:
        raise ModelError(f"a query_pre_attn_scalar other than {divisor} is not supported")
    return config_keys(shape, config)


NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
CONFIG_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    rules = ConfigRules(CONFIG_DEFAULTS | {"query_pre_attn_scalar": 256}, has_window=True)
    conversion = Conversion(
        classes={"Gemma3": rules},
        keys=_checked_config_keys,
        names=NAMES,
        read=read_with_norms_from_zero,
    )
    return [
        Architecture(
            graph=gemma3,
            models="Gemma 3",
            features="Windows, soft-capping",
            tiny=tiny_shape("gemma3", tied_output=True, window=40, period=2),
            layer_tensors=_layer_tensors,
            spellings=(_OLLAMA, _OLLAMA_EMBEDDING),
            seeded_scale=seeded_scale,
            conversion=conversion,
            image_token="<start_of_image>",
        )
    ]
