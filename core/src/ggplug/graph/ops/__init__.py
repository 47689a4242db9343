"""Every op, each defined once: its formula, its shape rule, and a reference or a decomposition.

Activations are F32 matrices with one row per token. Heads lie side by side in a row, so that no
op reshapes or aliases anything.
"""

from ggplug.graph.ops._attention import Attention, CopyPages, KVWrite, Rope
from ggplug.graph.ops._fused import MatmulAdd, NormGlu, NormProject, RopeKVWrite
from ggplug.graph.ops._linear import Add, Gather, Glu, Lookup, Matmul, RmsNorm
from ggplug.graph.ops._reductions import LogSumExp, TopK

__all__ = [
    "Add",
    "Attention",
    "CopyPages",
    "Gather",
    "Glu",
    "KVWrite",
    "LogSumExp",
    "Lookup",
    "Matmul",
    "MatmulAdd",
    "NormGlu",
    "NormProject",
    "RmsNorm",
    "Rope",
    "RopeKVWrite",
    "TopK",
]
