"""Ops, the nodes that apply them, and the graph that lists the nodes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from ggplug.errors import InputError
from ggplug.graph._operands import Array, Counts, Operand, State, Tensor, Weight

T = TypeVar("T")


class Work(NamedTuple):
    """The bytes and the operations that cannot be done without."""

    nbytes: int
    operations: int


@dataclass(frozen=True)
class Op(ABC):
    """One computation. Its fields are its arguments: operands and attributes alike.

    An op grows only by new arguments with defaults, never by new meanings of old ones. An argument
    at its default is not set, so devices that predate it keep the nodes that they can run.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    @abstractmethod
    def results(self) -> tuple[Tensor, ...]:
        """The shape rule: checks the operands and describes the results, not yet named."""

    def arguments(
        self, convert: Callable[[Operand], Any] = lambda operand: operand
    ) -> dict[str, Any]:
        """The arguments that are set, by name, with each operand passed through `convert`."""

        def converted(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(converted, value))
            return convert(value) if isinstance(value, Operand) else value

        return {name: converted(value) for name, value in self._set_arguments.items()}

    def operands(self, kind: type[T]) -> tuple[T, ...]:
        """The operands of one kind: `Tensor`, `Weight`, `KVCache` or `RecurrentState`."""
        if (found := self._by_kind.get(kind)) is None:
            found = self._by_kind[kind] = tuple(
                operand for operand in self._operands if isinstance(operand, kind)
            )
        return found

    @cached_property
    def states(self) -> tuple[State, ...]:
        """The operands that outlive a step."""
        return tuple(operand for operand in self._operands if isinstance(operand, State))

    @cached_property
    def _set_arguments(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @cached_property
    def _by_kind(self) -> dict[type, tuple[Any, ...]]:
        return {}

    @cached_property
    def _operands(self) -> list[Operand]:
        found: list[Operand] = []
        self.arguments(found.append)
        return found

    def require(self, holds: bool, rule: str) -> None:
        """For shape rules: refuses the op unless `holds`."""
        if not holds:
            raise InputError(f"{self.name}: {rule}, in {self}")

    def _substituted(self, tensors: Mapping[Tensor, Tensor]) -> Self:
        changes = self.arguments(
            lambda operand: (
                tensors.get(operand, operand) if isinstance(operand, Tensor) else operand
            )
        )
        return replace(self, **changes)


@dataclass(frozen=True)
class Primitive(Op):
    """An op whose meaning is its NumPy reference."""

    reference: ClassVar[Callable[..., Any]]
    """Takes the set arguments by name: arrays of the live rows for tensors, float arrays for
    weights, `KVArrays` for caches and (slots, size) arrays for recurrent state. Computes in the
    precision of what it is given, and returns one array, a tuple of them, or None."""

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        """Without the bytes of its tensors. `inputs` has the addresses of its state.

        Outside products, a value counts as one operation.
        """
        first = self.operands(Tensor)[0]
        weights = sum(weight.nbytes for weight in self.operands(Weight))
        return Work(weights, live[first.rows] * first.width)


@dataclass(frozen=True)
class Fused(Op):
    """An op whose meaning is its decomposition. A device that lacks it gets the pieces."""

    @abstractmethod
    def decompose(self, g: "Builder") -> tuple[Tensor, ...]:
        """Adds the pieces to `g` and returns the results."""

    def results(self) -> tuple[Tensor, ...]:
        return self.decompose(Builder())


@dataclass(frozen=True)
class Node:
    """An op in a graph. `layer` is the model layer that it belongs to, if any."""

    name: str
    op: Op
    outputs: tuple[Tensor, ...]
    layer: int | None = None

    def pieces(self) -> tuple["Node", ...]:
        """The nodes that give the same outputs from simpler ops. A primitive has none."""
        if not isinstance(self.op, Fused):
            return ()
        g = Builder(prefix=f"{self.name}/", layer=self.layer)
        final = dict(zip(self.op.decompose(g), self.outputs, strict=True))
        return tuple(
            replace(
                piece,
                op=piece.op._substituted(final),
                outputs=tuple(final.get(output, output) for output in piece.outputs),
            )
            for piece in g.nodes
        )

    def primitives(self) -> Iterator["Node"]:
        """This node, decomposed as far as it goes."""
        if not isinstance(self.op, Fused):
            yield self
        for piece in self.pieces():
            yield from piece.primitives()


@dataclass(frozen=True)
class Graph:
    """Nodes in an order that they can run in. Nodes that share state must keep that order."""

    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that are read and that no node makes."""
        made = {output for node in self.nodes for output in node.outputs}
        return tuple(tensor for tensor in self.operands(Tensor) if tensor not in made)

    @property
    def states(self) -> tuple[State, ...]:
        """Every distinct cache and recurrent state, in order of first use."""
        return tuple(dict.fromkeys(state for node in self.nodes for state in node.op.states))

    def operands(self, kind: type[T]) -> tuple[T, ...]:
        """Every distinct operand of one kind, in order of first use."""
        return tuple(
            dict.fromkeys(operand for node in self.nodes for operand in node.op.operands(kind))
        )

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        """What one run cannot do without, to hold against its time."""
        nbytes = sum(tensor.nbytes(live) for tensor in (*self.inputs, *self.outputs))
        operations = 0
        for piece in (piece for node in self.nodes for piece in node.primitives()):
            assert isinstance(piece.op, Primitive)
            work = piece.op.work(inputs, live)
            nbytes, operations = nbytes + work.nbytes, operations + work.operations
        return Work(nbytes, operations)


class Builder:
    """Collects nodes: `y = g(ops.Matmul(x, weight))`."""

    def __init__(self, prefix: str = "", layer: int | None = None) -> None:
        self.nodes: list[Node] = []
        self.layer = layer
        self._prefix = prefix

    def __call__(self, op: Op) -> Tensor:
        """Adds an op that has one result."""
        (output,) = self.add(op)
        return output

    def add(self, op: Op) -> tuple[Tensor, ...]:
        """Adds an op that has any number of results."""
        name = f"{self._prefix}{op.name}.{len(self.nodes)}"
        outputs = tuple(
            replace(result, name=f"{name}:{i}") for i, result in enumerate(op.results())
        )
        self.nodes.append(Node(name, op, outputs, self.layer))
        return outputs

    def finish(self, *outputs: Tensor) -> Graph:
        """The graph of all that was added."""
        return Graph(tuple(self.nodes), outputs)
