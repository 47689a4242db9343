"""Presents a weight of a type that devices lack as a weight of a type that they have.

A few rows at a time are unpacked, as a device reads them, and `k_quants` packs them again.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import ModelError
from ggplug.formats.k_quants import (
    odd_multiples,
    q2_k,
    q4_k,
    q6_k,
    shifted_ternary,
    symmetric,
    whole_multiples,
)
from ggplug.graph import DType, Weight
from ggplug.graph._codebooks import CODEBOOK_TYPES

_Encoder = Callable[[NDArray[np.float32]], NDArray[np.uint8]]

# Each type maps to the smallest native type that adds little error. docs/files.md has figures.
_ENCODERS: dict[DType, tuple[DType, _Encoder | None]] = {
    DType.Q1_0: (DType.Q2_K, partial(q2_k, fit=whole_multiples, top=15)),
    DType.Q2_0: (DType.Q2_K, partial(q2_k, fit=whole_multiples, top=15)),
    DType.F8_E4M3: (DType.Q8_0, None),
    DType.TQ1_0: (DType.Q2_K, partial(q2_k, fit=symmetric(3), top=1)),
    DType.TQ2_0: (DType.Q2_K, partial(q2_k, fit=symmetric(3), top=1)),
    DType.IQ1_S: (DType.Q2_K, partial(q2_k, fit=shifted_ternary, top=15)),
    DType.IQ1_M: (DType.Q2_K, partial(q2_k, fit=shifted_ternary, top=15)),
    # IQ2's magnitudes are in the ratio 8:25:43, which is close to 3:9:15 and to 6:18:31.
    DType.IQ2_XXS: (DType.Q4_K, partial(q4_k, fit=symmetric(16))),
    # These have a scale for each 16 values. Types with one for 32 round the weights anew, without
    # the importance matrix, and so spoil the few that matter most.
    DType.IQ2_XS: (DType.Q6_K, partial(q6_k, peak=31)),
    DType.IQ2_S: (DType.Q6_K, partial(q6_k, peak=31)),
    DType.IQ3_XXS: (DType.Q4_K, partial(q4_k, fit=odd_multiples)),
    DType.IQ3_S: (DType.Q4_K, partial(q4_k, fit=odd_multiples)),
    # Whichever FP4 magnitude is a group's peak, the smaller ones are 24ths of it.
    DType.NVFP4: (DType.Q6_K, partial(q6_k, peak=24)),
}
# For a device without that type, or rows that its block does not divide.
_FALLBACKS = (DType.Q8_0, DType.F16, DType.F32)
# A piece and NumPy's temporary copies of it stay in the processor's cache.
_PIECE_VALUES = 1 << 17


@dataclass(frozen=True)
class _Reencoded:
    """The rows of `stored` in `dtype`. `scales` multiplies them: one value, or one an expert."""

    stored: Weight
    dtype: DType
    scales: Weight | None = None
    within: tuple[int, int] | None = None
    """Once it is cut: its first row in the weight that the scales are for, and that one's rows."""

    def read(self, rows: range) -> NDArray[np.uint8]:
        import gguf

        width = self.stored.shape[-1]
        small_type, encode = _ENCODERS[self.stored.dtype]
        if self.dtype is not small_type or not encode:
            encode = partial(
                gguf.quants.quantize, qtype=gguf.GGMLQuantizationType(self.dtype.value)
            )
        scales = None if self.scales is None else self.scales.floats()
        start, total = self.within or (0, self.stored.row_count)

        encoded = np.empty((len(rows), self.dtype.nbytes(width)), np.uint8)
        step = max(_PIECE_VALUES // width, 1)
        for first in range(0, len(rows), step):
            piece = rows[first : first + step]
            # A damaged scale must come out as NaN in the logits, not as a warning here.
            with np.errstate(all="ignore"):
                # gguf works on sixteen rows at a time, however short, so it is given one long row.
                own = self.stored.cut(self.stored.name, piece.start, piece.stop)
                own = replace(own, shape=(len(piece) * width,), source=own.read().tobytes())
                values = own.floats().reshape(len(piece), width)
                if scales is not None:
                    values *= scales[(start + np.array(piece)) * len(scales) // total, None]
                blocks = encode(values.reshape(1, -1)).view(np.uint8)
            encoded[first : first + step] = blocks.reshape(len(piece), -1)
        return encoded

    def cut(self, name: str, rows: range) -> "_Reencoded":
        start, total = self.within or (0, self.stored.row_count)
        stored = self.stored.cut(name, rows.start, rows.stop)
        return replace(self, stored=stored, within=(start + rows.start, total))


def original(weight: Weight) -> Weight:
    """The weight as its file stores it."""
    return weight.source.stored if isinstance(weight.source, _Reencoded) else weight


def reencodings(weight: Weight) -> tuple[Weight, ...]:
    """The weight in other types, best first. There are none for a type that devices should have."""
    scales = weight.source.scales if isinstance(weight.source, _Reencoded) else None
    return _reencodings(original(weight), scales)


def fold_scales(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Multiplies each `X.weight` that needs re-encoding by its `X.scale`, as NVFP4 and FP8 do.

    Drops those scales, and the ones that only serve to round activations and caches to FP4 or FP8.
    """
    folded = {
        name: weight
        for name, weight in weights.items()
        if not name.endswith((".input_scale", ".k_scale", ".v_scale"))
    }
    for name, weight in weights.items():
        scale_name = name.removesuffix(".weight") + ".scale"
        # Gemma 4's router applies these, so such experts can run as they are stored.
        is_routers = weight.dtype in CODEBOOK_TYPES and scale_name.endswith("ffn_down_exps.scale")
        if (
            weight.dtype in _ENCODERS
            and not is_routers
            and (scales := folded.pop(scale_name, None))
        ):
            if scales.shape not in ((1,), weight.shape[:-2]):
                raise ModelError(
                    f"{scale_name} has shape {scales.shape}, but {name} of shape {weight.shape} "
                    "takes one scale, or one for each expert"
                )
            folded[name] = _reencodings(weight, scales)[0]
    return folded


def _reencodings(stored: Weight, scales: Weight | None) -> tuple[Weight, ...]:
    if stored.dtype not in _ENCODERS:
        return ()
    return tuple(
        replace(stored, dtype=dtype, source=_Reencoded(stored, dtype, scales))
        for dtype in dict.fromkeys((_ENCODERS[stored.dtype][0], *_FALLBACKS))
        if stored.shape[-1] % dtype.block_size == 0
    )
