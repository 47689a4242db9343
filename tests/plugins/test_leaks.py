"""Loads and steps leave memory, threads and files level, each backend in a process of its own."""

import gc
import os
from random import Random

import psutil
import pytest

from ggplug.backend import Unavailable
from ggplug.backend.discovery import Catalog, Plugin, discover
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from plugins.cuda.cuda_shim import ShimBackend
from support.apart import run_apart

pytestmark = pytest.mark.slow

LOADS, STEPS, SLACK_BYTES = 100, 1000, 4 << 20


def holdings():
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, process.num_threads(), process.num_fds()


def use(device, options, path, cache):
    os.environ["XDG_CACHE_HOME"] = cache
    catalog, random = Catalog([*discover(), Plugin("shim", "", ShimBackend())], options), Random(0)

    def load():
        return start_runner(
            read_gguf(path), Settings(device=device, context=64, micro_batch=4), catalog
        )

    def step(runner):
        sequence = runner.start(random.choices(range(256), k=random.randrange(1, 7)))
        score(runner, {sequence: 1}, [runner.step.logits])
        sequence.release()

    def load_and_step():
        with load() as runner:
            step(runner)

    def growth(work, count):
        for _ in range(count // 5):
            work()
        before = holdings()
        for _ in range(count):
            work()
        return [now - earlier for now, earlier in zip(holdings(), before, strict=True)]

    with load() as runner:
        stepping = growth(lambda: step(runner), STEPS)
    return {"steps": stepping, "loads": growth(load_and_step, LOADS)}


@pytest.mark.parametrize(
    ("device", "options"),
    [("cpu", {}), ("vulkan:0", {}), ("vulkan:0", {"vulkan_runtime": "dawn"}), ("shim", {})],
)
def test_loads_and_steps_leave_nothing(device, options, tiny_model, tmp_path):
    try:
        grown = run_apart(use, device, options, tiny_model, str(tmp_path))
    except Unavailable as problem:
        pytest.skip(problem.reason)
    print(grown)
    for nbytes, threads, files in grown.values():
        assert nbytes < SLACK_BYTES
        assert (threads, files) == (0, 0)
