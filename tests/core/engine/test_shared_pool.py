"""Models that share a pool of devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ggplug import OutOfMemory
from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.startup import Settings, plan_model
from ggplug.formats.gguf_reader import read_gguf
from ggplug.scheduler.pool import DevicePool
from support.capped_backends import PLENTY, logits_of, machine, start_on


def load(pool, path, **settings):
    with pool:
        return plan_model(read_gguf(path), Settings(**settings), pool).load()


def test_they_are_fitted_to_one_budget(tiny_model):
    settings = {"context": 64, "micro_batch": 16, "gpu_layers": "all", "stream_from": 0}
    with start_on(machine(PLENTY), read_gguf(tiny_model), **settings) as alone:
        size = alone.devices["card:0"].allocated()
    pool = DevicePool(machine(size * 5 // 2))
    first, second = (load(pool, tiny_model, **settings) for _ in range(2))
    assert first.devices["card:0"] is second.devices["card:0"]
    with pytest.raises(OutOfMemory, match=f"{size // 2:,} are free"):
        load(pool, tiny_model, **settings)
    first.close()
    with second, load(pool, tiny_model, **settings) as third:
        assert third.devices["card:0"].allocated() == 2 * size
        np.testing.assert_array_equal(logits_of(second, 40), logits_of(third, 40))


def test_threads_take_turns_on_one_device_which_the_last_model_closes(tiny_model):
    pool = DevicePool(Catalog(discover(), {"threads": 2}))
    runners = [load(pool, tiny_model, device="cpu") for _ in range(2)]
    device, closed = runners[0].devices["cpu"], []
    expected = [logits_of(runners[0], length) for length in range(20, 60)]

    def all_lengths(runner):
        return [logits_of(runner, length) for length in range(20, 60)]

    with ThreadPoolExecutor(2) as threads:
        for found in threads.map(all_lengths, runners):
            np.testing.assert_array_equal(found, expected)
    for runner in runners:
        runner.close()
        closed.append(not device._pool_process)
    assert closed == [False, True]
