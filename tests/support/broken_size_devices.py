"""More devices with one fault each, which shows only in large steps, indices or activations."""

import numpy as np

from ggplug.graph import Fused, Primitive, Tensor, ops
from support.broken_devices import caught_by
from support.sound_devices import Arena, Half


class WrapsAtRow256(Arena):
    def store(self, node, slot, result):
        slot[:] = result[np.arange(len(result)) % 256] if node.op.name == self.op else result


@caught_by("model/llama/f32,large")
class WrapsInAModel(WrapsAtRow256):
    op = "matmul_add"


class NarrowIndex(Arena):
    """Keeps only the low bits of one argument of one op."""

    def execute(self, executable, node, live):
        tensor = getattr(node.op, self.argument) if node.op.name == self.op else None
        if isinstance(tensor, Tensor):
            executable.view(tensor, live)[:] &= 2**self.bits - 1
            if self.argument == "sequences":  # A GPU reads through junk, where NumPy would raise.
                table = executable.view(node.op.page_table, live)
                table[:] = table.clip(0, node.op.cache.pages - 1)
        super().execute(executable, node, live)


for op in (*Primitive.__subclasses__(), *Fused.__subclasses__()):
    if op.__module__.startswith(ops.__name__) and op not in (ops.KVWrite, ops.CopyPages):
        caught_by(f"{op.name}/")(type(f"{op.__name__}Wraps", (WrapsAtRow256,), {"op": op.name}))

for op, argument, bits in (
    ("lookup", "ids", 16),
    ("gather", "rows", 8),
    *(("copy_pages", it, bits) for it in ("sources", "targets") for bits in (8, 13)),
    *(("expert_matmul", "ids", 8), ("expert_glu", "ids", 8)),
    *((it, "page_table", 13) for it in ("kv_write", "rope_kv_write", "attention")),
    *((it, "sequences", bits) for it in ("kv_write", "attention") for bits in (4, 8)),
    *((it, "slot_table", 8) for it in ("causal_conv", "gated_delta", "selective_scan")),
    *((it, "positions", 16) for it in ("causal_conv", "gated_delta", "selective_scan")),
):
    members = {"op": op, "argument": argument, "bits": bits}
    caught_by(f"{op}/")(type(f"{op}_{argument}_in_{bits}_bits", (NarrowIndex,), members))


@caught_by("top_k/")
class RanksInSixteenBits(Arena):
    def op_top_k(self, x, k):
        values, ids = ops.TopK.reference(x, k)
        return values, ids % 2**16


@caught_by("matmul/q4_k/*overflow")
@caught_by("norm_glu/f16/*overflow")
@caught_by("expert_matmul/q4_k/*overflow")
@caught_by("attention/*overflow")
class OverflowsF16(Half):
    def rounded(self, x):
        return x.astype(np.float16).astype(np.float32)
