import numpy as np
import pytest

from ggplug.errors import InputError
from ggplug.formats.random_blocks import RANDOM_TYPES, random_rows
from ggplug.graph import DType, Weight

SHAPE = (256, 1024)
TOP_BYTES = {DType.Q2_K: {81, 83}, DType.Q3_K: {109}, DType.Q6_K: {209}, DType.MXFP4: {0}}
TOP_BYTES[DType.IQ1_M] = {53, 55}


@pytest.mark.parametrize("dtype", RANDOM_TYPES, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize(("std", "centred"), [(0.002, False), (3.0, False), (1.0, True)])
def test_values_have_mean_zero_and_the_given_deviation(dtype, std, centred):
    rows = random_rows(dtype, SHAPE, np.random.default_rng(1), std, centred=centred)
    assert (rows.dtype, rows.shape) == (np.uint8, (SHAPE[0], dtype.nbytes(SHAPE[1])))
    values = Weight("w", dtype, SHAPE, rows.tobytes()).floats()
    assert values.std() == pytest.approx(std, rel=0.05)
    assert abs(values.mean()) < 0.03 * std


@pytest.mark.parametrize("dtype", RANDOM_TYPES[3:], ids=lambda dtype: dtype.name)
def test_all_but_the_top_bytes_of_scales_are_evenly_random(dtype):
    blocks = random_rows(dtype, SHAPE, np.random.default_rng(1), 1).reshape(-1, dtype.block_bytes)
    share_of_ones = np.unpackbits(blocks, axis=1).mean(axis=0).reshape(-1, 8)
    uneven_bytes = np.flatnonzero((abs(share_of_ones - 0.5) > 0.15).any(axis=1))
    assert set(uneven_bytes) <= TOP_BYTES.get(dtype, {1, 3})


def test_what_cannot_be_made_is_refused():
    with pytest.raises(InputError, match="multiples of 256, not 576"):
        random_rows(DType.Q4_K, (1, 576), np.random.default_rng(), 1)
    with pytest.raises(InputError, match="cannot make random TQ1_0"):
        random_rows(DType.TQ1_0, (1, 256), np.random.default_rng(), 1)
