"""More devices with one fault each: in quantized caches, experts and recurrent state."""

from dataclasses import replace

import numpy as np

from ggplug.graph import Activation, DType, RecurrentState, ops
from ggplug.graph._rounding import rounded
from support.broken_devices import caught_by
from support.sound_devices import Arena, Encoding, Half, Int8


def q8_0(x, to_whole=np.rint, scale_type=np.float16):
    """For heads that 32 divides, or that lie side by side without padding."""
    rows = x.reshape(len(x), x.shape[1] * x.shape[2])
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 32))).reshape(-1, 32)
    d = (np.abs(blocks).max(axis=1, keepdims=True) / 127).astype(scale_type).astype(np.float32)
    decoded = d * np.nan_to_num(to_whole(blocks / d)).clip(-127, 127)
    return decoded.reshape(len(x), -(-rows.shape[1] // 32) * 32)[:, : rows.shape[1]]


class OnTensorCores(Encoding, Half):
    """Faults in a cache sit on an F16 device, whose tolerance is the wider."""


@caught_by("kv_write/q8_0")
@caught_by("rope_kv_write/q8_0")
@caught_by("rope_kv_write/q4_k")
class DoesNotQuantize(OnTensorCores):
    def encoded(self, dtype, x):
        return x


@caught_by("attention/q8_0+q8_0/size=64")
class TruncatesQuants(OnTensorCores):
    def encoded(self, dtype, x):
        return q8_0(x, np.trunc)


@caught_by("attention/q8_0+q8_0/size=64")
class KeepsTheScaleInF32(Encoding):
    def encoded(self, dtype, x):
        return q8_0(x, scale_type=np.float32)


@caught_by("kv_write/q8_0")
class DoesNotPadHeads(OnTensorCores):
    def encoded(self, dtype, x):
        return q8_0(x)


@caught_by("kv_write/q4_k")
class PadsWithTheNextHead(OnTensorCores):
    def encoded(self, dtype, x):
        size = x.shape[2]
        padded = np.concatenate([x, np.roll(x, -1, axis=1)[..., : -size % 32]], axis=2)
        return rounded(dtype, padded)[..., :size]


@caught_by("kv_write/q4_k")
class OneBlockForEachHead(OnTensorCores):
    def encoded(self, dtype, x):
        return rounded(dtype, x.reshape(-1, 1, x.shape[2]))


@caught_by("kv_write/q4_0*zeros")
class EncodesAZeroBlockAsNan(OnTensorCores):
    def encoded(self, dtype, x):
        runs = rounded(dtype, x).reshape(-1, 32)
        return runs + 0 / np.abs(runs).max(axis=1, keepdims=True)


@caught_by("kv_write/q5_0+bf16")
class TruncatesToBf16(OnTensorCores):
    def encoded(self, dtype, x):
        cut = (x.view(np.uint32) & 0xFFFF0000).view(np.float32)
        return cut if dtype is DType.BF16 else rounded(dtype, x)


@caught_by("kv_write/q5_k+q5_0")
class StoresValuesInTheKeysType(Arena):
    def op_kv_write(self, cache, k, v, positions, sequences, page_table):
        cache = replace(cache, value_type=cache.key_type)
        ops.KVWrite.reference(cache, k, v, positions, sequences, page_table)


class Rewriting(Arena):
    """Changes the arguments of one op, wherever it runs."""

    def __init__(self):
        super().__init__()

        def changed(**arguments):
            return self.op.reference(**arguments | self.changes(**arguments))

        setattr(self, f"op_{self.op.name}", changed)


@caught_by("attention/q4_0*recent")
@caught_by("model/llama/*cache")
class IgnoresRecent(Rewriting):
    op = ops.Attention

    def changes(self, **_):
        return {"recent": None}


@caught_by("attention/q4_0*recent")
class ReadsRecentThroughThePageTable(Rewriting):
    op = ops.Attention

    def changes(self, page_table, **_):
        return {"recent_table": page_table}


@caught_by("attention/q4_0*recent")
class ReadsRecentInDecodeOnly(Rewriting):
    op = ops.Attention

    def changes(self, q, **_):
        return {"recent": None} if len(q) > 8 else {}


@caught_by("attention/f16+f16/*sinks")
class ScalesTheSinks(Rewriting):
    op = ops.Attention

    def changes(self, sinks, scale, **_):
        return {"sinks": sinks * scale}


@caught_by("attention/f16+f16/*sinks")
class CountsTheSinkInEachSplit(Rewriting):
    op = ops.Attention

    def changes(self, sinks, positions, **_):
        return {"sinks": sinks + np.log(positions.max() // 256 + 1, dtype=np.float32)}


class Unfusing(Arena):
    """Changes the arguments of rope_kv_write."""

    def execute(self, executable, node, live):
        if isinstance(node.op, ops.RopeKVWrite):
            node = replace(node, op=replace(node.op, **self.changes))
        super().execute(executable, node, live)


@caught_by("rope_kv_write/q4_0*recent")
class DoesNotWriteRecent(Unfusing):
    changes = dict.fromkeys(("recent", "recent_table"))


@caught_by("rope_kv_write/q4_k")
class DoesNotRotateValues(Unfusing):
    changes = dict.fromkeys(("value_hadamard",))


@caught_by("rope/*magnitude")
@caught_by("rope_kv_write/*magnitude")
class MagnifiesWhatPassesThrough(Rewriting):
    op = ops.Rope

    def changes(self, x, magnitude=1.0, **_):
        return {"x": x * magnitude, "magnitude": 1.0}


@caught_by("hadamard/")
class HadamardOfAtMost64(Rewriting):
    op = ops.Hadamard

    def changes(self, size, **_):
        return {"size": min(size, 64)}


@caught_by("slice/")
class SlicesFromTheStart(Rewriting):
    op = ops.Slice

    def changes(self, **_):
        return {"start": 0}


@caught_by("scale/")
class OverflowingTanh(Arena):
    def op_scale(self, x, factor, cap=None):
        grown = np.exp(2 * factor * x / (cap or 1))
        return cap * (grown - 1) / (grown + 1) if cap else factor * x


@caught_by("glu/*clamped")
@caught_by("norm_glu/*clamped")
@caught_by("expert_glu/*clamped")
class DoesNotClampTheGate(Int8):
    def op_glu(self, gate, up, activation):
        return ops.Glu.reference(gate, up, activation) * np.maximum(gate / 7, 1)


@caught_by("glu/*gelu")
class QuickGelu(Rewriting):
    op = ops.Glu

    def changes(self, gate, up, **_):
        return {"gate": 1.702 * gate, "up": up / 1.702, "activation": Activation.SILU}


@caught_by("route/")
class SoftmaxOverAllExperts(Arena):
    def op_route(self, x, k):
        shares, ids = ops.Route.reference(x, x.shape[1])
        return shares[:, :k], ids[:, :k]


@caught_by("route/*scales")
class ScalesByRank(Arena):
    def op_route(self, x, k, scales):
        shares, ids = ops.Route.reference(x, k)
        return shares * scales[:k], ids


@caught_by("route/*nan")
class NoExpertForNan(Arena):
    def op_route(self, x, k):
        shares, ids = ops.Route.reference(x, k)
        return shares, np.where(np.isnan(shares), -1, ids)


@caught_by("model/qwen3moe/f32")
class TakesTheRunnerUp(Int8):
    """A model is judged on the device's choices, which must not excuse a wrong one."""

    def op_route(self, x, k):
        shares, ids = ops.Route.reference(x, k + 1)
        return shares[:, :k], np.delete(ids, k - 1, axis=1)


@caught_by("expert_matmul/q8_0")
class ExpertIdsInSevenBits(Rewriting, Int8):
    op = ops.ExpertMatmul

    def changes(self, ids, **_):
        return {"ids": ids % 128}


@caught_by("expert_matmul/mxfp4")
class FirstInputForEveryChoice(Rewriting, Int8):
    op = ops.ExpertMatmul

    def changes(self, x, weight, **_):
        return {"x": x[:, : weight.shape[2]]}


@caught_by("expert_matmul/*bias")
class FirstExpertsBias(Rewriting, Int8):
    op = ops.ExpertMatmul

    def changes(self, weight, bias, **_):
        return {"bias": np.tile(bias[: weight.shape[1]], len(weight))}


@caught_by("expert_matmul/*routing=same")
class DropsTokensOfABusyExpert(Int8):
    def op_expert_matmul(self, x, weight, ids):
        y = super().op_expert_matmul(x, weight, ids)
        y[256:] *= np.bincount(ids.ravel()).max() <= 256
        return y


@caught_by("weighted_sum/")
class NormalizesTheShares(Rewriting):
    op = ops.WeightedSum

    def changes(self, shares, **_):
        return {"shares": shares / shares.sum(axis=1, keepdims=True)}


class Recurring(Arena):
    """Changes the arguments of both recurrent ops."""

    def __init__(self):
        super().__init__()
        for op in (ops.CausalConv, ops.GatedDelta):
            setattr(self, f"op_{op.name}", lambda op=op, **it: self.run(op, it))

    def run(self, op, arguments):
        return op.reference(**arguments | self.changes(**arguments))


def caught_by_both(device_class):
    return caught_by("causal_conv/")(caught_by("gated_delta/")(device_class))


@caught_by_both
class SpoilsTheSnapshot(Recurring):
    def run(self, op, arguments):
        y, state = op.reference(**arguments), arguments["state"]
        sources, targets = arguments["slot_table"][arguments["sequences"]].T
        state[sources] = state[targets]
        return y


@caught_by_both
@caught_by("model/qwen35/f32")
class ReadsTheSlotThatItWrites(Recurring):
    def changes(self, slot_table, **_):
        return {"slot_table": slot_table[:, [1, 1]]}


@caught_by_both
class ClearsASlotByMultiplying(Recurring):
    def changes(self, state, positions, sequences, slot_table, **_):
        state[slot_table[sequences[positions == 0], 0]] *= 0
        return {"positions": positions + 1}


@caught_by_both
class CopiesTheSlotOfARowWithoutTokens(Recurring):
    def changes(self, state, sequences, slot_table, **_):
        for source, target in np.delete(slot_table, sequences, axis=0):
            if source >= 0:
                state[target] = state[source]
        return {}


@caught_by_both
class KeepsTheStateFromBeforeADraftedToken(Recurring):
    def changes(self, token_slots=None, **_):
        return {} if token_slots is None else {"token_slots": np.roll(token_slots, -1)}


@caught_by_both
class TakesSequencesToBeInOrder(Recurring):
    def changes(self, sequences, **_):
        return {"sequences": np.sort(sequences)}


@caught_by_both
class KeepsStateInF16(Recurring):
    def changes(self, state, **_):
        state[:] = state.astype(np.float16)
        return {}


@caught_by_both
class RecursOverRowsPastTheLiveCount(Arena):
    def execute(self, executable, node, live):
        live = executable.part.capacity
        table = executable.view(node.op.slot_table, live)
        table[:] = table.clip(0, node.op.state.slots - 1)
        super().execute(executable, node, live)


@caught_by("gated_delta/")
class NeighboursShareAKeyHead(Rewriting):
    op = ops.GatedDelta

    def changes(self, qkv, alpha, key_heads, key_size, **_):
        heads, split = alpha.shape[1], 2 * key_heads * key_size
        qk = qkv[:, :split].reshape(-1, key_size).repeat(heads // key_heads, axis=0)
        qk = qk.reshape(len(qkv), 2 * heads * key_size)
        return {"qkv": np.hstack([qk, qkv[:, split:]]), "key_heads": heads}


@caught_by("gated_delta/*gates")
class OverflowingSoftplus(Rewriting):
    op = ops.GatedDelta

    def changes(self, alpha, bias, **_):
        return {"alpha": np.where(np.isinf(np.exp(alpha + bias)), np.float32(np.inf), alpha)}


@caught_by("gated_delta/*eps")
class FixedDeltaEps(Rewriting):
    op = ops.GatedDelta

    def changes(self, **_):
        return {"eps": 1e-6}


@caught_by("contract/slots")
class SharesStatesOfOneSize(Arena):
    def allocate(self, spec):
        handle = super().allocate(spec)
        if isinstance(spec, RecurrentState):
            handle.value = vars(self).setdefault("made", {}).setdefault(spec.size, handle.value)
        return handle
