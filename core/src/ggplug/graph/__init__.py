"""What a model computes, as an immutable list of ops that any device can read."""

from ggplug.graph import ops
from ggplug.graph._dtypes import DType
from ggplug.graph._graph import Builder, Fused, Graph, Node, Op, Primitive, Work
from ggplug.graph._operands import (
    Array,
    Counts,
    Extent,
    FileRange,
    KVArrays,
    KVCache,
    Operand,
    RecurrentState,
    State,
    Tensor,
    Weight,
)
from ggplug.graph._rounding import CACHE_TYPES, rounded
from ggplug.graph.ops._elementwise import Activation
from ggplug.graph.ops._sampling import SampleRule

__all__ = [
    "CACHE_TYPES",
    "Activation",
    "Array",
    "Builder",
    "Counts",
    "DType",
    "Extent",
    "FileRange",
    "Fused",
    "Graph",
    "KVArrays",
    "KVCache",
    "Node",
    "Op",
    "Operand",
    "Primitive",
    "RecurrentState",
    "SampleRule",
    "State",
    "Tensor",
    "Weight",
    "Work",
    "ops",
    "rounded",
]
