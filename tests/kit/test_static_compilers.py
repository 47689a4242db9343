"""A device like a graph compiler's: fixed shapes, one sequence, and compiled parts on disk."""

import logging
import os
from contextlib import closing

import numpy as np
import pytest

import ggplug
from ggplug.api.load import load_parts
from ggplug.api.model import Model
from ggplug.backend import (
    Executable,
    ReferenceDevice,
    WeightSet,
    cache_folder,
    compiled_once,
    part_key,
)
from ggplug.backend.discovery import Catalog, Plugin, discover
from ggplug.engine.settings import Settings
from ggplug.graph import Extent
from ggplug.models.kit.step import POSITIONS
from support.seeded_towers import asking, seeded_picture
from support.sound_devices import OneDevice, session_on
from support.tiny_model import write_tiny_model

BUCKETS = [(rows, context) for rows in (1, 16) for context in (64, 128, 256)]


@pytest.fixture
def static(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    class Static(ReferenceDevice):
        limits = {Extent.TOKENS: 16, Extent.OUTPUTS: 1, Extent.SEQUENCES: 1}  # noqa: RUF012
        compiled, ran = [], set()

        def capacities(self, limit):
            return 1, limit

        def contexts(self, limit):
            return 64, 128, limit

        def compile(self, part, bindings):
            bucket = part.capacity[Extent.TOKENS], part.context

            def slowly(draft):
                self.compiled.append(bucket)
                draft.write_text(repr(bucket))

            path = compiled_once(cache_folder("static") / part_key(part, "sdk 1"), slowly)
            assert path.read_text() == repr(bucket)
            return Fixed(part, super().compile(part, bindings))

    class Fixed(Executable):
        def __init__(self, part, inner):
            self.part, self.inner = part, inner

        def run(self, inputs, live, wanted):
            assert all(live[extent] <= most for extent, most in Static.limits.items())
            assert np.asarray(inputs[POSITIONS]).max() < self.part.context
            Static.ran.add((self.part.capacity[Extent.TOKENS], self.part.context))
            return self.inner.run(inputs, live, wanted)

    return Static


def loaded(path, device, *others, **settings):
    catalog = Catalog([Plugin("test", "", OneDevice(device)), *others], {})
    chosen = Settings(device="test", **settings)
    return Model(*load_parts(path, None, chosen, catalog, progress=False))


def chats(model):
    """Two at once, of which the longer passes through every context."""
    replies = [
        model.chat([{"role": "user", "content": text}], max_tokens=count, temperature=0)
        for text, count in (("Hello", 110), ("Well, " * 25, 3))
    ]
    return [reply.read() for reply in replies]


def test_a_chat_compiles_each_bucket_once_and_a_second_load_none(tiny_model, static):
    with ggplug.load(tiny_model, device="reference") as model:
        expected = chats(model)
    for compiled in (BUCKETS, []):
        with loaded(tiny_model, static) as model:
            assert (model.devices, chats(model)) == (("test:0",), expected)
        assert sorted(static.compiled) == compiled
        static.compiled.clear()
    assert sorted(static.ran) == BUCKETS


def test_a_tower_past_the_devices_limits_runs_on_the_host(tiny_vision, static):
    (path, projector), chat = tiny_vision, [asking(seeded_picture(60, 40))]
    with ggplug.load(path, device="reference", mmproj=projector) as model:
        expected = model.chat(chat, max_tokens=4, temperature=0).read()
    with loaded(path, static, *discover(), mmproj=projector, context=256) as model:
        assert model.chat(chat, max_tokens=4, temperature=0).read() == expected
    assert static.ran


def test_a_file_that_has_changed_is_compiled_again(tmp_path, static):
    path = write_tiny_model(tmp_path / "model.gguf")
    loaded(path, static).close()
    os.utime(path, ns=(1, 1))
    loaded(path, static).close()
    assert len(static.compiled) == 2 * len(BUCKETS)


def test_a_failed_compilation_leaves_nothing(tmp_path):
    def fails(draft):
        draft.write_text("half")
        raise RuntimeError

    with pytest.raises(RuntimeError):
        compiled_once(tmp_path / "part", fails)
    assert not list(tmp_path.iterdir())


def test_the_suite_keeps_to_a_devices_limits(static):
    static.compile = ReferenceDevice.compile
    with closing(session_on(static)) as session:
        single, large = (session.run(f"model/llama/f32,{kind}") for kind in ("single", "large"))
    assert (single.outcome, large.outcome) == ("passed", "unsupported")
    assert large.detail == "it takes 16 tokens a step"


class Estimating(ReferenceDevice):
    footprint_is_estimate = True


class Hoarding(Estimating):
    def load(self, weights: WeightSet):
        held = super().load(weights)
        held.value["hoard"] = np.ones(300 << 20, np.uint8)
        return held


@pytest.mark.parametrize("device", [Estimating, Hoarding])
def test_an_estimate_is_held_against_the_processs_memory(tiny_model, caplog, device):
    with caplog.at_level(logging.WARNING), loaded(tiny_model, device):
        assert ("the estimates of test:0 are too low" in caplog.text) == (device is Hoarding)
    with closing(session_on(device)) as session:
        result = session.run("contract/estimate")
    assert result.outcome == ("wrong" if device is Hoarding else "passed")
    assert ("the rule: A footprint that is an estimate" in result.detail) == (device is Hoarding)
