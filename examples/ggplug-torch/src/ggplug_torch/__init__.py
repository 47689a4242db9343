"""The plugin's entry. Every ggplug command imports this, so torch is not imported here."""

from importlib.util import find_spec

from ggplug.backend import (
    Backend,
    DeviceInfo,
    DeviceKind,
    InputError,
    Option,
    Unavailable,
    hookimpl,
    host_memory,
)


class TorchBackend(Backend):
    name = "torch"
    interface_versions = (1,)
    options = (Option("torch_threads", ("--torch-threads",), int, "threads for torch's kernels"),)

    def devices(self, options):
        if find_spec("torch") is None:
            raise Unavailable("PyTorch is not installed", "Run `pip install torch`.")
        return [DeviceInfo("PyTorch on the host", DeviceKind.SOFTWARE, host_memory())]

    def open(self, index, options):
        import torch

        from ggplug_torch.device import TorchDevice

        if "torch_threads" in options:
            if options["torch_threads"] < 1:
                raise InputError("--torch-threads must be 1 or more")
            torch.set_num_threads(options["torch_threads"])
        return TorchDevice(host_memory().total)


@hookimpl
def ggplug_backend():
    return TorchBackend()
