import numpy as np
import pytest

from ggplug.formats.columns import pick_rows, split_columns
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


def test_picked_rows_can_be_read_and_cut_anywhere():
    values, rows = np.arange(24.0).reshape(12, 2), np.array([8, 9, 10, 0, 1, 5, 4])
    picked = pick_rows(Weight.from_floats("whole", values), "picked", rows)
    for start in range(8):
        for stop in range(start, 8):
            expected = values[rows[start:stop]].tolist()
            assert picked.read(start, stop).view(np.float32).tolist() == expected
            assert picked.cut("part", start, stop).floats().tolist() == expected
