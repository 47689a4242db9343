"""Draws a token in whole numbers, so that the host and every device draw the same one."""

from dataclasses import dataclass
from functools import cache
from math import log
from typing import NamedTuple

import numpy as np

from ggplug.graph._dtypes import DType
from ggplug.graph._graph import Primitive
from ggplug.graph._operands import Array, Tensor
from ggplug.graph.ops._rules import is_floats, is_table

# So that a row's weights add up to ONE at most.
MAX_CANDIDATES = 64
ONE = 2**30
_LOGIT_UNIT, _LARGEST_LOGIT = 2**16, 32_767
_UNTEMPERED = 1_512_775  # 2²⁰ / ln 2
_LN_2 = 45_426  # 2¹⁶ ln 2


class SampleRule(NamedTuple):
    """A row of `Sample.rules`."""

    top_k: int
    reach: int
    top_p: int
    rate: int
    number: int = 0

    @classmethod
    def of(cls, top_k: int, top_p: float, min_p: float, temperature: float) -> "SampleRule":
        """For these settings, with a `temperature` from 0.001 to 1,000."""
        reach = int(-log(min_p) * _LOGIT_UNIT) if min_p else 2**31 - 1
        return cls(top_k, reach, int(top_p * ONE), round(_UNTEMPERED / temperature))

    def at(self, chance: float) -> "SampleRule":
        """The same, with a random number from 0 up to 1."""
        return SampleRule(*self[:-1], int(chance * ONE))

    def rank(self, logits: Array) -> int:
        """Which of one row's candidates it draws."""
        bounded = np.fmin(np.fmax(logits[: max(self.top_k, 1)], -_LARGEST_LOGIT), _LARGEST_LOGIT)
        fixed = (bounded * _LOGIT_UNIT).astype(np.int64)
        gaps = np.maximum(fixed[0] - fixed, 0)
        kept = int(np.count_nonzero(gaps <= self.reach))
        if kept > 1 and self.top_p < ONE:
            mass = _weights(gaps, _UNTEMPERED).cumsum()
            kept = min(kept, int(mass.searchsorted(int(mass[-1]) * self.top_p // ONE)) + 1)
        if kept == 1:
            return 0
        mass = _weights(gaps[:kept], self.rate).cumsum()
        return int(mass[:-1].searchsorted(int(mass[-1]) * self.number // ONE, "right"))


@dataclass(frozen=True)
class Sample(Primitive):
    """y = the id that each row draws from its candidates, by top-k, top-p, min-p and temperature

    `logits` and `ids` are the results of `top_k`, at most 64 wide. A row of `rules` is (top_k,
    reach, top_p, rate, number), none of them negative, and `number` is the random one. No float
    is rounded and each division rounds down, so all devices give the same id:

    - The candidates are the first max(top_k, 1). fixed[i] is 2¹⁶ × logits[i], clamped to ±32,767
      first, with its fraction cut off, and gap[i] = max(fixed[0] − fixed[i], 0).
    - weight(gap, rate) is about 2^(24 − gap × rate / 2³⁶). With e = gap × rate / 2²² and
      t = (e mod 2¹⁴) × 45,426, p starts at 2³⁰ and becomes 2³⁰ − p × t / 2³⁰ / n for n = 6 to 1.
      The weight is p / 2^(6 + e / 2¹⁴).
    - As many candidates are kept as have gap ≤ reach. If top_p < 2³⁰, they are also no more than
      the fewest whose weights at the rate 1,512,775 reach top_p × (all candidates' weights) / 2³⁰.
    - The draw is the first at which the running sum of weights at `rate` is over
      number × (the kept ones' weights) / 2³⁰, or else the last that is kept.

    A row that holds NaN gives any of its ids.
    """

    logits: Tensor
    ids: Tensor
    rules: Tensor

    def results(self) -> tuple[Tensor, ...]:
        rows, width = self.logits.rows, self.logits.width
        self.require(
            is_floats(self.logits) and width <= MAX_CANDIDATES,
            f"logits must be an F32 matrix, at most {MAX_CANDIDATES} wide",
        )
        self.require(is_table(self.ids, rows) and self.ids.width == width, "each logit needs an id")
        self.require(
            is_table(self.rules, rows) and self.rules.width == len(SampleRule._fields),
            "each row needs a rule",
        )
        return (Tensor("", DType.I32, rows),)

    @staticmethod
    def reference(logits: Array, ids: Array, rules: Array) -> Array:
        ranks = [
            SampleRule(*rule).rank(row) for row, rule in zip(logits, rules.tolist(), strict=True)
        ]
        return ids[np.arange(len(ids)), np.array(ranks, np.intp)]


def _weights(gaps: Array, rate: int) -> Array:
    exponents = gaps * rate >> 22
    weights: Array = _fractional_powers()[exponents & 0x3FFF] >> (exponents >> 14)
    return weights


@cache
def _fractional_powers() -> Array:
    """2^(24 − i / 2¹⁴) for each i, from the series of exp."""
    t, powers = np.arange(2**14, dtype=np.int64) * _LN_2, np.full(2**14, ONE, np.int64)
    for n in range(6, 0, -1):
        powers = ONE - (powers * t >> 30) // n
    return powers >> 6
