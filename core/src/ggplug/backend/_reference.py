"""The NumPy backend: each primitive's own reference, on float32 copies of the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend._hooks import hookimpl
from ggplug.backend._interface import Backend, Device, DeviceInfo, DeviceKind
from ggplug.backend._memory import host_memory
from ggplug.backend._op_device import OpDevice
from ggplug.graph import ops
from ggplug.graph._rounding import CACHE_TYPES


class ReferenceDevice(OpDevice):
    cache_types = CACHE_TYPES

    op_add = staticmethod(ops.Add.reference)
    op_attention = staticmethod(ops.Attention.reference)
    op_axial_rope = staticmethod(ops.AxialRope.reference)
    op_causal_conv = staticmethod(ops.CausalConv.reference)
    op_clamp = staticmethod(ops.Clamp.reference)
    op_copy_pages = staticmethod(ops.CopyPages.reference)
    op_expert_matmul = staticmethod(ops.ExpertMatmul.reference)
    op_gated_delta = staticmethod(ops.GatedDelta.reference)
    op_gather = staticmethod(ops.Gather.reference)
    op_gelu = staticmethod(ops.Gelu.reference)
    op_glu = staticmethod(ops.Glu.reference)
    op_hadamard = staticmethod(ops.Hadamard.reference)
    op_kv_write = staticmethod(ops.KVWrite.reference)
    op_layer_norm = staticmethod(ops.LayerNorm.reference)
    op_log_sum_exp = staticmethod(ops.LogSumExp.reference)
    op_lookup = staticmethod(ops.Lookup.reference)
    op_matmul = staticmethod(ops.Matmul.reference)
    op_mul = staticmethod(ops.Mul.reference)
    op_rms_norm = staticmethod(ops.RmsNorm.reference)
    op_rope = staticmethod(ops.Rope.reference)
    op_route = staticmethod(ops.Route.reference)
    op_sample = staticmethod(ops.Sample.reference)
    op_scale = staticmethod(ops.Scale.reference)
    op_selective_scan = staticmethod(ops.SelectiveScan.reference)
    op_slice = staticmethod(ops.Slice.reference)
    op_span_attention = staticmethod(ops.SpanAttention.reference)
    op_span_mean = staticmethod(ops.SpanMean.reference)
    op_top_k = staticmethod(ops.TopK.reference)
    op_weighted_sum = staticmethod(ops.WeightedSum.reference)


class ReferenceBackend(Backend):
    name = "reference"
    interface_versions = (1,)
    kinds = (DeviceKind.SOFTWARE,)

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        return [DeviceInfo("NumPy reference", DeviceKind.SOFTWARE, host_memory())]

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        return ReferenceDevice()


@hookimpl
def ggplug_backend() -> Backend:
    return ReferenceBackend()
