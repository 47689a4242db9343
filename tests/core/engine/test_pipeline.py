"""With no -ub, a prompt is cut finer where that gets it through several devices sooner."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import ggplug
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import Extent
from ggplug.tools.synth import Experts, Shape, synth
from support.capped_backends import PLENTY, machine, start_on

DENSE = Shape("llama", 12, 32, 64, 2, 1, 16, 96, context=2048)
HALVES = {"tensor_split": (6, 7)}
TWO_CPUS = {"device": "cpu:0,cpu:1", "cpu_devices": 2, "threads": 1, "tensor_split": (1, 2)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    mixture = replace(DENSE, architecture="qwen3moe", experts=Experts(16, 1, 64))
    folder = tmp_path_factory.mktemp("pipeline")
    for name, shape in (("dense", DENSE), ("mixture", mixture)):
        synth(shape, folder / name, "F32")
    return {it.name: read_gguf(it) for it in folder.iterdir()}


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("dense", HALVES, [128, 256, 512]),
        ("dense", {"tensor_split": (3, 3, 3, 4)}, [64, 128, 256]),
        ("dense", HALVES | {"override_tensor": {"token_embd": "host"}}, [128, 256, 512]),
        ("dense", {"tensor_split": (11, 2)}, [512, 512, 512]),
        ("mixture", HALVES, [512] * 3),
        ("dense", {}, [512] * 3),
        ("dense", {"tensor_split": (12, 1)}, [512] * 3),  # The second has only the output.
        ("dense", {"gpu_layers": 7}, [512] * 3),
        ("dense", {"gpu_layers": 7, "stream_from": 256}, [512] * 3),
        ("dense", HALVES | {"micro_batch": 512}, [512] * 3),
        ("dense", HALVES | {"micro_batch": 300}, [300] * 3),
    ],
)
def test_steps_shrink_only_where_a_pipeline_pays(files, model, settings, expected):
    with start_on(machine(*[PLENTY] * 4), files[model], **{"micro_batch": None} | settings) as it:
        assert [it.step_tokens([prompt]) for prompt in (128, 512, 2048)] == expected
        assert it.step_tokens([1] * 400) == it.program.plan.limits[Extent.TOKENS]


@pytest.mark.parametrize(
    "read",
    [
        lambda model, tokens: model.logits(tokens, last_only=True),
        lambda model, tokens: model.complete(tokens, max_tokens=1, temperature=0).read(),
    ],
)
def test_a_prompt_keeps_one_size_of_step_and_gives_the_same_bits(tiny_model, monkeypatch, read):
    tokens, sizes = list(range(200)), []
    with ggplug.load(tiny_model, device="cpu") as model:
        expected = read(model, tokens)
    with ggplug.load(tiny_model, **TWO_CPUS) as model:
        queue = model._runner.queue

        def counted(batch, *rest):
            sizes.append(sum(it.stop - it.start for it in batch))
            return queue(batch, *rest)

        monkeypatch.setattr(model._runner, "queue", counted)
        np.testing.assert_array_equal(read(model, tokens), expected)
    assert sizes == [64, 64, 64, 8]


@pytest.mark.parametrize("device", ["cpu:0", "cpu:1"])
@pytest.mark.parametrize("error", [ggplug.DeviceError("it broke"), KeyboardInterrupt()])
def test_a_prompt_that_fails_in_the_middle_can_be_read_again(
    tiny_model, monkeypatch, device, error
):
    def reply():
        return model.complete(list(range(200)), max_tokens=8, temperature=0).read()

    def run(executable, *arguments):
        if executable._device is model._runner.devices[device] and next(calls) == 2:
            raise error
        return working(executable, *arguments)

    with ggplug.load(tiny_model, device="cpu") as model:
        expected = reply()
    with ggplug.load(tiny_model, **TWO_CPUS, micro_batch=32) as model:
        kind = type(model._runner.program._routes[None][0].variants[0].executable)
        working, calls = kind.run, count()
        monkeypatch.setattr(kind, "run", run)
        with pytest.raises(type(error)):
            reply()
        assert reply() == expected
