"""A device that is used and closed leaves nothing in the process, whatever `allocated` says."""

import gc
import sys
from collections.abc import Callable
from contextlib import closing
from itertools import cycle, islice
from typing import NamedTuple

import psutil

from ggplug.backend import ESTIMATE_SLACK
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Scenario, Wrong
from ggplug_conformance.trial import Trial

# Caches and allocators grow at first, and then level off. A leak grows in every round.
ROUNDS, OPENINGS, RUNS = 5, 3, 200
LEAKED_BYTES, UNESTIMATED_BYTES = 1 << 20, 16 << 20


class Holdings(NamedTuple):
    bytes: int
    threads: int
    files: int


def require_level(trial: Trial, scenario: Scenario) -> None:
    def open_and_close() -> None:
        for _ in range(OPENINGS):
            with closing(trial.choice.open()) as device, Rig(device, scenario.checked) as rig:
                rig.play()

    _require_level(f"{OPENINGS} devices were opened, used and closed", open_and_close)
    with Rig(trial.device, scenario.checked) as rig:

        def run() -> None:
            for each in islice(cycle(scenario.checked), RUNS):
                rig.queue(each).result()

        _require_level(f"{RUNS} runs of changing sizes were made", run)


def require_estimated(trial: Trial, small: Scenario, large: Scenario) -> None:
    """The small one goes first, so that what a runtime takes once is not counted."""
    with Rig(trial.device, small.checked) as rig:
        rig.play()
    before, counted = _holdings().bytes, trial.device.allocated()
    with Rig(trial.device, large.checked) as rig:
        rig.play()
        taken, estimated = _holdings().bytes - before, trial.device.allocated() - counted
    if taken > ESTIMATE_SLACK * estimated + UNESTIMATED_BYTES:
        raise Wrong(f"a matmul took {taken:,} bytes of the process; footprint said {estimated:,}")


def _require_level(what: str, work: Callable[[], None]) -> None:
    work()
    before, always = _holdings(), Holdings(*[2**62] * 3)
    for _ in range(ROUNDS):
        work()
        after = _holdings()
        grown = (now - earlier for now, earlier in zip(after, before, strict=True))
        before, always = after, Holdings(*map(min, always, grown))
        if always.bytes < LEAKED_BYTES and always.threads < 1 and always.files < 1:
            return
    kept = (f"{count:,} {name}" for name, count in always._asdict().items() if count > 0)
    raise Wrong(f"each time that {what}, the process kept {' and '.join(kept)} more")


def _holdings() -> Holdings:
    gc.collect()
    process = psutil.Process()
    if sys.platform == "win32":
        files = process.num_handles()
    else:
        files = process.num_fds()
    return Holdings(process.memory_info().rss, process.num_threads(), files)
