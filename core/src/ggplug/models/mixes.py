"""llama.cpp's mixes: which type each matrix has in a file of a type such as Q4_K_M."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ggplug.formats.metadata import Metadata
from ggplug.graph import DType
from ggplug.models.layout import is_exact

Q2_K, Q3_K, Q4_K, Q5_K, Q6_K = (DType[f"Q{bits}_K"] for bits in range(2, 7))


@dataclass(frozen=True)
class _Place:
    """A matrix's place among `count` of its kind, and what else a rule may ask."""

    index: int
    count: int
    shares_kv: bool
    """Four or more heads share their keys and values, so finer values cost little."""
    has_importance: bool

    @property
    def is_early(self) -> bool:
        return self.index < self.count // 8

    @property
    def is_favoured(self) -> bool:
        """The first and last eighths, and each third between."""
        first, last = self.count // 8, 7 * self.count // 8
        return not first <= self.index < last or (self.index - first) % 3 == 2


_Rule = DType | Callable[[_Place], DType | None] | None


@dataclass(frozen=True)
class Mix:
    """The type of most matrices, and the rules for those that get another."""

    most: DType
    values: _Rule = None
    down: _Rule = None
    attention_output: _Rule = None
    embedding: DType | None = None
    output: DType | None = Q6_K
    experts: DType | None = None
    # Mixtral's attention is a small part of it, so llama.cpp spends more bits there.
    attention_output_of_8_experts: DType | None = None
    kv_of_8_experts: DType | None = DType.Q8_0


def _uniform(most: DType, experts: DType | None = None) -> Mix:
    return Mix(most, output=None, experts=experts, kv_of_8_experts=None)


def _favoured(at: _Place) -> DType | None:
    return Q6_K if at.is_favoured else None


def _iq4(most: DType) -> Mix:
    return Mix(
        most,
        values=lambda at: Q5_K if at.shares_kv else None,
        down=lambda at: Q5_K if at.is_early and not at.has_importance else None,
        attention_output_of_8_experts=Q5_K,
    )


def _without_minimum(most: DType, with_minimum: DType) -> Mix:
    return Mix(most, down=lambda at: with_minimum if at.is_early and at.has_importance else None)


MIXES = {
    **{name: _uniform(DType[name]) for name in ("F32", "F16", "BF16", "Q8_0")},
    "Q6_K": Mix(Q6_K),
    "Q5_K_M": Mix(Q5_K, values=_favoured, down=_favoured),
    "Q5_K_S": Mix(Q5_K),
    "Q4_K_M": Mix(Q4_K, values=_favoured, down=_favoured, attention_output_of_8_experts=Q5_K),
    "Q4_K_S": Mix(
        Q4_K,
        values=lambda at: Q5_K if at.index < 4 else None,
        down=lambda at: Q5_K if at.is_early else None,
        attention_output_of_8_experts=Q5_K,
    ),
    "IQ4_NL": _iq4(DType.IQ4_NL),
    "IQ4_XS": _iq4(DType.IQ4_XS),
    "Q3_K_L": Mix(Q3_K, values=Q5_K, down=Q5_K, attention_output=Q5_K),
    "Q3_K_M": Mix(
        Q3_K,
        values=lambda at: Q5_K if at.index < 2 else Q4_K,
        down=lambda at: Q5_K if at.index < at.count // 16 else Q4_K,
        attention_output=Q4_K,
        attention_output_of_8_experts=Q5_K,
    ),
    "Q3_K_S": Mix(Q3_K, attention_output_of_8_experts=Q5_K),
    "Q2_K": Mix(
        Q2_K,
        values=lambda at: Q4_K if at.shares_kv else Q3_K,
        down=Q3_K,
        attention_output=Q3_K,
        attention_output_of_8_experts=Q5_K,
    ),
    "Q2_K_S": Mix(
        Q2_K,
        values=lambda at: Q4_K if at.shares_kv else None,
        down=lambda at: Q4_K if at.is_early else None,
    ),
    "Q4_0": _without_minimum(DType.Q4_0, DType.Q4_1),
    "Q4_1": Mix(DType.Q4_1),
    "Q5_0": _without_minimum(DType.Q5_0, DType.Q5_1),
    "Q5_1": Mix(DType.Q5_1),
    "TQ1_0": Mix(DType.TQ1_0, embedding=Q4_K),
    "TQ2_0": Mix(DType.TQ2_0, embedding=Q4_K),
    "MXFP4": _uniform(DType.MXFP4),
    "MXFP4_MOE": _uniform(DType.Q8_0, experts=DType.MXFP4),
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

EMBEDDINGS, OUTPUT = ("token_embd.weight", "per_layer_token_embd.weight"), "output.weight"
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
# Small matrices that llama.cpp leaves in their source's type.
_KEPT = re.compile(r"_norm\.weight|ssm_conv1d|shortconv\.conv\.|altup|laurel|per_layer_model_proj")


def is_quantized(tensor: str, shape: tuple[int, ...]) -> bool:
    """Whether a mix has a type for it."""
    is_matrix = tensor.endswith("weight") and max(shape[:-1], default=1) > 1
    return is_matrix and not (is_exact(tensor, shape) or _KEPT.search(tensor))


def mixed_types(
    mix: Mix,
    metadata: Metadata,
    shapes: Mapping[str, tuple[int, ...]],
    has_importance: bool = False,
) -> dict[str, DType]:
    """The type for each tensor that is quantized. It may not fit the rows: see `stored_type`."""
    architecture = metadata.text("general.architecture")
    layers = metadata.integer(f"{architecture}.block_count")
    experts = metadata.integer(f"{architecture}.expert_count", 0)
    heads = _of_first_layer(metadata, f"{architecture}.attention.head_count", 0)
    kv_heads = _of_first_layer(metadata, f"{architecture}.attention.head_count_kv", heads)
    is_70b = layers == 80 and architecture in ("llama", "qwen2") and heads != kv_heads
    in_order = sorted(shapes, key=lambda tensor: (_layer(tensor), tensor))
    values = [tensor for tensor in in_order if _VALUES.search(tensor)]
    downs = [each for each in in_order if "ffn_down" in each and is_quantized(each, shapes[each])]

    def by_rule(rule: _Rule, index: int = 0, count: int = 0) -> DType:
        place = _Place(index, count, 0 < 4 * kv_heads <= heads, has_importance)
        return (rule(place) if callable(rule) else rule) or mix.most

    def type_of(tensor: str) -> DType:
        if mix.output and (tensor == OUTPUT or (tensor in EMBEDDINGS and OUTPUT not in shapes)):
            return DType.Q8_0 if shapes[tensor][-1] % mix.most.block_size else mix.output
        if tensor in EMBEDDINGS:
            return by_rule(mix.embedding)
        if mix.experts and "_exps." in tensor:
            return mix.experts
        if experts == 8 and (tensor in values or "attn_k.weight" in tensor):
            return by_rule(mix.kv_of_8_experts)
        if tensor in values:
            dtype = by_rule(mix.values, values.index(tensor), len(values))
            return Q5_K if is_70b and dtype in (Q3_K, Q4_K) else dtype
        if tensor in downs:
            return by_rule(mix.down, _layer(tensor) if experts > 1 else downs.index(tensor), layers)
        if "attn_output.weight" in tensor:
            return by_rule(
                mix.attention_output_of_8_experts if experts == 8 else mix.attention_output
            )
        return mix.most

    return {name: type_of(name) for name, shape in shapes.items() if is_quantized(name, shape)}


def _layer(tensor: str) -> int:
    found = re.match(r"blk\.([0-9]+)\.", tensor)
    return int(found[1]) if found else -1


def _of_first_layer(metadata: Metadata, key: str, default: int) -> int:
    if isinstance(each := metadata.get(key), np.ndarray) and each.size and each.dtype.kind in "iu":
        return int(each[0])
    return metadata.integer(key, default)
