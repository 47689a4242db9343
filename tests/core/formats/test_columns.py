import numpy as np
import pytest

from ggplug.formats.columns import pick_rows, split_columns
from ggplug.formats.head_stacks import head_stack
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


@pytest.mark.parametrize(("transposed", "given"), [(False, DType.Q8_0), (True, DType.F16)])
def test_a_stack_of_heads_can_be_read_and_cut_anywhere(transposed, given):
    data = random_rows(DType.Q8_0, (15, 32), np.random.default_rng(0), 1).tobytes()
    whole = Weight("w", DType.Q8_0, (15, 32), data)
    stack = head_stack(whole, 3, range(1, 4), transposed=transposed)
    expected = whole.floats().reshape(3, 5, 32)[:, 1:4]
    expected = expected.swapaxes(1, 2).astype(np.float16) if transposed else expected
    assert stack.dtype is given
    np.testing.assert_array_equal(stack.floats(), expected)
    rows = expected.reshape(stack.row_count, -1)
    np.testing.assert_array_equal(stack.cut("part", 2, len(rows) - 1).floats(), rows[2:-1])
    assert stack.read(len(rows)).size == 0
