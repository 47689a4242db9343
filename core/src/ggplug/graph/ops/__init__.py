"""Every op, each defined once: its formula, its shape rule, and a reference or a decomposition.

Activations are F32 matrices with one row per token. Heads lie side by side in a row, so that no
op reshapes or aliases anything.
"""

from ggplug.graph.ops._attention import Attention, AxialRope, CopyPages, KVWrite, Rope
from ggplug.graph.ops._elementwise import Add, Clamp, Gelu, Glu, Mul, Scale
from ggplug.graph.ops._experts import ExpertMatmul, Route, WeightedSum
from ggplug.graph.ops._fused import ExpertGlu, MatmulAdd, NormGlu, NormProject, RopeKVWrite
from ggplug.graph.ops._linear import Gather, Hadamard, LayerNorm, Lookup, Matmul, RmsNorm, Slice
from ggplug.graph.ops._recurrent import CausalConv, GatedDelta, SelectiveScan
from ggplug.graph.ops._reductions import LogSumExp, TopK
from ggplug.graph.ops._sampling import Sample
from ggplug.graph.ops._spans import SpanAttention, SpanMean

__all__ = [
    "Add",
    "Attention",
    "AxialRope",
    "CausalConv",
    "Clamp",
    "CopyPages",
    "ExpertGlu",
    "ExpertMatmul",
    "GatedDelta",
    "Gather",
    "Gelu",
    "Glu",
    "Hadamard",
    "KVWrite",
    "LayerNorm",
    "LogSumExp",
    "Lookup",
    "Matmul",
    "MatmulAdd",
    "Mul",
    "NormGlu",
    "NormProject",
    "RmsNorm",
    "Rope",
    "RopeKVWrite",
    "Route",
    "Sample",
    "Scale",
    "SelectiveScan",
    "Slice",
    "SpanAttention",
    "SpanMean",
    "TopK",
    "WeightedSum",
]
