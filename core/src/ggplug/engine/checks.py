"""Range checks for the numbers that users pass, and for those that a model gives."""

from collections.abc import Iterable
from math import inf, isfinite
from numbers import Integral, Real

from ggplug.errors import InputError, NumericError
from ggplug.graph import DType, Graph, KVCache


def require_integer(name: str, value: object, least: float, most: float = inf) -> None:
    if not (isinstance(value, Integral) and least <= int(value) <= most):
        raise InputError(f"{name} must be a whole number {_span(least, most)}, not {value!r}")


def require_number(name: str, value: object, least: float, most: float) -> None:
    if not (isinstance(value, Real) and value <= most and not value < least):
        raise InputError(f"{name} must be a number {_span(least, most)}, not {value!r}")


def require_ids(ids: Iterable[int]) -> list[int]:
    """Bytes are a sequence of numbers too, but whoever passes them means text."""
    if isinstance(ids, bytes | bytearray | str) or not isinstance(ids, Iterable):
        raise InputError(f"token ids must be a sequence of whole numbers, not {ids!r:.60}")
    return list(ids)


def require_finite(log_sum_exp: Iterable[float], graph: Graph) -> None:
    if all(map(isfinite, log_sum_exp)):
        return
    causes = ["its weights are damaged", "the device is at fault (`ggplug diverge` finds the node)"]
    if any({cache.key_type, cache.value_type} != {DType.F32} for cache in graph.operands(KVCache)):
        causes.append("its keys or values are too large for the cache (try -ctk f32 -ctv f32)")
    raise NumericError(f"the model's logits are not finite: {', or '.join(causes)}")


def _span(least: float, most: float) -> str:
    return f"from {least:,} " + ("up" if most == inf else f"to {most:,}")
