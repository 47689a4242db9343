"""Weights that are read in place from a mapped file: the same bits, and no harm from changes."""

import faulthandler
import mmap
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ggplug
from ggplug.backend import Memory
from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.settings import Settings
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.random_blocks import RANDOM_TYPES, random_rows
from ggplug.graph import Builder, DType, Extent, FileRange, Tensor, Weight, ops
from ggplug.measure.plan import describe
from ggplug.scheduler import Program
from ggplug.scheduler.plan import rough_plan
from ggplug.scheduler.residency import Paged, Residency
from ggplug.tools.synth import Experts, Shape, synth
from ggplug_cpu import _weights
from ggplug_cpu._native import instruction_sets
from ggplug_cpu._support import WEIGHT_TYPES
from support.apart import run_apart
from support.servers import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

MIXTURE = Shape("qwen3moe", 2, 256, 256, 2, 1, 32, 101, context=64, experts=Experts(16, 2, 256))
TOKENS = [3, 100, 0, 57, 3]
SMALL = {"device": "cpu", "micro_batch": 8, "speculation": "none"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The bytes of two models of one size."""
    path = tmp_path_factory.mktemp("mixture") / "m.gguf"
    return [synth(MIXTURE, path, "Q4_K_M", seed=seed) or path.read_bytes() for seed in (0, 1)]


@pytest.fixture
def path(stored, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(stored[0])
    os.utime(path, (0, 0))  # A coarse clock could give a later write the same time.
    return path


@pytest.fixture
def expected(path):
    with ggplug.load(path, load_mode="none", **SMALL) as model:
        assert not is_mapped(path)
        return model.logits(TOKENS)


@pytest.fixture
def deferring(monkeypatch):
    """Any model is large enough to defer, and only a step starts the filling."""
    monkeypatch.setattr(_weights, "DEFERRED_BYTES", 0)
    monkeypatch.setattr(_weights, "FILL_DELAY_SECONDS", None)


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def leave_free(monkeypatch, nbytes):
    monkeypatch.setattr("ggplug_cpu.host_memory", lambda: Memory(1 << 40, nbytes, is_host=True))


def planned(path, **settings):
    return describe(read_gguf(path), Settings(**SMALL | settings), Catalog(discover(), {}))


@pytest.mark.parametrize("isa", instruction_sets())
def test_every_type_gives_the_same_bits_in_place(isa, tmp_path):
    """Rows end inside a panel, and columns inside a stretch where the type allows it.

    The F32 matrix is flat enough to be multiplied in slices.
    """
    rng, g, inputs, outputs = np.random.default_rng(0), Builder(), {}, []
    ids, rows = (
        Tensor(name, DType.I32, Extent.TOKENS, shape) for name, shape in [("i", (2,)), ("r", ())]
    )
    with (tmp_path / "weights").open("wb") as file:
        for dtype in (dtype for dtype in RANDOM_TYPES if dtype.name in WEIGHT_TYPES):
            columns = {1: 651, 32: 352, 256: 512}[dtype.block_size]
            source = FileRange(file.name, file.tell())
            file.write(random_rows(dtype, (3 * 37, columns), rng, 0.1).tobytes())
            matrix = Weight(f"{dtype.name} matrix", dtype, (3 * 37, columns), source)
            stack = Weight(f"{dtype.name} stack", dtype, (3, 37, columns), source)
            x = Tensor(dtype.name, DType.F32, Extent.TOKENS, (columns,))
            inputs[x] = rng.normal(size=(20, columns)).astype(np.float32)
            uses = (
                ops.Matmul(x, matrix),
                ops.ExpertMatmul(x, stack, ids),
                ops.Lookup(matrix, rows),
            )
            outputs += map(g, uses)
    inputs[ids] = rng.integers(0, 3, (20, 2), np.int32)
    inputs[rows] = np.linspace(0, 110, 20).astype(np.int32)
    graph, results = g.finish(*outputs), []
    device = Catalog(discover(), {"cpu_isa": isa, "threads": 2}).select("cpu")[0].open()
    for paged in (Paged.NOTHING, Paged.ALL):
        plan = rough_plan(graph, {"cpu": device}, {Extent.TOKENS: 20}, None, {}, Residency(paged))
        assert (plan.shares["cpu"].weight_bytes == 0) == (paged is Paged.ALL)
        with Program(plan, {"cpu": device}) as program:
            results.append(program.run(inputs).result())
    device.close()
    for tensor in outputs:
        np.testing.assert_array_equal(results[1][tensor], results[0][tensor], tensor.name)


def test_a_mixture_larger_than_memory_pages_its_experts(path, expected, monkeypatch, caplog):
    (held,) = planned(path)["devices"]
    weights = read_gguf(path).weights.values()
    sparse = sum(it.nbytes for it in weights if "_exps" in it.name or "token_embd" in it.name)
    assert held["paged_bytes"] == 0
    leave_free(monkeypatch, free := path.stat().st_size * 20 // 24)
    (paged,) = (plan := planned(path))["devices"]
    assert (paged["paged_bytes"], plan["context"]) == (sparse, MIXTURE.context)
    assert paged["weight_bytes"] <= held["weight_bytes"] - sparse
    with ggplug.load(path, **SMALL) as model:
        assert is_mapped(path)
        np.testing.assert_array_equal(model.logits(TOKENS), expected)
    assert f"{sparse:,} bytes of weights are paged" in caplog.text
    assert not is_mapped(path)
    assert list(path.parent.iterdir()) == [path]
    for mode in ("none", "mlock", "mmap+mlock"):
        with pytest.raises(
            ggplug.OutOfMemory, match=f"{free:,} are free; it would fit with -lm auto"
        ):
            planned(path, load_mode=mode)


def test_a_dense_model_is_paged_only_when_asked(tmp_path, monkeypatch):
    synth(Shape("llama", 2, 256, 2048, 2, 1, 32, 101, context=64), path := tmp_path / "d", "Q8_0")
    leave_free(monkeypatch, path.stat().st_size // 2)
    with pytest.raises(ggplug.OutOfMemory, match="it would fit with -lm mmap"):
        planned(path)
    assert planned(path, load_mode="mmap")["devices"][0]["paged_bytes"] > path.stat().st_size * 0.9


def test_a_context_that_nobody_asked_for_leaves_the_room_to_paged_weights(tmp_path, monkeypatch):
    shape = Shape("qwen3moe", 1, 256, 256, 1, 1, 32, 101, context=1 << 20, experts=MIXTURE.experts)
    synth(shape, path := tmp_path / "long.gguf", "F16")
    leave_free(monkeypatch, path.stat().st_size // 2)
    assert planned(path)["context"] == 4096
    assert planned(path, context=8192)["context"] == 8192


def test_deferred_weights_become_resident(path, expected, stored, deferring):
    with ggplug.load(path, **SMALL) as model:
        assert is_mapped(path)
        np.testing.assert_array_equal(model.logits(TOKENS), expected)
        wait_until(lambda: not is_mapped(path))
        path.write_bytes(stored[1])
        np.testing.assert_array_equal(model.logits(TOKENS), expected)


def test_closing_ends_the_filling(path, deferring):
    ggplug.load(path, **SMALL).close()
    wait_until(lambda: not is_mapped(path))


@pytest.mark.parametrize("mode", ["mmap", "auto"])
def test_a_file_that_is_renamed_over_keeps_working(path, expected, stored, deferring, mode):
    with ggplug.load(path, load_mode=mode, **SMALL) as model:
        (new := path.with_name("new")).write_bytes(stored[1])
        new.replace(path)
        np.testing.assert_array_equal(model.logits(TOKENS), expected)
        wait_until(lambda: is_mapped(path) == (mode == "mmap"))
        np.testing.assert_array_equal(model.logits(TOKENS), expected)


@pytest.mark.parametrize("mode", ["mmap", "auto"])
def test_a_file_that_is_overwritten_is_an_error(path, stored, deferring, mode):
    with ggplug.load(path, load_mode=mode, **SMALL) as model:
        with path.open("r+b") as file:
            file.write(stored[1])
        for _ in range(2):
            with pytest.raises(ggplug.ModelError, match=r"m\.gguf has changed while it was mapped"):
                model.logits(TOKENS)
            os.utime(path, (0, 0))


def errors_of_shrinking(path):
    """In the last round the file gets its size and time back, so only the fault tells."""
    _weights.DEFERRED_BYTES, _weights.FILL_DELAY_SECONDS = 0, None
    data, errors, run = path.read_bytes(), [], _weights.Weights.run

    def mend():
        path.write_bytes(data)
        os.utime(path, (0, 0))

    def run_and_mend(weights, kernels):
        return run(weights, lambda: (kernels(), mend())[0])

    for mode, how in (("mmap", run), ("auto", run), ("mmap", run_and_mend)):
        mend()
        with ggplug.load(path, load_mode=mode, **SMALL) as model:
            # This takes the signal over, as other libraries do.
            faulthandler.disable()
            faulthandler.enable()
            os.truncate(path, len(data) // 3)
            _weights.Weights.run = how
            with pytest.raises(ggplug.ModelError) as error:
                model.logits(TOKENS)
            errors.append(str(error.value))
    return errors


def test_a_file_that_shrinks_is_an_error_and_no_bus_fault(path):
    assert run_apart(errors_of_shrinking, path) == [
        *[f"{path} has changed while it was mapped; load it again"] * 2,
        f"the system could not read a part of {path}; load it again",
    ]


def test_another_mappings_bus_fault_still_ends_the_process(path):
    script = """
import faulthandler, mmap, sys
from ggplug_cpu._native import lib
lib.ggplug_catch_faults()
faulthandler.enable()
lib.ggplug_catch_faults()
with open(sys.argv[1], "r+b") as file:
    pages = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    pages[0]
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, timeout=60)
    assert done.returncode == -signal.SIGBUS
    assert b"Fatal Python error: Bus error" in done.stderr


@pytest.mark.parametrize("mode", ["mlock", "mmap+mlock"])
def test_locked_weights_are_locked_or_the_user_is_told(path, expected, mode, caplog):
    def locked():
        return int(Path("/proc/self/status").read_text().split("VmLck:")[1].split()[0]) * 1024

    (device,) = planned(path, load_mode=mode)["devices"]
    assert device["paged_bytes"] == 0
    with ggplug.load(path, load_mode=mode, **SMALL) as model:
        is_locked = locked() >= device["weight_bytes"] - mmap.PAGESIZE
        assert is_locked != ("raise ulimit -l" in caplog.text)
        np.testing.assert_array_equal(model.logits(TOKENS), expected)
    assert locked() == 0
