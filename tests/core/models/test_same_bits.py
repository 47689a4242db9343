"""On the CPU, every architecture's logits are the same bit for bit, however they are batched."""

from dataclasses import replace

import numpy as np
import pytest

from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.tools.synth import TINY_SHAPES, synth

TOKENS = np.random.default_rng(0).integers(0, 260, 110).tolist()


def logits(file, threads, micro_batch, *sequences):
    catalog = Catalog(discover(), {"threads": threads})
    with start_runner(
        file, Settings(device="cpu", context=2048, micro_batch=micro_batch), catalog
    ) as runner:
        assert list(runner.devices) == ["cpu"]
        outputs = {runner.start(tokens): len(tokens) for tokens in sequences}
        return score(runner, outputs, [runner.step.logits])[runner.step.logits]


@pytest.mark.parametrize("architecture", TINY_SHAPES)
def test_threads_micro_batches_and_companions(architecture, tmp_path):
    synth(replace(TINY_SHAPES[architecture], context=2048), tmp_path / "model.gguf", "Q4_K_M")
    file = read_gguf(tmp_path / "model.gguf")
    expected = logits(file, 1, 512, TOKENS)
    assert expected.std(axis=0).min() > 0.01
    np.testing.assert_array_equal(logits(file, 1, 1, TOKENS), expected)
    np.testing.assert_array_equal(logits(file, 2, 7, TOKENS), expected)
    np.testing.assert_array_equal(logits(file, 64, 109, TOKENS), expected)
    together = logits(file, 3, 33, TOKENS[:-6:-1], TOKENS, TOKENS[50:87])
    np.testing.assert_array_equal(together[5 : 5 + len(TOKENS)], expected)
