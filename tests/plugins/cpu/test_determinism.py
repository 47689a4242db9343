"""A sequence's logits are the same bit for bit, however the work is cut up."""

import os

import numpy as np
import pytest

from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.formats.random_blocks import RANDOM_TYPES, random_rows
from ggplug.graph import DType
from ggplug.models.kit import Shape
from ggplug.models.layout import model_metadata, tensor_shapes
from ggplug_cpu._native import instruction_sets

# Past two chunks of attention.
TOKENS = np.random.default_rng(0).integers(0, 101, 270).tolist()
MODELS = {
    "qwen3": (Shape("qwen3", 3, 256, 256, 8, 2, 32, 101), {}),
    "windowed": (
        Shape("llama", 2, 256, 256, 4, 4, 64, 101),
        {"llama.attention.sliding_window": 50},
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def file(request, tmp_path_factory):
    """Every weight type in the first model, so that siblings differ too."""
    shape, extra = MODELS[request.param]
    rng, types, weights = np.random.default_rng(1), list(RANDOM_TYPES) * 2, []
    for name, size in tensor_shapes(shape).items():
        if len(size) == 1:
            dtype, data = DType.F32, rng.normal(1, 0.2, size).astype(np.float32)
        else:
            dtype = types.pop()
            data = random_rows(dtype, size, rng, size[1] ** -0.5)
        weights.append(PendingWeight(name, dtype, size, iter([data])))
    path = tmp_path_factory.mktemp("mixed") / "mixed.gguf"
    write_gguf(path, model_metadata(shape, "mixed", "F32") | extra, weights)
    return read_gguf(path)


@pytest.fixture(scope="module", params=list(instruction_sets()))
def start(request, file):
    def start(threads=2, micro_batch=512, keys="f16", values="f16", context=1024):
        catalog = Catalog(discover(), {"threads": threads, "cpu_isa": request.param})
        return start_runner(
            file,
            Settings(
                device="cpu",
                context=context,
                micro_batch=micro_batch,
                cache_type_k=keys,
                cache_type_v=values,
            ),
            catalog,
        )

    return start


def logits(runner, *sequences):
    outputs = {runner.start(tokens): len(tokens) for tokens in sequences}
    return score(runner, outputs, [runner.step.logits])[runner.step.logits]


@pytest.fixture(scope="module")
def expected(start):
    with start(threads=1) as runner:
        rows = logits(runner, TOKENS)
    assert rows.std(axis=0).min() > 0.01
    return rows


@pytest.mark.parametrize(
    ("threads", "micro_batch"),
    [(2, 512), (16, 512), (1, 1), (3, 1), (2, 2), (3, 3), (5, 7), (2, 33)],
)
def test_threads_and_micro_batches(start, expected, threads, micro_batch):
    with start(threads, micro_batch) as runner:
        np.testing.assert_array_equal(logits(runner, TOKENS), expected)


@pytest.mark.parametrize(
    ("keys", "values"),
    [("f32", "bf16"), ("q8_0", "q8_0"), ("q5_0", "q4_k"), ("q5_k", "q4_0"), ("q4_0", "q5_0")],
)
def test_cache_types(start, expected, keys, values):
    def run(threads, micro_batch):
        with start(threads, micro_batch, keys, values) as runner:
            return logits(runner, TOKENS)

    whole = run(1, 512)
    assert not np.array_equal(whole, expected)
    np.testing.assert_array_equal(run(2, 1), whole)
    np.testing.assert_array_equal(run(3, 21), whole)


def test_companions_in_prefill(start, expected):
    with start() as runner:
        rows = logits(runner, TOKENS[:-6:-1], TOKENS, TOKENS[100:137])
    np.testing.assert_array_equal(rows[5 : 5 + len(TOKENS)], expected)


@pytest.mark.parametrize("companions", [1, 3, 8])
def test_companions_in_decode(start, expected, companions):
    with start() as runner:
        others = [runner.start(TOKENS[i : i + 11 * i]) for i in range(1, companions + 1)]
        ours = runner.start(TOKENS[:250])
        for position in range(250, 260):
            for sequence in (*others, ours):
                sequence.tokens.append(TOKENS[position])
            outputs = score(runner, dict.fromkeys((*others, ours), 1), [runner.step.logits])
            np.testing.assert_array_equal(outputs[runner.step.logits][-1], expected[position])


def test_a_deep_sequence_is_split_in_waves_beside_a_short_one(start):
    """On one thread, five tokens at this depth have more chunks than one wave takes."""
    tokens = TOKENS * 7
    with start(threads=1, context=2048) as runner:
        deep = runner.start(tokens)
        whole = score(runner, {deep: 5}, [runner.step.logits])[runner.step.logits]
        deep.cached -= 5
        outputs = score(runner, {runner.start([1]): 1, deep: 5}, [runner.step.logits])
    np.testing.assert_array_equal(outputs[runner.step.logits][1:], whole)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_closes(start, expected):
    with start() as runner:
        logits(runner, TOKENS[:9])
        if (child := os.fork()) == 0:
            same = False
            try:
                same = np.array_equal(logits(runner, TOKENS), expected)
                runner.close()
            finally:
                os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0
