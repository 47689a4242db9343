"""The NumPy backend: each primitive's own reference, on float32 copies of the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend._hooks import hookimpl
from ggplug.backend._interface import Backend, Device, DeviceInfo, DeviceKind
from ggplug.backend._memory import host_memory
from ggplug.backend._op_device import OpDevice
from ggplug.graph import ops


class ReferenceDevice(OpDevice):
    op_add = staticmethod(ops.Add.reference)
    op_attention = staticmethod(ops.Attention.reference)
    op_copy_pages = staticmethod(ops.CopyPages.reference)
    op_gather = staticmethod(ops.Gather.reference)
    op_glu = staticmethod(ops.Glu.reference)
    op_kv_write = staticmethod(ops.KVWrite.reference)
    op_log_sum_exp = staticmethod(ops.LogSumExp.reference)
    op_lookup = staticmethod(ops.Lookup.reference)
    op_matmul = staticmethod(ops.Matmul.reference)
    op_rms_norm = staticmethod(ops.RmsNorm.reference)
    op_rope = staticmethod(ops.Rope.reference)
    op_top_k = staticmethod(ops.TopK.reference)


class ReferenceBackend(Backend):
    name = "reference"
    interface_versions = (1,)

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        return [DeviceInfo("NumPy reference", DeviceKind.SOFTWARE, host_memory())]

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        return ReferenceDevice()


@hookimpl
def ggplug_backend() -> Backend:
    return ReferenceBackend()
