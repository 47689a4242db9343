"""The encoders of blocks. tests/core/convert/test_quantize.py sets them beside llama.cpp's."""

import gguf
import numpy as np
import pytest

from ggplug.errors import InputError
from ggplug.graph import DType
from ggplug_cpu._encoder import block_encoder
from ggplug_cpu._native import instruction_sets

ROUNDED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
SEARCHED = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]


def awkward_rows():
    """An odd number of blocks, so that some lanes are spare."""
    normal = np.random.default_rng(0).standard_normal((3, 768), np.float32)
    lone, ones = np.arange(768) == 300, np.ones(768)
    odd = [ones, -ones, lone, lone * -65504, abs(normal[0]) + 9, np.round(4 * normal[0]) / 2]
    return np.vstack(
        [*odd, normal, normal[0] * 1e4, normal[0].clip(-1, 1) * 65504], dtype=np.float32
    )


def decoded(name, rows, importance=None):
    blocks = block_encoder(DType[name])(rows, importance)
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", ROUNDED + SEARCHED)
@pytest.mark.parametrize("importance", [None, np.geomspace(1e-4, 100, 768, dtype=np.float32)])
def test_every_instruction_set_writes_the_same_bytes(name, importance):
    rows, dtype = awkward_rows(), DType[name]
    alone = np.vstack([block_encoder(dtype)(row[None], importance) for row in rows])
    for isa in instruction_sets():
        np.testing.assert_array_equal(block_encoder(dtype, isa)(rows, importance), alone)


@pytest.mark.parametrize("name", ROUNDED)
def test_without_importance_the_small_blocks_have_their_fixed_rounding(name):
    rows = awkward_rows()
    expected = gguf.quants.quantize(rows, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(
        decoded(name, rows), gguf.quants.dequantize(expected, gguf.GGMLQuantizationType[name])
    )


@pytest.mark.parametrize("name", ROUNDED + SEARCHED)
@pytest.mark.parametrize("importance", [None, np.ones(768, np.float32)])
def test_awkward_rows_come_back_within_the_types_precision(name, importance):
    rows = awkward_rows()
    bits = int(name.removeprefix("I")[1])
    errors = np.linalg.norm(decoded(name, rows, importance) - rows.astype(float), axis=1)
    assert (errors <= 2.0 ** (1 - bits) * np.linalg.norm(rows, axis=1)).all()
    for size in (0, 1e-12, 1e-25, 1e-42):  # Too small for any half float's scale.
        assert not decoded(name, rows[6:7] * np.float32(size), importance).any()


@pytest.mark.parametrize("name", SEARCHED)
def test_a_column_that_outweighs_the_rest_is_nearly_exact(name):
    rows = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    importance = np.where(np.arange(256) == 77, 256, 1e-3).astype(np.float32)
    plain, weighed = (abs(decoded(name, rows, own) - rows)[:, 77] for own in (None, importance))
    assert np.median(weighed) < np.median(plain) / 10


def test_other_types_and_wrong_sizes_are_refused():
    assert block_encoder(DType.IQ2_XS) is None
    for columns, importance in ((32, None), (512, np.ones(256))):
        with pytest.raises(InputError, match=f"rows of {columns}"):
            block_encoder(DType.Q4_K)(np.ones((1, columns), np.float32), importance)
