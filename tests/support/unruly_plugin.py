"""A plugin whose device misbehaves as its `--fault` says, for tests that need a real process."""

import atexit
import ctypes
import os
import time
from pathlib import Path

from ggplug.backend import Option, Support, hookimpl
from ggplug.backend._reference import ReferenceDevice
from ggplug.graph import DType, Weight, ops
from support.sound_devices import OneDevice

MARKUP = "<script>alert(1)</script> | [a](b) \x1b[31m"


class Unruly(ReferenceDevice):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        if "exit" in faults:
            atexit.register(os._exit, 7)

    def supports(self, node):
        if any(it.dtype is DType.BF16 for it in node.op.operands(Weight)):
            return Support.no(MARKUP)
        return super().supports(node)

    def op_add(self, x, addend):
        if "segfault" in self.faults and x.shape[1] == 1:
            ctypes.string_at(0)
        return x + addend

    def op_gather(self, x, rows):
        if "hang" in self.faults and x.shape[1] == 1:
            time.sleep(600)
        if "print" in self.faults:
            os.write(1, b"a driver's words\n")
        return x[rows]

    def op_glu(self, gate, up):
        return ops.Glu.reference(*((up, gate) if "swap" in self.faults else (gate, up)))


class UnrulyBackend(OneDevice):
    options = (Option("fault", ("--fault",), str, "segfault, hang, swap, print or exit"),)

    def open(self, index, options):
        return Unruly(options.get("fault", ""))


@hookimpl
def ggplug_backend():
    return UnrulyBackend(Unruly, "unruly", f"a card {MARKUP}")


def install(folder, monkeypatch):
    """Makes this process and its children find the plugin."""
    info = folder / "unruly-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: unruly\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[ggplug]\nunruly = {__name__}\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (folder, Path(__file__).parents[1]))))
