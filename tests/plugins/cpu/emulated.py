"""The `emulated` device: the CPU plugin in another Python, such as an arm64 one under qemu.

Only the device is emulated, so the conformance suite's float64 oracle keeps its native speed.
"""

import pickle
import shlex
import subprocess
import sys

import numpy as np

from ggplug.backend import Backend, Bindings, Device, Executable, Finished, Option, hookimpl


class EmulatedDevice(Device):
    def __init__(self, options):
        command = [*shlex.split(options["python"]), __file__]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.info, self.ops, self.alignment = self.call("open", options)

    def call(self, *request):
        pickle.dump(request, self._child.stdin)
        self._child.stdin.flush()
        answer = pickle.load(self._child.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def supports(self, node):
        return self.call("supports", node)

    def workspace(self, node, capacity):
        return self.call("workspace", node, capacity)

    def footprint(self, thing):
        return self.call("footprint", thing)

    def load(self, weights):
        return self.call("load", weights)

    def allocate(self, spec):
        return self.call("allocate", spec)

    def compile(self, part, bindings):
        return EmulatedExecutable(self, self.call("compile", part, bindings))

    def allocated(self):
        return self.call("allocated")

    def free(self, handle):
        self.call("free", getattr(handle, "handle", handle))

    def close(self):
        self.call("close")

    def __del__(self):
        self._child.communicate()


class EmulatedExecutable(Executable):
    def __init__(self, device, handle):
        self.device, self.handle = device, handle

    def run(self, inputs, live, wanted):
        arrays = {tensor: np.asarray(value) for tensor, value in inputs.items()}
        return Finished(self.device.call("run", self.handle, arrays, live, list(wanted)))


class EmulatedBackend(Backend):
    name = "emulated"
    interface_versions = (1,)
    options = (
        Option("python", ("--python",), str, "the command of the emulated Python"),
        Option("threads", ("-t", "--threads"), int, "CPU threads"),
        Option("cpu_isa", ("--cpu-isa",), str, "the instruction set"),
    )

    def devices(self, options):
        return EmulatedDevice(options).info

    def open(self, index, options):
        return EmulatedDevice(options)


@hookimpl
def ggplug_backend():
    return EmulatedBackend()


def serve(requests, answers):
    """Handles travel as indices into `held`."""
    import ggplug_cpu

    backend, held = ggplug_cpu.ggplug_backend(), []
    _, options = pickle.load(requests)
    device = backend.open(0, options)

    def answer(method, *arguments):
        if method == "run":
            return held[arguments[0]].run(*arguments[1:]).result()
        if method == "free":
            return device.free(held[arguments[0]])
        if method == "compile":
            part, it = arguments
            caches = {cache: held[handle] for cache, handle in it.caches.items()}
            arguments = part, Bindings(held[it.weights], caches, held[it.scratch])
        result = getattr(device, method)(*arguments)
        if method in ("load", "allocate", "compile"):
            held.append(result)
            return len(held) - 1
        return result

    result = backend.devices(options), device.ops, device.alignment
    while True:
        pickle.dump(result, answers)
        answers.flush()
        if not requests.peek(1):
            return
        try:
            result = answer(*pickle.load(requests))
        except Exception as error:
            result = error


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
