"""Folds a model's RoPE settings into one table of frequencies, so that no backend sees them."""

from dataclasses import dataclass, replace
from math import log

import numpy as np

from ggplug.errors import ModelError
from ggplug.graph import Array, DType, Tensor, Weight, ops
from ggplug.models.kit.cache import Rotary
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.step import PAGE_SIZE, POSITIONS, Step

SCALINGS = ("none", "linear", "yarn", "longrope")
# No weight has vouched for the head size yet when a table of that length is made.
MAX_ROTATED = 4096


def rotary(model: Checkpoint, g: Step, *, interleaved: bool = False) -> Rotary:
    """RoPE with the model's scaling. Each kind slows some of the frequencies down."""
    pairs = _pairs(model.size("rope.dimension_count", model.key_size), model.key_size)
    base = model.number("rope.freq_base", 10000.0)
    scaling = model.text("rope.scaling.type", "linear")
    if scaling not in SCALINGS:
        raise ModelError(f"unknown RoPE scaling {scaling!r}; ggplug has {', '.join(SCALINGS)}")
    factor, original = _factor(model), _original_length(model)
    magnitude = model.number("rope.scaling.attn_factor", 1.0) * yarn_magnitude(model)

    slowdown = np.full(pairs, 1.0 if scaling == "none" else factor)
    if scaling == "yarn":
        slowed = _yarn_ramp(model, pairs, base, original)
        slowdown = 1 / (slowed / factor + 1 - slowed)
    if factors := model.optional("rope_freqs.weight", pairs):
        slowdown = slowdown * factors.floats()

    def table(length: str) -> Array:
        factors = model.optional(f"rope_factors_{length}.weight", pairs)
        return _frequencies(base, slowdown * factors.floats() if factors else slowdown)

    short, long, change = table("short"), table("long"), None
    if g.settings.pages * PAGE_SIZE > original and not np.array_equal(short, long):
        g.short_length, change = original, Weight.from_floats("rope.long_change", long - short)
    frequencies = Weight.from_floats("rope.frequencies", short)
    return Rotary(frequencies, interleaved, magnitude, change, _axes(model, pairs))


def yarn_magnitude(model: Checkpoint, strength: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by. It is 1 under any other scaling."""
    is_yarn = model.text("rope.scaling.type", "linear") == "yarn"
    return 1 + 0.1 * strength * log(max(_factor(model), 1)) * is_yarn


def query_scales(model: Checkpoint, g: Step) -> Tensor | None:
    """Each token's factor on its queries, in a model where that grows with the position."""
    beta = model.number("attention.temperature_scale", 0.0)
    step = model.size("attention.temperature_length", 0, least=0) or _original_length(model)
    positions = model.context if g.pooling else g.settings.pages * PAGE_SIZE
    if not beta or positions <= step:
        return None
    table = Weight("attention.query_scales", DType.F32, (positions, 1), _Temperatures(beta, step))
    return g(ops.Lookup(table, POSITIONS))


@dataclass(frozen=True)
class _Temperatures:
    """Made when it is read, since a plan tries contexts that no device could hold."""

    beta: float
    step: int
    first: int = 0

    def read(self, rows: range) -> Array:
        steps = (self.first + np.arange(rows.start, rows.stop)) // self.step
        scales: Array = (1 + self.beta * np.log1p(steps)).astype(np.float32)
        return scales.view(np.uint8)

    def cut(self, name: str, rows: range) -> "_Temperatures":
        return replace(self, first=self.first + rows.start)


def _factor(model: Checkpoint) -> float:
    return model.number("rope.scaling.factor", model.number("rope.scale_linear", 0.0)) or 1.0


def _original_length(model: Checkpoint) -> int:
    return model.size("rope.scaling.original_context_length", 0, least=0) or model.context


def _axes(model: Checkpoint, pairs: int) -> Weight | None:
    """Qwen's pairs follow time, row and column in turn, as far as each one's section goes.

    For text the three are equal, so a model that is not to see needs none of this.
    """
    if not (model.image_levels and model.is_array("rope.dimension_sections")):
        return None
    sections, turns = np.array([*model.sizes("rope.dimension_sections"), 0, 0, 0]), np.arange(pairs)
    return Weight.from_floats("rope.axes", turns % 3 * (turns // 3 < sections[turns % 3]))


def local_rotary(model: Checkpoint, head_size: int) -> Rotary:
    """Gemma's RoPE in layers with a window: it has its own base, and is never scaled."""
    rotated = model.size("rope.dimension_count_swa", model.size("rope.dimension_count", head_size))
    base = model.number("rope.freq_base_swa", 10000.0)
    frequencies = _frequencies(base, np.ones(_pairs(rotated, head_size)))
    return Rotary(Weight.from_floats("rope.local_frequencies", frequencies))


def _pairs(rotated: int, head_size: int) -> int:
    if rotated % 2 or rotated > min(head_size, MAX_ROTATED):
        raise ModelError(f"RoPE cannot turn {rotated} values of a head of {head_size}")
    return rotated // 2


def _yarn_ramp(model: Checkpoint, pairs: int, base: float, original: int) -> Array:
    """From 0 for pairs that turn many times in the original context, to 1 for those that do not."""
    fast = model.number("rope.scaling.yarn_beta_fast", 32.0)
    slow = model.number("rope.scaling.yarn_beta_slow", 1.0)
    if base <= 1 or not fast or not slow:
        raise ModelError(f"YaRN cannot work with the base {base} and the betas {fast} and {slow}")
    low, high = (pairs * log(original / (2 * np.pi * turns), base) for turns in (fast, slow))
    if model.flag("rope.scaling.yarn_truncate", True):
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - low) / max(high - low, 0.001), 0, 1)


def _frequencies(base: float, slowdown: Array) -> Array:
    with np.errstate(all="ignore"):
        plain = base ** -(np.arange(len(slowdown)) / len(slowdown))
        frequencies: Array = (plain / slowdown).astype(np.float32)
    if not np.isfinite(frequencies).all():
        raise ModelError(f"the RoPE base {base} and its factors give no finite frequencies")
    return frequencies
