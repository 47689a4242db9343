"""Every case, in the order in which they run."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache

from ggplug.errors import InputError
from ggplug_conformance.cases import (
    caches,
    codebooks,
    contracts,
    encoders,
    experts,
    matrices,
    models,
    recurrent,
    rows,
    sizes,
)
from ggplug_conformance.trial import Case, OpCase

TIERS = ("quick", "full")


@cache
def op_cases() -> tuple[OpCase, ...]:
    # Contract cases reuse an op's last quick case, which should be a small one.
    families = (codebooks, sizes, rows, matrices, caches, experts, recurrent, encoders)
    found = [case for family in families for case in family.cases()]
    return tuple(sorted(found, key=lambda case: case.op))


@cache
def all_cases() -> dict[str, Case | OpCase]:
    found: tuple[Case | OpCase, ...] = (*op_cases(), *contracts.cases(op_cases()), *models.cases())
    return {case.id: case for case in found}


def select(tier: str, patterns: Sequence[str] = ()) -> list[str]:
    """The tier's ids in which a word starts with a pattern. A whole id selects just that case."""
    cases = all_cases()
    in_tier = [case.id for case in cases.values() if case.quick or tier == "full"]
    chosen: set[str] = set()
    for pattern in map(str.lower, patterns or [""]):
        found = [id for id in in_tier if fnmatchcase(f"/{id}", f"*[/,=]{pattern}*")]
        if not found and pattern not in cases:
            raise InputError(
                f"no case of the {tier} tier matches {pattern!r}; --list shows the ids"
            )
        chosen.update([pattern] if pattern in cases else found)
    return [case for case in cases if case in chosen]
