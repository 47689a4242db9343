import inspect
import re
import subprocess
import sys
import threading
from dataclasses import fields
from pathlib import Path

import numpy as np
import psutil
import pytest

import ggplug
from ggplug.api.model import ReplyOptions
from ggplug.backend import DeviceInfo, DeviceKind, Memory, host_memory
from ggplug.backend.discovery import Catalog, Plugin, discover
from ggplug.chat.lazy import LazyText
from ggplug.engine.sampling import Sampling
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, plan_model, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.graph import DType
from ggplug.scheduler.pool import DevicePool
from support.capped_backends import Capped
from support.tiny_model import tiny_metadata, tiny_tensors, write_tiny_model

PAGE_BYTES = 2 * 32 * 2 * 32 * 2  # layers × positions × heads × (key + value) × f16


def start(path, free, context=None, **traits):
    catalog = Catalog([Plugin("card", "", Capped(free, **traits))], {})
    return start_runner(read_gguf(path), Settings(context=context, micro_batch=16), catalog)


def needed(path, context):
    with start(path, 2**30, context) as runner:
        return runner.devices["card:0"].allocated()


@pytest.mark.parametrize("context", [32, 96, 224, 256])
def test_the_default_context_is_the_largest_that_fits_and_can_be_filled(tiny_model, context):
    with start(tiny_model, needed(tiny_model, context) + PAGE_BYTES // 2) as runner:
        assert runner.context == context
        logits = runner.step.logits
        assert score(runner, {runner.start([1] * context): 1}, [logits])[logits].shape == (1, 260)


def test_the_default_context_stops_at_the_models_own(tiny_model):
    with start(tiny_model, 2**30) as runner:
        assert runner.context == 256


def test_a_vast_trained_context_is_cut_to_one_that_fits(tiny_model, tmp_path):
    path = write_tiny_model(tmp_path / "vast.gguf", {"llama.context_length": 2**30})
    with start(path, needed(tiny_model, 4096)) as runner:
        assert 0.95 * 4096 < runner.context <= 4096


def test_a_given_context_is_never_cut_and_the_advice_is_sound(tiny_model):
    free = needed(tiny_model, 96) + PAGE_BYTES // 2
    with pytest.raises(ggplug.OutOfMemory, match=r"context of 200.*it would fit with -c 96$"):
        start(tiny_model, free, context=200)


def test_weights_that_do_not_fit_are_reported(tiny_model):
    with pytest.raises(ggplug.OutOfMemory, match=r"100,000 are free; try a smaller model"):
        start(tiny_model, 100_000)


def test_a_fallback_is_reported_and_changes_no_logits(tiny_model, caplog):
    with start(tiny_model, 2**30, without=["glu"]) as runner:
        assert list(runner.devices) == ["card:0", "reference"]
        logits = score(runner, {runner.start(range(9)): 9}, [runner.step.logits])
    assert "no glu op" in caplog.text
    with ggplug.load(tiny_model, device="reference") as model:
        np.testing.assert_array_equal(logits[runner.step.logits], model.logits(range(9)))


def test_a_context_past_the_models_own_gets_a_notice(tiny_model, caplog):
    with ggplug.load(tiny_model, context=300) as model:
        assert model.context == 300
    assert "trained on 256 positions" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"context": 0}, "context must be"),
        ({"context": 2**63}, "context must be"),
        ({"micro_batch": 0}, "micro-batch"),
        ({"cache_type_k": "q9"}, "one of f32, f16, bf16, q8_0"),
        ({"sequences": 0}, "number of sequences"),
        ({"thread": 2}, "no argument 'thread'; use threads"),
        ({"hf": "a/b"}, "give one model"),
    ],
)
def test_wrong_settings_are_named(tiny_model, setting, message):
    with pytest.raises(ggplug.InputError, match=message):
        ggplug.load(tiny_model, **setting)


def test_the_python_page_lists_the_whole_public_surface(tiny_model):
    page = (Path(__file__).parents[3] / "docs/python.md").read_text(encoding="utf-8")
    with ggplug.load(tiny_model) as model:
        names = [*ggplug.__all__, *dir(model), *dir(model.complete("a"))]
    listed = set(re.findall(r"`(?:ggplug\.)?(\w+)", page))
    assert {name for name in names if not name.startswith("_")} - listed == set()


def test_auto_says_why_only_the_reference_is_left(tiny_model, caplog):
    problem = ggplug.Unavailable("the driver is missing", "Install it.")
    catalog = Catalog([Plugin("card", "", problem=problem)], {})
    with start_runner(read_gguf(tiny_model), Settings(), catalog) as runner:
        assert list(runner.devices) == ["reference"]
    assert "only the slow NumPy reference is available: the driver is missing" in caplog.text


def test_devices_in_host_memory_share_one_budget(tiny_model, monkeypatch):
    def start_in(free, context):
        memory = Memory(free, free, is_host=True)
        backend = Capped(2**30, without=["matmul"])
        backend.devices = lambda options: [DeviceInfo("in RAM", DeviceKind.GPU, memory)]
        monkeypatch.setattr("ggplug.backend._reference.host_memory", lambda: memory)
        catalog = Catalog([Plugin("card", "", backend)], {})
        return start_runner(read_gguf(tiny_model), Settings(context=context), catalog)

    with start_in(2**30, 64) as runner:
        together = sum(device.allocated() for device in runner.devices.values())
    start_in(together, 64).close()
    with pytest.raises(ggplug.OutOfMemory, match=r"(?s)on card:0 and reference.*no matmul op"):
        start_in(together - 1, 64)


def test_weights_that_only_the_reference_reads_are_named_with_their_cost(tmp_path, caplog):
    path, size = tmp_path / "mxfp4.gguf", (64, 96)
    odd = PendingWeight("blk.0.ffn_down.weight", DType.MXFP4, size, [np.zeros((64, 51), np.uint8)])
    weights = [
        odd if name == odd.name else PendingWeight(name, DType.F32, it.shape, [it.astype("f4")])
        for name, it in tiny_tensors().items()
    ]
    write_gguf(path, tiny_metadata(), weights)
    start(path, 2**30, refuses=lambda node: odd.name in str(node)).close()
    assert "it was told not to" in caplog.text
    assert "expands its weights to 24,576 bytes of float32" in caplog.text


@pytest.mark.parametrize(("limit", "capped"), [("1000000000\n", True), ("max\n", False)])
def test_host_memory_keeps_within_a_container(tmp_path, monkeypatch, limit, capped):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr("ggplug.backend._memory.LIMIT_FILES", [tmp_path / "memory.max"])
    memory = host_memory()
    assert memory.total == (10**9 if capped else psutil.virtual_memory().total)
    assert memory.free < memory.total


def test_none_is_the_cpu_and_a_list_is_refused(tiny_model):
    with ggplug.load(tiny_model, device="none") as model:
        assert model.devices == ("cpu",)
    with pytest.raises(ggplug.InputError, match="a name or a comma list"):
        ggplug.load(tiny_model, device=["cpu"])


def test_loading_builds_the_template_and_leaves_its_faults_to_the_first_chat(tmp_path):
    path = write_tiny_model(tmp_path / "sound.gguf", {"tokenizer.chat_template": "chatml"})
    with ggplug.load(path) as model:
        assert model._text._compiled.cache_info().currsize
    path = write_tiny_model(tmp_path / "broken.gguf", {"tokenizer.chat_template": "{% if %}"})
    with ggplug.load(path) as model:
        assert model.complete("a", max_tokens=0).read() == ""
        with pytest.raises(ggplug.TemplateError, match="invalid at line 1"):
            model.chat([{"role": "user", "content": "a"}])


def test_the_vocabulary_is_read_while_a_driver_starts(tiny_model, monkeypatch):
    prepared, seen = threading.Event(), []

    class Slow(Capped):
        def devices(self, options):
            seen.append(prepared.wait(30))
            return super().devices(options)

    monkeypatch.setattr(LazyText, "prepare", lambda text: prepared.set())
    monkeypatch.setattr("ggplug.api.load.discover", lambda: [Plugin("card", "", Slow(2**30))])
    with ggplug.load(tiny_model, device="card"):
        assert seen == [True]


def test_a_missing_device_is_named_before_a_damaged_file(tmp_path):
    (path := tmp_path / "damaged.gguf").write_bytes(b"GGUF")
    with pytest.raises(ggplug.Unavailable, match="absent"):
        ggplug.load(path, device="absent")


def test_host_memory_keeps_within_a_group_above_the_process(tmp_path, monkeypatch):
    (tmp_path / "slice/unit").mkdir(parents=True)
    (tmp_path / "slice/memory.max").write_text("2000000000")
    (tmp_path / "own").write_text("0::/slice/unit\n")
    monkeypatch.setattr("ggplug.backend._memory.LIMIT_FILES", [tmp_path / "memory.max"])
    monkeypatch.setattr("ggplug.backend._memory.OWN_GROUPS", tmp_path / "own")
    assert host_memory().total == 2 * 10**9


@pytest.fixture
def endless(tmp_path):
    return write_tiny_model(tmp_path / "m.gguf", {"llama.context_length": 2**30})


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize("limit", ["-v", "-d"])
def test_the_fit_knows_the_processs_limits(endless, limit):
    line = f'ulimit {limit} 2500000 && exec "$0" -m ggplug run -m "$1" -dev cpu -p Hi -n 3'
    done = subprocess.run(
        ["sh", "-c", line, sys.executable, endless], capture_output=True, text=True
    )
    assert (done.returncode, len(done.stdout)) == (0, 4), done.stderr


def test_a_context_that_nobody_asked_for_leaves_half_of_the_ram(endless):
    with DevicePool(Catalog(discover(), {})) as pool:
        (load,) = plan_model(read_gguf(endless), Settings(device="cpu"), pool).fit.loads
    assert 0.45 < load.needed / load.free < 0.51


def test_the_signatures_that_editors_read_have_every_option():
    parameters = inspect.signature(ggplug.load).parameters
    defaults = {field.name: field.default for field in fields(Settings)}
    assert {name: parameters[name].default for name in defaults} == defaults
    assert {field.name for field in fields(Sampling)} <= ReplyOptions.__optional_keys__
