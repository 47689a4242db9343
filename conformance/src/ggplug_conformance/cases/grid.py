"""Makes op cases from a function and its arguments, with ids that spell the arguments out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ggplug.backend import CODEBOOK_TYPES
from ggplug.graph import DType
from ggplug_conformance.scenario import Scenario
from ggplug_conformance.trial import OpCase

WEIGHT_TYPES = tuple(
    DType[name]
    for name in (
        *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
        *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"),
        *("IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4"),
    )
)
# One with a scale for each 16 values, and one with a scale for each 32.
USUAL_CODEBOOK_TYPES = (DType.IQ2_S, DType.IQ3_XXS)


def odd_width(dtype: DType) -> int:
    """An odd number of blocks, or a prime."""
    return {1: 211, 32: 288, 256: 768}[dtype.block_size]


def case(quick: bool, build: Callable[..., Scenario], types: Any, **arguments: Any) -> OpCase:
    """`build(draw, types, **arguments)`, whose name is the op's, as `op/types/name=value,…`."""
    details = ",".join(f"{name}={_spelled(value)}" for name, value in arguments.items())
    bound = partial(build, **arguments)
    return OpCase(
        f"{build.__name__}/{_spelled(types)}/{details}", quick, lambda trial: bound(trial, types)
    )


def of_type(dtype: DType, cases: Iterable[OpCase]) -> Iterator[OpCase]:
    """The cases, but all in the full tier for a type with a codebook. Those seven differ only in
    their unpacking, and codebooks.py has their quick cases."""
    return (replace(each, quick=False) if dtype in CODEBOOK_TYPES else each for each in cases)


def _spelled(value: Any) -> str:
    """The value as text that needs no quoting in a shell."""
    if isinstance(value, range):
        return f"{value[0]}..{value[-1]}"
    if isinstance(value, tuple):
        return "+".join(map(_spelled, value))
    return str(value.name if isinstance(value, DType) else value).lower()
