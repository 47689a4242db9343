"""Adds LoRA adapters to a graph as it is built: x · Wᵀ gains scale × factor × x · Aᵀ · Bᵀ.

The base weights stay as they are stored, and the scale is an input, so one batch serves any mix.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ggplug.graph import Builder, Op, Tensor, Weight, ops
from ggplug.models.kit.step import Strength

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_CUT = re.compile(r"(.+)\[(\d+):(\d+)\]")


class LowRank(NamedTuple):
    """`a` is (rank, inputs), or for the embedding (tokens, rank). `b` is (outputs, rank)."""

    a: Weight
    b: Weight
    factor: float


class Adapter(NamedTuple):
    name: str
    scale: float
    pairs: Mapping[str, LowRank]
    """By the name of the matrix that each changes."""


class Adapters:
    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = adapters
        self.scales = tuple(adapter.scale for adapter in adapters)
        self.strengths: dict[Strength, None] = {}
        self.applied: set[str] = set()

    def add(
        self, g: Builder, add: Callable[[Op], tuple[Tensor, ...]], op: Op
    ) -> tuple[Tensor, ...]:
        """`add` adds an op as it is."""
        match op:
            case ops.NormGlu() | ops.ExpertGlu() if any(map(self._pairs, (op.gate, op.up))):
                return op.decompose(g)
            case ops.NormProject():
                return self._projections(g, op, [*add(op)])
            case ops.Matmul() | ops.MatmulAdd():
                (y,) = add(op)
                for index, pair in self._pairs(op.weight):
                    y = self._raised(g, index, pair, g(ops.Matmul(op.x, pair.a)), y)
            case ops.Lookup():
                (y,) = add(op)
                for index, pair in self._named(op.table.name):
                    y = self._raised(g, index, pair, g(ops.Lookup(pair.a, op.ids)), y)
            case ops.ExpertMatmul():
                (y,) = add(op)
                for index, pair in self._pairs(op.weight):
                    low = self._scaled(g, index, pair, g(ops.ExpertMatmul(op.x, pair.a, op.ids)))
                    y = g(ops.Add(y, g(ops.ExpertMatmul(low, pair.b, op.ids))))
            case _:
                return add(op)
        return (y,)

    def _projections(self, g: Builder, op: ops.NormProject, ys: list[Tensor]) -> tuple[Tensor, ...]:
        """One more op takes the normalized x down for all the siblings of an adapter."""
        changes: dict[int, list[tuple[int, LowRank]]] = {}
        for sibling, weight in enumerate(op.weights):
            for index, pair in self._pairs(weight):
                changes.setdefault(index, []).append((sibling, pair))
        for index, own in changes.items():
            lows = g.add(ops.NormProject(op.x, op.norm, op.eps, tuple(pair.a for _, pair in own)))
            for (sibling, pair), low in zip(own, lows, strict=True):
                ys[sibling] = self._raised(g, index, pair, low, ys[sibling])
        return tuple(ys)

    def _raised(self, g: Builder, index: int, pair: LowRank, low: Tensor, y: Tensor) -> Tensor:
        return g(ops.MatmulAdd(self._scaled(g, index, pair, low), pair.b, y))

    def _scaled(self, g: Builder, index: int, pair: LowRank, low: Tensor) -> Tensor:
        self.strengths[strength := Strength(index, pair.factor, low.rows)] = None
        return g(ops.WeightedSum(low, strength.tensor))

    def _pairs(self, matrix: Weight) -> list[tuple[int, LowRank]]:
        """A tied embedding is the output matrix here, and a matrix may be cut from a larger one."""
        if not (cut := _CUT.fullmatch(matrix.name)):
            return [*self._named(OUTPUT if matrix.name == EMBEDDING else matrix.name)]
        rows = int(cut[2]), int(cut[3])
        return [
            (index, pair._replace(b=pair.b.cut(f"{pair.b.name}{list(rows)}", *rows)))
            for index, pair in self._named(cut[1])
        ]

    def _named(self, name: str) -> Iterator[tuple[int, LowRank]]:
        for index, adapter in enumerate(self._adapters):
            if name in adapter.pairs:
                self.applied.add(name)
                yield index, adapter.pairs[name]
