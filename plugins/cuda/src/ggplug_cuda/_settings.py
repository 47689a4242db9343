"""The user's options, and the precision that each node gets from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from ggplug.backend import InputError, Precision
from ggplug.graph import DType, Op, Weight, ops

# From the finest to the coarsest.
PRECISIONS = (Precision.F32, Precision.TF32, Precision.F16, Precision.INT8)
ROUNDING_OPS = (
    *("attention", "expert_glu", "expert_matmul"),
    *("matmul", "matmul_add", "norm_glu", "norm_project", "span_attention"),
)


class Path(StrEnum):
    """A way to multiply by a matrix."""

    MATVEC = "matvec"
    F16_TILES = "f16_tiles"
    INT8_TILES = "int8_tiles"
    BLAS = "blas"


class Feature(StrEnum):
    """An optional fast path. Without any, the plugin runs `matvec` and attention in f32, one launch
    at a time. A feature is listed after those that it builds on."""

    F16_TILES = "f16_tiles"
    WGMMA = "wgmma"
    INT8_TILES = "int8_tiles"
    BLAS = "blas"
    ATTENTION_DECODE = "attention_decode"
    ATTENTION_PREFILL = "attention_prefill"
    MERGING = "merging"
    OVERLAP = "overlap"
    GRAPHS = "graphs"


# Each has an option that turns it off.
SWITCHED = (Feature.GRAPHS, Feature.OVERLAP, Feature.WGMMA)


@dataclass(frozen=True)
class Settings:
    """`path`, if set, takes every product that it can."""

    features: frozenset[Feature] = frozenset(Feature)
    fusion: bool = True
    path: Path | None = None
    precisions: Mapping[str, Precision] = field(default_factory=dict)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        precisions = {}
        for entry in filter(None, str(options.get("cuda_precision", "")).lower().split(",")):
            op, _, name = (part.strip() for part in entry.partition("="))
            if op not in ROUNDING_OPS or name not in PRECISIONS:
                raise InputError(
                    f"--cuda-precision takes OP=PRECISION, not {entry!r}; the ops are "
                    f"{', '.join(ROUNDING_OPS)}, and the precisions {', '.join(PRECISIONS)}"
                )
            precisions[op] = Precision(name)
        path = options.get("cuda_path")
        if path is not None and path not in list(Path):
            raise InputError(f"--cuda-path takes one of {', '.join(Path)}, not {path!r}")
        off = {feature for feature in SWITCHED if not options.get(f"cuda_{feature}", True)}
        fusion = bool(options.get("cuda_fusion", True))
        return cls(frozenset(Feature) - off, fusion, Path(path) if path else None, precisions)

    def allows(self, path: Path) -> bool:
        return path is Path.MATVEC or Feature(path) in self.features

    def matrix_precision(self, op: Op, weight: Weight) -> Precision:
        """Only quantized weights can use int8, and F32 ones stay exact unless the user says so."""
        asked = self.precisions.get(op.name, Precision.INT8)
        if asked is not Precision.INT8 or weight.dtype.block_size > 1:
            return asked
        return Precision.F32 if weight.dtype is DType.F32 else Precision.F16

    def precision(self, op: Op) -> Precision:
        """The coarsest that the op uses."""
        if isinstance(op, ops.Attention | ops.SpanAttention):
            # An F32 cache is the remedy for keys or values that overflow f16.
            is_f32 = isinstance(op, ops.Attention) and (
                op.cache.key_type is op.cache.value_type is DType.F32
            )
            asked = self.precisions.get(op.name, Precision.F32 if is_f32 else Precision.F16)
            return Precision.F32 if asked in (Precision.F32, Precision.TF32) else Precision.F16
        matrices = (weight for weight in op.operands(Weight) if len(weight.shape) > 1)
        used = (self.matrix_precision(op, matrix) for matrix in matrices if op.name in ROUNDING_OPS)
        return max(used, key=PRECISIONS.index, default=Precision.F32)
