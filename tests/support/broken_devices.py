"""Devices with one fault each, and the quick cases that must catch it.

Faults in matrix products sit on an INT8 device, where the tolerance is at its widest.
"""

import mmap
import os
import threading
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from ggplug.backend import Finished, Pending, Precision, Support
from ggplug.graph import DType, KVCache, Weight, ops
from support.sound_devices import Arena, Half, Int8, Queued, quantized

BROKEN = []


def caught_by(pattern, outcome="wrong"):
    def register(device_class):
        BROKEN.append((device_class, pattern, outcome))
        return device_class

    return register


class Repacking(Int8):
    """Damages the blocks of one type as it loads them."""

    def load(self, weights):
        handle = super().load(weights)
        for weight in weights.uses:
            if weight.dtype is self.damaged:
                blocks = weight.read().copy().reshape(-1, weight.dtype.block_bytes)
                self.damage(blocks)
                handle.value[weight] = replace(weight, source=blocks.tobytes()).floats()
        return handle


@caught_by("matmul/q4_0")
class SwappedNibbles(Repacking):
    damaged = DType.Q4_0

    def damage(self, blocks):
        blocks[:, 2:] = blocks[:, 2:] << 4 | blocks[:, 2:] >> 4


@caught_by("matmul/q6_k")
class NeighboursScaleOnOneSubBlock(Repacking):
    damaged = DType.Q6_K

    def damage(self, blocks):
        blocks[:, 207] = blocks[:, 206]


@caught_by("matmul/q4_k")
class LostLowBitOfOneScale(Repacking):
    damaged = DType.Q4_K

    def damage(self, blocks):
        blocks[:, 15] &= 0xFE


@caught_by("matmul/q5_0")
class LostFifthBitOfOneValue(Repacking):
    damaged = DType.Q5_0

    def damage(self, blocks):
        blocks[:, 5] &= 0x7F


@caught_by("matmul/q8_0")
class SkipsTheLastColumnOfWideRows(Int8):
    def op_matmul(self, x, weight):
        end = -1 if x.shape[1] > 1024 else None
        return super().op_matmul(x[:, :end], weight[:, :end])


@caught_by("matmul/q5_k/*even")
class SkipsOneColumnInMatVec(Int8):
    def op_matmul(self, x, weight):
        return super().op_matmul(x * ((np.arange(x.shape[1]) != 100) | (len(x) > 1)), weight)


@caught_by("matmul/iq4_xs")
class SkipsRowsPastTheLastTile(Int8):
    def store(self, node, slot, result):
        end = slot.shape[1] // 16 * 16
        slot[:, :end] = result[:, :end]


@caught_by("matmul/q4_1")
class SkipsARemainderOfFiveTokens(Int8):
    def store(self, node, slot, result):
        end = -1 if len(slot) % 6 == 5 else None
        slot[:end] = result[:end]


@caught_by("matmul/q8_0/*extreme")
class SaturatesInt16(Int8):
    """Adds four products in 16 bits, where two fit."""

    def op_matmul(self, x, weight):
        (a, a_scales), (b, b_scales) = quantized(x, 32), quantized(weight, 32)
        fours = np.einsum("tfi,nfi->tnf", a.reshape(len(a), -1, 4), b.reshape(len(b), -1, 4))
        return (fours.clip(-32768, 32767) * a_scales[:, None, ::4] * b_scales[:, ::4]).sum(axis=2)


@caught_by("matmul/q8_0/*zeros")
class DividesByAZeroScale(Int8):
    def op_matmul(self, x, weight):
        scales = quantized(x, 32)[1]
        return (np.round(x / scales) * scales) @ weight.T


@caught_by("matmul/q8_0")
class RoundsToFiveBits(Int8):
    steps = 15


@caught_by("matmul/f16/*constant=20")
class AccumulatesInF16(Half):
    def op_matmul(self, x, weight):
        return super().op_matmul(x, weight).astype(np.float16)


@caught_by("matmul/f32")
class ClaimsMorePrecisionThanItHas(Half):
    precision = Precision.F32


@caught_by("matmul/f32")
class AddsToAnOutputThatItNeverCleared(Arena):
    def store(self, node, slot, result):
        slot[:] = 0 * slot + result


@caught_by("lookup")
class IdsInSixBits(Arena):
    def op_lookup(self, table, ids):
        return table[ids % 64]


@caught_by("rms_norm")
class FixedEps(Arena):
    def op_rms_norm(self, x, weight, eps):
        return ops.RmsNorm.reference(x, weight, 1e-5)


@caught_by("glu/")
class OverflowingSigmoid(Arena):
    def op_glu(self, gate, up):
        return gate * np.exp(gate) / (1 + np.exp(gate)) * up


@caught_by("rope/")
class OneRopeStyle(Arena):
    def op_rope(self, x, positions, frequencies, head_size, interleaved):
        return ops.Rope.reference(x, positions, frequencies, head_size, False)


@caught_by("rope/")
class PositionsInSixteenBits(Arena):
    def op_rope(self, x, positions, frequencies, head_size, interleaved):
        return ops.Rope.reference(x, positions % 2**16, frequencies, head_size, interleaved)


@caught_by("top_k")
class HigherIdFirstAmongEquals(Arena):
    def op_top_k(self, x, k):
        values, ids = ops.TopK.reference(x[:, ::-1], k)
        return values, x.shape[1] - 1 - ids


@caught_by("sample")
class WeighsInFloats(Arena):
    def op_sample(self, logits, ids, rules):
        def weights(gaps, rate):
            return (2 ** (24 - gaps * (rate / 2**36))).astype(np.int64)

        with patch("ggplug.graph.ops._sampling._weights", weights):
            return ops.Sample.reference(logits, ids, rules)


@caught_by("top_k/*nan")
class NoIdForNan(Arena):
    def op_top_k(self, x, k):
        values, ids = ops.TopK.reference(x, k)
        return values, np.where(np.isnan(values), -1, ids)


@caught_by("log_sum_exp")
class SwallowsNan(Arena):
    def op_log_sum_exp(self, x):
        return ops.LogSumExp.reference(np.where(np.isnan(x), -np.inf, x))


class Attending(Arena):
    """Changes attention's arguments."""

    def op_attention(self, cache, q, positions, sequences, page_table, scale, window=None):
        arguments = locals().copy()
        del arguments["self"]
        return ops.Attention.reference(**arguments | self.changes(**arguments))


@caught_by("attention/f16+f16/*past=1024")
class MaskEndsOneEarlyDeepInTheCache(Attending):
    def changes(self, positions, **_):
        return {"positions": positions - (positions > 1000)}


@caught_by("attention/f16+f16/*window")
class WindowOneShort(Attending):
    def changes(self, window, **_):
        return {"window": window and max(window - 1, 1)}


@caught_by("attention/f16+f16/*scale")
class IgnoresTheScale(Attending):
    def changes(self, cache, **_):
        return {"scale": cache.keys.shape[3] ** -0.5}


@caught_by("attention/f16+f16")
class TakesSequencesToBeContiguous(Attending):
    def changes(self, positions, sequences, **_):
        order = np.argsort(sequences, kind="stable")
        return {"positions": positions[order], "sequences": sequences[order]}


@caught_by("attention/f32+f16")
class MasksByMultiplyingWithZero(Attending):
    def changes(self, cache, **_):
        whole_page = cache.values.astype(np.float32).sum(axis=1, keepdims=True)
        return {"cache": replace(cache, values=cache.values + 0 * whole_page)}


@caught_by("attention/f16+f16/*twenties")
class ScoresInF16(Attending):
    precision = Precision.F16

    def changes(self, cache, q, **_):
        size = cache.keys.shape[3]
        scores = q.reshape(-1, size) @ np.nan_to_num(cache.keys[0, 0, 0]).astype(np.float32)
        return {"q": q + 0 * scores.astype(np.float16).max(initial=0)}


@caught_by("kv_write/f32+f32")
class StoresF32AsF16(Arena):
    def op_kv_write(self, cache, k, v, positions, sequences, page_table):
        ops.KVWrite.reference(cache, k.astype(np.float16), v, positions, sequences, page_table)


@caught_by("rope_kv_write/f16+f16")
class WritesRowsPastTheLiveCount(Arena):
    def execute(self, executable, node, live):
        op = node.op
        if isinstance(op, ops.RopeKVWrite):
            live = executable.part.capacity
            table = executable.view(op.page_table, live)
            table[:] = table.clip(0, op.cache.pages - 1)
        super().execute(executable, node, live)


@caught_by("copy_pages")
class CopiesOnlyKeys(Arena):
    def op_copy_pages(self, cache, sources, targets):
        cache.keys[targets] = cache.keys[sources]


@caught_by("contract/reuse")
class NormalizesItsInputInPlace(Arena):
    def execute(self, executable, node, live):
        super().execute(executable, node, live)
        if isinstance(node.op, ops.NormGlu):
            executable.view(node.op.x, live)[:] *= executable.bindings.weights.value[node.op.norm]


@caught_by("contract/tied")
class RepacksATiedWeightForMatmulAlone(Arena):
    def load(self, weights):
        handle = super().load(weights)
        self.repacked = any(
            isinstance(it.op, ops.Matmul) for n in weights.uses.values() for it in n
        )
        return handle

    def op_lookup(self, table, ids):
        return table[ids, :: -1 if self.repacked else 1]


@caught_by("contract/replay")
class SkipsAnInputThatItHasSeen(Arena):
    def submit(self, executable, inputs, live, wanted):
        seen = vars(executable).setdefault("seen", {})
        first = {it: seen.setdefault(id(x), (x, np.array(x)))[1] for it, x in inputs.items()}
        return super().submit(executable, first, live, wanted)


@caught_by("contract/tickets")
class ReadsInputsLate(Queued):
    def consume(self, inputs):
        return inputs


@caught_by("contract/tickets")
class RunsTheLastTicketFirst(Queued):
    def drain(self):
        self.queue.reverse()
        super().drain()


@caught_by("contract/tickets")
class ResultsAreViewsOfSlots(Arena):
    def download(self, array):
        return array


@caught_by("contract/pending", "crashed")
class TakesOnlyArrays(Arena):
    def submit(self, executable, inputs, live, wanted):
        assert not any(isinstance(it, Pending) for it in inputs.values())
        return super().submit(executable, inputs, live, wanted)


@caught_by("contract/wanted")
class SkipsARunThatWantsNothing(Arena):
    def submit(self, executable, inputs, live, wanted):
        return super().submit(executable, inputs, live, wanted) if wanted else Finished({})


@caught_by("contract/threads", "crashed")
class BoundToOneThread(Arena):
    def __init__(self):
        super().__init__()
        self.context = threading.local()
        self.context.current = True

    def execute(self, executable, node, live):
        assert self.context.current
        super().execute(executable, node, live)


@caught_by("contract/state")
class SharesCachesOfOneShape(Arena):
    def allocate(self, spec):
        handle = super().allocate(spec)
        if isinstance(spec, KVCache):
            made = vars(self).setdefault("made", {})
            handle.value = made.setdefault(replace(spec, name=""), handle.value)
        return handle


@caught_by("contract/footprint")
class FootprintOfTheStoredSize(Arena):
    def footprint(self, thing):
        if hasattr(thing, "uses"):
            return sum(weight.nbytes for weight in thing.uses)
        return super().footprint(thing)


@caught_by("contract/footprint")
class LeaksOnEveryRun(Arena):
    def execute(self, executable, node, live):
        with self._ledger.taking(64):
            pass
        super().execute(executable, node, live)


@caught_by("contract/footprint")
class NeverFrees(Arena):
    def free(self, handle):
        pass


@caught_by("contract/close")
class CloseFreesNothing(Arena):
    def close(self):
        pass


HOARD = []


@caught_by("contract/leaks")
class KeepsAFileAfterClose(Arena):
    def __init__(self):
        super().__init__()
        HOARD.append(open(os.devnull))  # noqa: PTH123, SIM115


@caught_by("contract/leaks")
class LeaksWhatItDoesNotCount(Arena):
    def submit(self, executable, inputs, live, wanted):
        # Mapped, so that it cannot come from what earlier tests have freed.
        HOARD.append(pages := mmap.mmap(-1, 20_480))
        pages.write(bytes(len(pages)))
        return super().submit(executable, inputs, live, wanted)


@caught_by("contract/out_of_memory", "crashed")
class RaisesMemoryError(Arena):
    def load(self, weights):
        if self.footprint(weights) > 2**34:
            raise MemoryError
        return super().load(weights)


@caught_by("contract/supports", "crashed")
class RaisesOnAnUnknownType(Arena):
    def supports(self, node):
        assert all(it.dtype is not DType.NVFP4 for it in node.op.operands(Weight))
        return super().supports(node)


@caught_by("matmul/q5_1", "crashed")
class FalseClaim(Arena):
    def load(self, weights):
        if any(it.dtype is DType.Q5_1 for it in weights.uses):
            raise NotImplementedError("Q5_1")
        return super().load(weights)


@caught_by("contract/claims")
class ClaimsNothing(Arena):
    def __init__(self):
        super().__init__()
        self.ops = {"add": self.ops["add"]}

    def supports(self, node):
        return Support.no("it is not written yet")


@caught_by("model/qwen3/f32")
class OneLayersCacheForAll(Arena):
    def compile(self, part, bindings):
        first = next(iter(bindings.caches.values()), None)
        return super().compile(
            part, replace(bindings, caches=dict.fromkeys(bindings.caches, first))
        )
