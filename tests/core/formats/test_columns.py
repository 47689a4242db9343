import numpy as np
import pytest

from ggplug.formats.columns import split_columns
from ggplug.formats.random_blocks import random_rows
from ggplug.graph import DType, Weight


@pytest.mark.parametrize(
    ("stored", "edge", "given"),
    [("F16", 100, "F16"), ("Q4_K", 256, "Q4_K"), ("Q8_0", 96, "Q8_0"), ("Q4_K", 96, "F32")],
)
def test_both_sides_keep_their_values_and_if_they_can_their_type(stored, edge, given):
    dtype, shape = DType[stored], (9, 512)
    whole = Weight(
        "w", dtype, shape, random_rows(dtype, shape, np.random.default_rng(0), 1).tobytes()
    )
    sides = split_columns(whole, edge)
    assert [it.dtype.name for it in sides] == [given] * 2
    np.testing.assert_array_equal(np.hstack([it.floats() for it in sides]), whole.floats())
    np.testing.assert_array_equal(sides[1].cut("rows", 2, 5).floats(), whole.floats()[2:5, edge:])
