"""An OpenCL backend. Every command imports this module, so pyopencl is imported only on use."""

from importlib import import_module
from inspect import Parameter, Signature
from pathlib import Path
from struct import pack
from typing import Any, cast

from ggplug import backend

SOURCES = backend.INCLUDE_FOLDER / "ggplug_blocks.h", Path(__file__).with_name("kernels.cl")
ITEMS_PER_ROW, GROUP_SIZE = 1024, 64  # Fixed, since PoCL compiles again for each size of group.


def kernel_arguments(value: Any) -> list[Any]:
    if isinstance(value, backend.View):  # As the macro VIEW in kernels.cl declares them.
        layout = value.offset, value.nbytes, value.row_bytes, value.width, value.dtype.value
        return [value.buffer, pack("5q", *layout)]
    if isinstance(value, backend.CacheView):  # As the macro CACHE does.
        return kernel_arguments([value.keys, value.values, value.page_size, value.heads])
    if isinstance(value, list | tuple):
        return [argument for part in value for argument in kernel_arguments(part)]
    return [pack("f" if isinstance(value, float) else "i", value)]


def op(name: str, parameters: str) -> Any:
    def bind(self: "OpenclDevice", **arguments: Any) -> Any:  # Called once for each node.
        kernel = self.cl.Kernel(self.program, name)
        kernel.set_args(*kernel_arguments([arguments[key] for key in parameters.split()]))
        return kernel

    keys = [Parameter(key, Parameter.POSITIONAL_OR_KEYWORD) for key in f"self {parameters}".split()]
    cast(Any, bind).__signature__ = Signature(keys)  # The parameters are what the device claims.
    return bind


class OpenclDevice(backend.BufferDevice):
    weight_types = backend.BLOCK_TYPES
    op_add = op("add", "out x addend")  # A kernel's name, and its parameters in order.
    op_attention = op("attention", "out cache q positions sequences page_table scale")
    op_gather = op("gather", "out x rows")
    op_glu = op("glu", "out gate up")
    op_kv_write = op("kv_write", "cache k v positions sequences page_table")
    op_log_sum_exp = op("log_sum_exp", "out x")
    op_lookup = op("lookup", "out table ids")
    op_matmul = op("matmul", "out x weight")
    op_rms_norm = op("rms_norm", "out x weight eps")
    op_rope = op("rope", "out x positions frequencies head_size interleaved")
    op_top_k = op("top_k", "out x k")

    def __init__(self, device: Any) -> None:
        super().__init__(device.global_mem_size)
        self.max_arena_bytes = device.max_mem_alloc_size
        self.cl = cl = import_module("pyopencl")
        self.queue = cl.CommandQueue(cl.Context([device]))
        self.program = cl.Program(self.queue.context, "".join(map(Path.read_text, SOURCES))).build()

    def new_buffer(self, nbytes: int) -> Any:
        return self.cl.Buffer(self.queue.context, self.cl.mem_flags.READ_WRITE, nbytes)

    def write(self, buffer: Any, offset: int, data: Any) -> None:
        self.cl.enqueue_copy(self.queue, buffer, data, dst_offset=offset)

    def read(self, buffer: Any, offset: int, into: Any) -> None:
        self.cl.enqueue_copy(self.queue, into, buffer, src_offset=offset)

    def launch(self, work: Any, rows: int) -> None:
        self.cl.enqueue_nd_range_kernel(self.queue, work, (ITEMS_PER_ROW, rows), (GROUP_SIZE, 1))

    def wait(self) -> None:
        self.queue.finish()


class OpenclBackend(backend.Backend):
    name = "opencl"
    interface_versions = (1,)

    def devices(self, options: object) -> list[backend.DeviceInfo]:
        cl = import_module("pyopencl")
        try:
            found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        except cl.Error as error:
            raise backend.Unavailable("no OpenCL driver", "Install a GPU's, or PoCL.") from error
        gpu = cl.device_type.GPU  # Any other device is SOFTWARE, which `auto` never picks.
        self.infos = {}
        for device in sorted(found, key=lambda device: not device.type & gpu):  # The best first.
            kind = backend.DeviceKind.GPU if device.type & gpu else backend.DeviceKind.SOFTWARE
            own = backend.Memory(total=device.global_mem_size, free=device.global_mem_size)
            memory = backend.host_memory() if device.host_unified_memory else own
            self.infos[device] = backend.DeviceInfo(device.name, kind, memory)
        return list(self.infos.values())

    def open(self, index: int, options: object) -> backend.Device:
        self.devices(options)
        return OpenclDevice(list(self.infos)[index])


@backend.hookimpl
def ggplug_backend() -> backend.Backend:
    return OpenclBackend()
