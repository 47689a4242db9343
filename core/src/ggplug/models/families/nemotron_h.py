"""Nemotron-H: a layer is one block, which is Mamba-2, attention without RoPE, or feed-forward.

Feed-forward blocks have no gate, and a squared ReLU.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggplug.backend import hookimpl
from ggplug.formats.metadata import Metadata
from ggplug.graph import Tensor, Weight, ops
from ggplug.models.kit import (
    NO_ROPE,
    SIGMOID,
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Layer,
    Router,
    Shape,
    Source,
    Spelling,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    attention,
    attention_tensors,
    count,
    embed,
    float_rows,
    layers,
    norm_tensors,
    read_experts,
    read_router,
    route,
    tiny_shape,
    unembed,
)
from ggplug.models.kit.hybrid import ATTENTION, DENSE, RECURRENT, SPARSE, by_layer, read_kinds
from ggplug.models.kit.mamba import (
    MAMBA_RULES,
    Mamba,
    mamba,
    mamba_keys,
    mamba_names,
    mamba_tensors,
    read_mamba_hybrid,
    reorder_mamba_hybrid,
)

_LARGEST = float(np.finfo(np.float32).max)


def nemotron_h(model: Checkpoint, g: Step) -> Tensor:
    x = embed(model, g)
    for layer in layers(model, g):
        if layer.size("feed_forward_length", least=0):
            x = (_sparse if layer.has("ffn_gate_inp") else _dense)(layer, *layer.wanted(x))
            continue
        if layer.size("attention.head_count_kv", least=0):
            y, output = attention(layer, x, NO_ROPE), "attn_output"
        else:
            y, output = mamba(layer, x), "ssm_out"
        x, y = layer.wanted(x, y)
        x = layer.add_projection(x, y, output)
    return unembed(model, g, x)


def _squared_relu(g: Step, x: Tensor) -> Tensor:
    x = g(ops.Clamp(x, 0.0, _LARGEST))
    return g(ops.Mul(x, x))


def _dense(layer: Layer, x: Tensor, suffix: str = "", size: int = 0) -> Tensor:
    size = size or layer.size("feed_forward_length")
    norm, up = layer.weight("attn_norm", x.width), layer.weight(f"ffn_up{suffix}", size, x.width)
    bias = layer.optional(f"ffn_up{suffix}.bias", size)
    hidden = layer.g(ops.NormProject(x, norm, layer.model.eps, (up,), (bias,) if bias else ()))
    return layer.add_projection(x, _squared_relu(layer.g, hidden), f"ffn_down{suffix}")


def _sparse(layer: Layer, x: Tensor) -> Tensor:
    """A shared expert, and routed ones, which may work in a narrower latent space."""
    g, experts = layer.g, layer.size("expert_count")
    y = layer.norm(x, "attn_norm")
    shares, ids = route(layer, y)
    if latent := layer.size("moe_latent_size", 0, least=0):
        y = layer.project(y, "ffn_latent_down", latent)
    size = layer.size("expert_feed_forward_length")
    up = layer.weight("ffn_up_exps", experts, size, y.width)
    down = layer.weight("ffn_down_exps", experts, y.width, size)
    hidden = _squared_relu(g, g(ops.ExpertMatmul(y, up, ids)))
    y = g(ops.WeightedSum(g(ops.ExpertMatmul(hidden, down, ids)), shares))
    x = _dense(layer, x, "_shexp", layer.size("expert_shared_feed_forward_length"))
    return layer.add_projection(x, y, "ffn_latent_up") if latent else g(ops.Add(x, y))


@dataclass(frozen=True)
class Nemotron(Mamba):
    """The `Shape.extra`. With experts, `feed_forward` is the shared one's size."""

    latent: int | None = None


def _keys(shape: Shape) -> dict[str, Any]:
    sizes = {DENSE: shape.feed_forward, SPARSE: shape.experts.feed_forward if shape.experts else 0}
    return mamba_keys(shape) | {
        "attention.layer_norm_epsilon": float(shape.norm_epsilon),
        "feed_forward_length": by_layer(shape, sizes),
        "expert_shared_feed_forward_length": shape.experts and shape.feed_forward,
        "moe_latent_size": shape.extra.latent,
    }


def _defaults(metadata: Metadata) -> dict[str, Any]:
    eps = metadata.get(f"{metadata.text('general.architecture')}.attention.layer_norm_epsilon")
    sigmoid = {"expert_gating_func": SIGMOID, "expert_weights_norm": False}
    return sigmoid | ({} if eps is None else {"attention.layer_norm_rms_epsilon": eps})


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    kind, tensors = shape.extra.kind(layer), norm_tensors(shape, "attn_norm")
    if kind in (RECURRENT, ATTENTION):
        return tensors | (mamba_tensors if kind == RECURRENT else attention_tensors)(shape)
    experts, width = shape.experts if kind == SPARSE else None, shape.width
    suffix = "_shexp" if experts else ""
    tensors[f"ffn_up{suffix}.weight"] = (shape.feed_forward, width)
    tensors[f"ffn_down{suffix}.weight"] = (width, shape.feed_forward)
    if not experts:
        return tensors
    if latent := shape.extra.latent:
        tensors["ffn_latent_down.weight"] = (latent, width)
        tensors["ffn_latent_up.weight"] = (width, latent)
    return tensors | {
        "ffn_gate_inp.weight": (experts.count, width),
        "exp_probs_b.bias": (experts.count,),
        "ffn_up_exps.weight": (experts.count, experts.feed_forward, latent or width),
        "ffn_down_exps.weight": (experts.count, latent or width, experts.feed_forward),
    }


def _kinds(config: Config) -> str:
    types = config.get("layers_block_type") or config.get("layer_types")
    if isinstance(types, list):
        return read_kinds(types, len(types), (RECURRENT, ATTENTION, DENSE, SPARSE))
    return str(config.get("hybrid_override_pattern"))


def _respell(config: Config) -> Config:
    return {
        "kinds": _kinds(config),
        "layer_types": None,
        "num_hidden_layers": len(_kinds(config)),
        "head_dim": config.get("head_dim") or config.get("attention_head_dim", 128),
        "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "num_experts": config.get("n_routed_experts"),
        "partial_rotary_factor": None,
    }


def _sizes(config: Config) -> dict[str, Any]:
    own = Nemotron(
        config["kinds"],
        count(config, "mamba_d_conv", config.get("conv_kernel", 4)),
        count(config, "mamba_num_heads"),
        count(config, "mamba_head_dim"),
        count(config, "ssm_state_size"),
        count(config, "mamba_n_groups", config.get("n_groups", 8)),
    )
    if SPARSE not in own.kinds:
        return {"extra": own}
    return {
        "extra": replace(own, latent=config.get("moe_latent_size")),
        "experts": replace(read_experts(config), router=read_router(config)),
        "feed_forward": count(config, "moe_shared_expert_intermediate_size"),
    }


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    stacked = f"{wanted.name}.up_proj"
    if wanted.module == "ffn_up_exps" and tensors.has(stacked):
        return Source(stacked, float_rows(tensors.take(stacked, wanted.shape)))
    return read_mamba_hybrid(tensors, wanted)


def _mend_ollamas(keys: dict[str, Any], weights: dict[str, Weight]) -> None:
    for name, weight in weights.items():
        if name.endswith(".ffn_latent_down.weight"):
            keys.setdefault("moe_latent_size", weight.row_count)


_OLLAMA = Spelling(
    tensors={"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"},
    mend=_mend_ollamas,
)
_NAMES = mamba_names("mixer") | {
    "token_embd": "embeddings",
    "output_norm": "norm_f",
    "attn_norm": "norm",
    **{f"attn_{name}": f"mixer.{name}_proj" for name in "qkv"},
    "attn_output": "mixer.o_proj",
    **{f"ffn_{name}": f"mixer.{name}_proj" for name in ("up", "down")},
    **{f"ffn_{name}_shexp": f"mixer.shared_experts.{name}_proj" for name in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_exps": "mixer.experts",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_RULES = ConfigRules(
    {"max_position_embeddings": 4096}, {**MAMBA_RULES.fixed, "mlp_hidden_act": ("relu2",)}
)


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"NemotronH": _RULES},
        is_for=lambda config: SPARSE not in _kinds(config),
        respell=_respell,
        rename=lambda name: name.replace("backbone.", "model."),
        sizes=_sizes,
        names=_NAMES,
        read=_read,
        reorder=reorder_mamba_hybrid,
    )
    own = Nemotron("M*-", 4, 4, 64, 32, 2)
    dense = Architecture(
        graph=nemotron_h,
        models="Nemotron-H, Nemotron Nano 2",
        features="Mamba-2, attention without RoPE, a squared ReLU",
        tiny=tiny_shape("nemotron_h", layers=3, extra=own),
        layer_tensors=_layer_tensors,
        keys=_keys,
        defaults=_defaults,
        conversion=conversion,
    )
    experts = replace(TINY_EXPERTS, router=Router(sigmoid=True, biased=True, scale=2.5))
    own = replace(own, kinds="M*E", latent=256)
    sparse = replace(
        dense,
        models="Nemotron 3 Nano and Super",
        features="The same, with experts, optionally in a latent space, and a shared expert",
        tiny=tiny_shape("nemotron_h_moe", layers=3, experts=experts, extra=own),
        spellings=(_OLLAMA, replace(_OLLAMA, architecture="nemotron_h_omni")),
        conversion=replace(conversion, is_for=lambda config: SPARSE in _kinds(config)),
    )
    return [dense, sparse]
