"""The quick cases of the IQ1, IQ2 and IQ3 types. Few shapes keep a GPU's compiling short."""

from collections.abc import Iterator
from itertools import product

from ggplug.backend import CODEBOOK_TYPES
from ggplug.graph import DType
from ggplug_conformance.cases import experts, matrices
from ggplug_conformance.cases.grid import USUAL_CODEBOOK_TYPES, case, odd_width
from ggplug_conformance.trial import OpCase


def cases() -> Iterator[OpCase]:
    for dtype in CODEBOOK_TYPES:
        # With this many rows, a lookup reads nearly all of the largest codebook.
        yield case(True, matrices.lookup, dtype, n=211, k=odd_width(dtype), t=(150,))
        decode = {"k": odd_width(dtype), "t": (1,)}
        yield case(True, matrices.matmul, dtype, n=37, **decode, values="even")
        yield case(True, matrices.matmul_add, dtype, n=19, **decode, addend="bias")
        yield case(True, matrices.norm_project, dtype, n=(19, 17), **decode)
        for build in (matrices.norm_glu, experts.expert_matmul, experts.expert_glu):
            yield case(True, build, dtype, n=19, **decode)
    batches = [*product(USUAL_CODEBOOK_TYPES, ("normal", "extreme"))]
    # These have smaller levels, which a device may sum in fewer bits.
    batches += [(DType.IQ1_M, "extreme"), (DType.IQ3_S, "extreme")]
    for dtype, values in batches:
        sizes = {"n": 37, "k": odd_width(dtype), "t": (2, 3, 4, 29)}
        yield case(True, matrices.matmul, dtype, **sizes, values=values)
