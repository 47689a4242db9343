"""A machine of reference devices with memory caps: any number of cards, and a host."""

import numpy as np

from ggplug.backend import Backend, DeviceInfo, DeviceKind, Memory
from ggplug.backend.discovery import Catalog, Plugin
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from support.reference_devices import FUSED, ArenaDevice

PLENTY = 2**32


class Capped(Backend):
    """A device for each size. It refuses to allocate more, so a plan that is too large fails."""

    interface_versions = (1,)

    def __init__(self, *sizes, name="card", kind=DeviceKind.GPU, **traits):
        self.sizes, self.name, self.kind, self.traits = sizes, name, kind, traits
        self.opened = {}

    def devices(self, options):
        return [DeviceInfo(f"a small {self.name}", self.kind, Memory(it, it)) for it in self.sizes]

    def open(self, index, options):
        self.opened[index] = ArenaDevice(memory_limit=self.sizes[index], **self.traits)
        return self.opened[index]


def machine(*cards, host=PLENTY, **traits):
    """The devices `card:0`, `card:1` and so on, which have the `traits`, and `host`."""
    backends = (
        Capped(*cards, **{"fused": FUSED} | traits),
        Capped(host, name="host", kind=DeviceKind.CPU, fused=FUSED),
    )
    return Catalog([Plugin(it.name, "", it) for it in backends], {})


def start_on(catalog, file, **settings):
    """Streaming is off unless it is asked for, since measuring would make the plan vary."""
    return start_runner(file, Settings(**{"micro_batch": 16, "stream_from": 0} | settings), catalog)


def logits_of(runner, length):
    """Of the last two tokens of a prompt, and of the token after them."""
    tokens = np.random.default_rng(0).integers(0, runner.vocabulary, length).tolist()
    sequence, logits = runner.start(tokens[:-1], 2), runner.step.logits
    prompt = score(runner, {sequence: 2}, [logits])[logits]
    sequence.tokens.append(tokens[-1])
    return np.vstack([prompt, score(runner, {sequence: 1}, [logits])[logits]])
