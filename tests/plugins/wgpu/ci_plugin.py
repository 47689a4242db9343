"""The plugin of `.ci/wgpu`. It adds the device `apple`, saves every kernel that is compiled, and
has each device that closes add a line with its launches on the matrix units.

As a program, it checks that the saved kernels hold every WGSL file that ships.
"""

import hashlib
import os
import sys
from pathlib import Path

import ggplug_wgpu
from ggplug.backend import hookimpl
from ggplug_wgpu._device import WgpuDevice
from ggplug_wgpu._native import Gpu
from plugins.wgpu.stand_ins import AppleStandIn, editing_sources, with_emulated_matrices

SAVED = Path(os.environ["SAVED_KERNELS"])


def saved(source):
    name = hashlib.sha256(source.encode()).hexdigest()[:16]
    (SAVED / f"{name}.wgsl").write_text(source, encoding="utf-8")
    return with_emulated_matrices(source)


def use(device, *, original=WgpuDevice.use, **changes):
    """It is called last after the self-test, whose launches do not count."""
    original(device, **changes)
    device._queue.counts["matrix_launches"] = 0


def close(device, original=WgpuDevice.close):
    with Path(os.environ["MATRIX_LAUNCHES"]).open("a") as file:
        print(device._queue.counts.pop("matrix_launches", 0), file=file)
    original(device)


Gpu.pipeline, WgpuDevice.use, WgpuDevice.close = editing_sources(saved), use, close


@hookimpl
def ggplug_backend():
    return AppleStandIn()


if __name__ == "__main__":
    kernels = [it.read_text(encoding="utf-8") for it in SAVED.glob("*.wgsl")]
    shipped = list(Path(ggplug_wgpu.__file__).parent.rglob("*.wgsl"))
    texts = {it.name: it.read_text(encoding="utf-8") for it in shipped}
    if unused := [name for name, text in texts.items() if not any(text in it for it in kernels)]:
        sys.exit(f"no kernel was made of {', '.join(unused)}")
    print(f"{len(kernels)} kernels were made of all {len(shipped)} files")
