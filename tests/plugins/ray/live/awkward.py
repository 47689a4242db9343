"""A plugin for the nodes: `awkward:0` takes long over a step, and `awkward:1` fails in one."""

import time

from ggplug.backend import hookimpl
from ggplug.backend._reference import ReferenceDevice
from ggplug_cpu import CpuBackend

STEP_SECONDS = 5


class Slow(ReferenceDevice):
    def op_lookup(self, table, ids):
        time.sleep(STEP_SECONDS)
        return table[ids]


class Failing(ReferenceDevice):
    def op_lookup(self, table, ids):
        raise ZeroDivisionError("the fan stopped")


class AwkwardBackend(CpuBackend):
    name = "awkward"
    kinds = ()

    def devices(self, options):
        return [*super().devices(options)] * 2

    def open(self, index, options):
        return (Slow, Failing)[index]()


@hookimpl
def ggplug_backend():
    return AwkwardBackend()
