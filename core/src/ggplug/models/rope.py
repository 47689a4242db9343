"""Folds a model's RoPE settings into one table of frequencies, so that no backend sees them."""

import numpy as np

from ggplug.errors import ModelError
from ggplug.graph import Weight
from ggplug.models.checkpoint import Checkpoint


def rope_frequencies(model: Checkpoint) -> Weight:
    rotated = model.size("rope.dimension_count", model.key_size, least=2)
    if rotated % 2 or rotated > model.key_size:
        raise ModelError(f"RoPE cannot turn {rotated} values of a head of {model.key_size}")
    # The head size is checked against a weight before an array of that length is made.
    model.weight("blk.0.attn_q.weight", model.heads * model.key_size, model.width)

    scaling = model.text("rope.scaling.type", "linear")
    factor = model.number("rope.scaling.factor", model.number("rope.scale_linear", 0.0)) or 1.0
    if scaling not in ("none", "linear") and factor != 1:
        raise ModelError(f"unknown RoPE scaling {scaling!r}; ggplug has linear and Llama 3's")
    slowdown = np.full(rotated // 2, factor if scaling == "linear" else 1.0)
    if llama3_factors := model.optional("rope_freqs.weight", rotated // 2):
        slowdown *= llama3_factors.floats()

    base = model.number("rope.freq_base", 10000.0)
    with np.errstate(all="ignore"):
        frequencies = (base ** -(np.arange(0, rotated, 2) / rotated) / slowdown).astype(np.float32)
    if not np.isfinite(frequencies).all():
        raise ModelError(f"the RoPE base {base} and its factors give no finite frequencies")
    return Weight.from_floats("rope.frequencies", frequencies)
