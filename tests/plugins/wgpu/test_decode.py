"""A decoded token takes few dispatches, and `ggplug tune` chooses among mat-vecs that are right."""

from contextlib import closing
from itertools import product

import numpy as np
import pytest

from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings as LoadSettings
from ggplug.engine.startup import start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType, ops
from ggplug.tools.synth import Shape, synth
from ggplug_conformance.draw import Draw, floats
from ggplug_conformance.scenario import graph_of
from ggplug_conformance.trial import Trial
from ggplug_wgpu import Feature, Settings, Tuning, open_device
from ggplug_wgpu._settings import MATVECS
from plugins.wgpu.fixtures import error_share, results

SETTINGS = Settings(2**22, tuning=Tuning(busy_groups=8))


@pytest.fixture
def own_cache(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr("ggplug_wgpu._tuning.folder", lambda: tmp_path)


@pytest.fixture
def launched(adapter, monkeypatch):
    """The kernels of the launches that are prepared."""
    from ggplug_wgpu._queue import Queue

    kernels, prepare = [], Queue.prepare

    def watched(queue, launches, *rest):
        kernels.extend(launch.kernel for launch in launches)
        return prepare(queue, launches, *rest)

    monkeypatch.setattr(Queue, "prepare", watched)
    return kernels


@pytest.mark.parametrize(
    ("sequences", "attention"), [(1, ["attention_lone", "merge"]), (8, ["attention_lone"])]
)
def test_a_layers_dispatches(adapter, tmp_path, monkeypatch, sequences, attention):
    """A barrier follows each. Eight sequences fill this GPU, so their pages are not split."""
    from ggplug_wgpu._queue import Queue, Submission

    synth(Shape("llama", 8, 256, 256, 4, 2, 64, 64), path := tmp_path / "model.gguf", "Q4_K_M")
    file, launches = read_gguf(path), []
    values = [file.weights[f"blk.{i}.attn_v.weight"].dtype for i in range(2)]
    assert values == [DType.Q6_K, DType.Q4_K]
    settings = LoadSettings(device="vulkan:0", context=256, micro_batch=32, sequences=8)
    with start_runner(file, settings, Catalog(discover(), {})) as runner:
        runner.devices["vulkan:0"].use(tuning=Tuning(busy_groups=32))
        # Counting needs no kernel to be compiled.
        idle = [Submission([], [])]
        monkeypatch.setattr(Queue, "prepare", lambda _, made, *rest: launches.extend(made) or idle)
        score(runner, {runner.start([i]): 1 for i in range(sequences)}, [runner.step.logits])
    layer = ["matvec", "heads", *attention, "matvec", "matvec", "matvec"]
    kernels = [launch.kernel.files[0] for launch in launches]
    # The last layer first gathers the rows that need logits.
    assert kernels[: 1 + 7 * len(layer)] == ["lookup", *layer * 7]


class Always(dict):
    """A plan that has one mat-vec for every product."""

    def __init__(self, variant):
        self.get = lambda name: variant


def projection(draw, types, width):
    weights = tuple(draw.matrix(dtype, 21, width) for dtype in types)
    return graph_of(ops.NormProject(floats("x", width), draw.vector(width), 1e-5, weights))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "features"), [*product(MATVECS, ["subgroups,dots"]), ("deep_halves", "subgroups")]
)
def test_every_matvec_is_right(gpu, launched, variant, features):
    """The rows are staged in several chunks, and the last is less than a turn of the threads."""
    device = gpu(matvecs=Always(variant), features=frozenset(map(Feature, features.split(","))))
    draw = Draw(rng := np.random.default_rng(0))
    graph = projection(draw, (DType.Q4_K, DType.Q4_K, DType.Q6_K), 17 * 1024 + 256)
    assert Trial(None, device, rng).check(draw.replays(graph, (1,), "even")).error <= 1
    if MATVECS[variant].ahead > 2:
        assert error_share(device, "expert_glu/q8_0/n=21,k=288,t=1+0+5+29") <= 1
    shape = MATVECS[variant].threads, MATVECS[variant].ahead, MATVECS[variant].row_teams
    made = [dict(kernel.constants) for kernel in launched if kernel.files[0] == "matvec"]
    assert shape in {(own["THREADS"], own["AHEAD"], own["ROW_TEAMS"]) for own in made}


def test_tune_keeps_the_fastest_that_is_right(
    adapter, gpu, own_cache, edit_kernels, launched, monkeypatch
):
    from ggplug_wgpu._executable import Compiled

    few = {name: MATVECS[name] for name in ("deep", "halves")}
    monkeypatch.setattr("ggplug_wgpu._tuning.MATVECS", few)
    time_nodes = Compiled.time_nodes

    def timed(*arguments):
        own = dict(launched[-1].constants)
        return [time_nodes(*arguments)[0] + 100 / own["AHEAD"] / own["ROW_TEAMS"] ** 2]

    monkeypatch.setattr(Compiled, "time_nodes", timed)
    # `halves` is the fastest, but this driver loses the sums of a row's second team.
    fault = "TEAM, LANES, false)", "TEAM, TEAM, false)"
    edit_kernels(lambda source: source.replace(*fault) if "BATCH = 4u" in source else source)
    draw, lines = Draw(np.random.default_rng(0)), []
    graph, device = projection(draw, [DType.Q8_0], 64), gpu(SETTINGS, matvecs={"other": "deep"})
    assert device.tune([*graph.nodes, *graph.nodes], lines.append).is_file()
    assert device.allocated() == 0
    assert [line.split(" (")[0] for line in lines] == [
        "halves is left out: norm_project is wrong",
        "Q8_0[21x64] int8: deep",
    ]
    assert device.tune(graph_of(ops.Scale(floats("x", 4), 2.0)).nodes, lines.append) is None

    with closing(open_device(adapter, SETTINGS)) as tuned:
        assert tuned.settings.matvecs == {"other": "deep", "Q8_0[21x64] int8": "deep"}
        results(tuned, graph.nodes[0].op, {floats("x", 64): draw.rows(1, 64)})
        assert dict(launched[-1].constants)["AHEAD"] == 2
