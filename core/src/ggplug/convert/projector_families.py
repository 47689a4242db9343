"""What each family's vision settings and tensors are called in an `mmproj` file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from ggplug.errors import ModelError
from ggplug.formats.safetensors_reader import BYTES
from ggplug.graph import Weight
from ggplug.models.kit.config import Config, count, number, section
from ggplug.vision.families import gemma4, qwen3vl
from ggplug.vision.pixels import FILTERS

Weights = dict[str, Weight]

_MAX_DEPTH = 1024


class Settings(NamedTuple):
    """All of config.json, then its `vision_config` and the image processor's, with defaults."""

    whole: Config
    vision: Config
    processor: Config


@dataclass(frozen=True, kw_only=True)
class Family:
    projector_type: str
    vision_defaults: Config
    processor_defaults: Config
    keys: Callable[[Settings], dict[str, Any]]
    """Its own metadata, less `clip.vision.`."""
    prefix: str
    """A pattern for the start of the tower's names, which varies with transformers' version."""
    layers: str
    """What comes between that and a layer's number."""
    layer_names: Mapping[str, str]
    names: Mapping[str, str]
    """For the modules and tensors outside the layers. Those that map to "" are never run."""
    adapt: Callable[[Settings, Weights], Weights] = lambda settings, weights: weights
    """Mends the tensors that GGUF stores in another form, once they have their new names."""
    unquantized: tuple[str, ...] = ()
    type_key: str = "clip.projector_type"

    def weights(self, settings: Settings, stored: Mapping[str, Weight]) -> Weights:
        weights = {}
        for name, weight in stored.items():
            start = re.match(rf"(?:model\.)?(?:{self.prefix})\.", name)
            if start and (renamed := self._renamed(name, name[start.end() :])):
                if weight.dtype is BYTES:
                    raise ModelError(f"the tensor {name} must hold floats")
                weights[renamed] = replace(weight, shape=weight.shape or (1,))
        if not weights:
            raise ModelError("config.json describes a vision tower, but the weights hold none")
        return self.adapt(settings, weights)

    def _renamed(self, whole: str, name: str) -> str:
        layer = re.match(rf"{self.layers}\.([0-9]+)\.", name)
        prefix, names = (f"v.blk.{layer[1]}.", self.layer_names) if layer else ("", self.names)
        name = name[layer.end() :] if layer else name
        for old, new in names.items():
            if name == old or name.startswith(f"{old}."):
                # Gemma 4 wraps each matrix in a module that holds its bounds.
                return new and prefix + new + name.removeprefix(old).removeprefix(".linear")
        raise ModelError(f"{self.projector_type} has no place for the tensor {whole}")


def _sized(weights: Weights, name: str, *shape: int) -> Weight:
    if name not in weights:
        raise ModelError(f"the tower lacks the tensor for {name}")
    if (weight := weights[name]).shape != shape:
        raise ModelError(
            f"the tensor {weight.name} has the shape {weight.shape}, "
            f"but config.json implies {shape}"
        )
    return weight


def _require_rope(vision: Config, base: float) -> None:
    """GGUF has no key for a tower's RoPE."""
    rope = section(vision, "rope_parameters")
    if number(rope, "rope_theta", base) != base:
        raise ModelError(f"the tower's rope_theta must be {base}, not {rope['rope_theta']}")


_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_ATTENTION = {f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"}

_SIGLIP_DEFAULTS = {"image_size": 224, "intermediate_size": 3072, "num_hidden_layers": 12}
_SIGLIP_LAYER = {
    **_ATTENTION,
    "self_attn.out_proj": "attn_out",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
_SIGLIP_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "embeddings.position_ids": "",
    "post_layernorm": "v.post_ln",
    "head": "",
}


def _siglip_keys(vision: Config) -> dict[str, Any]:
    return {
        "image_size": count(vision, "image_size"),
        "block_count": count(vision, "num_hidden_layers"),
        "attention.head_count": count(vision, "num_attention_heads"),
        "attention.layer_norm_epsilon": number(vision, "layer_norm_eps", 1e-6),
    }


def _idefics3_keys(settings: Settings) -> dict[str, Any]:
    whole, vision, processor = settings
    side = count(vision, "image_size")
    if count(section(processor, "max_image_size"), "longest_edge", side) != side:
        raise ModelError(f"the processor's max_image_size must be the tower's image_size, {side}")
    longest = count(section(processor, "size"), "longest_edge", 4 * side)
    return _siglip_keys(vision) | {
        "projector.scale_factor": count(whole, "scale_factor", 2),
        "preproc_image_size": longest if processor.get("do_image_splitting", True) else side,
    }


IDEFICS3 = Family(
    projector_type="idefics3",
    vision_defaults=_SIGLIP_DEFAULTS
    | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    processor_defaults=_HALVES | {"resample": FILTERS["lanczos"]},
    keys=_idefics3_keys,
    prefix="vision_model|connector",
    layers=r"encoder\.layers",
    layer_names=_SIGLIP_LAYER,
    names=_SIGLIP_NAMES | {"modality_projection.proj": "mm.model.fc"},
)


def _gemma3_keys(settings: Settings) -> dict[str, Any]:
    patches = count(settings.vision, "image_size") // count(settings.vision, "patch_size")
    tokens = isqrt(count(settings.whole, "mm_tokens_per_image", 256))
    return _siglip_keys(settings.vision) | {"projector.scale_factor": patches // tokens}


def _gemma3_adapt(settings: Settings, weights: Weights) -> Weights:
    """transformers adds 1 to this norm as it runs it. GGUF stores the sum."""
    norm = _sized(weights, "mm.soft_emb_norm.weight", count(settings.vision, "hidden_size"))
    return weights | {"mm.soft_emb_norm.weight": Weight.from_floats(norm.name, norm.floats() + 1)}


GEMMA3 = Family(
    projector_type="gemma3",
    vision_defaults=_SIGLIP_DEFAULTS
    | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16},
    processor_defaults=_HALVES | {"resample": FILTERS["bilinear"]},
    keys=_gemma3_keys,
    prefix=r"vision_tower(?:\.vision_model)?|multi_modal_projector",
    layers=r"encoder\.layers",
    layer_names=_SIGLIP_LAYER,
    names=_SIGLIP_NAMES
    | {
        "mm_input_projection_weight": "mm.input_projection.weight",
        "mm_soft_emb_norm": "mm.soft_emb_norm",
    },
    adapt=_gemma3_adapt,
    unquantized=("mm.input_projection.weight",),
)


def _gemma4_keys(settings: Settings) -> dict[str, Any]:
    _, vision, processor = settings
    _require_rope(vision, gemma4.ROPE_BASE)
    merge, tokens = count(vision, "pooling_kernel_size", 3), count(processor, "max_soft_tokens")
    return {
        "image_size": 224,  # llama.cpp requires the key, though pictures have no one size.
        "block_count": count(vision, "num_hidden_layers", 16),
        "attention.head_count": count(vision, "num_attention_heads", 12),
        "attention.layer_norm_epsilon": number(vision, "rms_norm_eps", 1e-6),
        "projector.scale_factor": merge,
        "image_max_pixels": tokens * (merge * count(vision, "patch_size")) ** 2,
    }


def _gemma4_adapt(settings: Settings, weights: Weights) -> Weights:
    """transformers has a matrix over each pixel's colours. GGUF has a convolution's planes."""
    width, patch = (count(settings.vision, key) for key in ("hidden_size", "patch_size"))
    matrix = _sized(weights, "v.patch_embd.weight", width, patch * patch * 3)
    planes = matrix.floats().reshape(width, patch, patch, 3).transpose(0, 3, 1, 2)
    return weights | {"v.patch_embd.weight": Weight.from_floats(matrix.name, planes)}


GEMMA4 = Family(
    projector_type="gemma4v",
    vision_defaults={"hidden_size": 768, "intermediate_size": 3072, "patch_size": 16},
    processor_defaults={
        "do_normalize": False,
        "image_mean": 0.0,
        "image_std": 1.0,
        "max_soft_tokens": gemma4.TOKENS,
        "resample": FILTERS["bicubic"],
    },
    keys=_gemma4_keys,
    prefix="vision_tower|embed_vision",
    layers=r"encoder\.layers",
    layer_names={
        **_ATTENTION,
        **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
        "self_attn.o_proj": "attn_out",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
    },
    names={
        "patch_embedder.input_proj": "v.patch_embd",
        "patch_embedder.position_embedding_table": "v.position_embd.weight",
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
        "embedding_projection": "mm.input_projection",
    },
    adapt=_gemma4_adapt,
    type_key="clip.vision.projector_type",
)


def _deepstack_layers(settings: Settings) -> list[int]:
    """Qwen 3.5 has none, whatever its config.json says."""
    if settings.whole["model_type"].startswith("qwen3_5"):
        return []
    layers = settings.vision.get("deepstack_visual_indexes", [8, 16, 24])
    if not (isinstance(layers, list) and all(type(layer) is int for layer in layers)):
        raise ModelError(f"deepstack_visual_indexes must list layers, not {layers!r:.60}")
    return layers


def _qwen_keys(settings: Settings) -> dict[str, Any]:
    _, vision, processor = settings
    _require_rope(vision, qwen3vl.ROPE_BASE)
    patch, merge = count(vision, "patch_size"), count(vision, "spatial_merge_size", 2)
    size, area, depth = section(processor, "size"), (patch * merge) ** 2, count(vision, "depth", 27)
    if depth > _MAX_DEPTH:
        raise ModelError(f"depth is {depth}, and no tower has more than {_MAX_DEPTH} layers")
    least = count(processor, "min_pixels", size.get("shortest_edge", qwen3vl.MIN_TOKENS * area))
    most = count(processor, "max_pixels", size.get("longest_edge", qwen3vl.MAX_TOKENS * area))
    # Memory is set aside for the largest picture, and the processor's would take gigabytes.
    most = min(most, qwen3vl.MAX_TOKENS * area)
    return {
        "image_size": isqrt(count(vision, "num_position_embeddings", 2304)) * patch,
        "block_count": depth,
        "attention.head_count": count(vision, "num_heads", 16),
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": merge,
        "is_deepstack_layers": np.isin(np.arange(depth), _deepstack_layers(settings)),
        "image_min_pixels": min(least, most),
        "image_max_pixels": most,
    }


def _qwen_adapt(settings: Settings, weights: Weights) -> Weights:
    """GGUF has a convolution for each of two frames, and numbers DeepStack's mergers by layer."""
    width, patch = (count(settings.vision, key) for key in ("hidden_size", "patch_size"))
    kernel = _sized(weights, "v.patch_embd.weight", width, 3, 2, patch, patch)
    first, second = (
        Weight.from_floats(kernel.name, own) for own in np.moveaxis(kernel.floats(), 2, 0)
    )
    layers = {str(index): layer for index, layer in enumerate(_deepstack_layers(settings))}
    adapted = {}
    for name, weight in weights.items():
        if merger := re.fullmatch(r"v\.deepstack\.([0-9]+)\.(?:linear_)?(.+)", name):
            if merger[1] not in layers:
                raise ModelError(f"deepstack_visual_indexes has no layer for {weight.name}")
            adapted[f"v.deepstack.{layers[merger[1]]}.{merger[2]}"] = weight
        else:
            adapted[name] = weight
    return adapted | {"v.patch_embd.weight": first, "v.patch_embd.weight.1": second}


QWEN3VL = Family(
    projector_type="qwen3vl_merger",
    vision_defaults={"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16},
    processor_defaults={
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "resample": FILTERS["bicubic"],
    },
    keys=_qwen_keys,
    prefix="visual",
    layers="blocks",
    layer_names={
        "attn.qkv": "attn_qkv",
        "attn.proj": "attn_out",
        "norm1": "ln1",
        "norm2": "ln2",
        "mlp.linear_fc1": "ffn_up",
        "mlp.linear_fc2": "ffn_down",
    },
    names={
        "patch_embed.proj": "v.patch_embd",
        "pos_embed": "v.position_embd",
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
        "deepstack_merger_list": "v.deepstack",
    },
    adapt=_qwen_adapt,
)

# By config.json's `model_type`.
FAMILIES = {
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QWEN3VL),
}
