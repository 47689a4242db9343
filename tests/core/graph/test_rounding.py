"""Our cache encoders, held to the `gguf` package's reading of the same blocks."""

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from ggplug.graph import DType, KVCache
from ggplug.graph._rounding import BITS, encode_centred, encode_offset, rounded


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def halves(x):
    return x.astype(np.float16).reshape(len(x), 1).view(np.uint8)


def nibbles(q, run):
    pairs = (q & 15).reshape(len(q), -1, 2, run)
    return (pairs[:, :, 0] | pairs[:, :, 1] << 4).reshape(len(q), -1)


def centred_blocks(x, bits):
    d, q = encode_centred(x.reshape(-1, 32), bits)
    if bits == 8:
        return np.hstack([halves(d), q.astype(np.int8).view(np.uint8)])
    q = (q + 2 ** (bits - 1)).astype(np.uint8)
    fifth = [np.packbits(q >> 4, axis=1, bitorder="little")] * (bits == 5)
    return np.hstack([halves(d), *fifth, nibbles(q, 16)])


def offset_blocks(x, bits):
    d, dmin, *small = encode_offset(x.reshape(-1, 8, 32), bits)
    s, m, q = (it.astype(np.uint8) for it in small)
    s, m = s[..., 0], m[..., 0]
    low = [it[:, :4] | it[:, 4:] >> 4 << 6 for it in (s, m)]
    fifth = [np.packbits(q >> 4, axis=1, bitorder="little")[:, 0]] * (bits == 5)
    high = s[:, 4:] & 15 | m[:, 4:] << 4
    return np.hstack([halves(d), halves(dmin), *low, high, *fifth, nibbles(q, 32)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", BITS, ids=lambda it: it.name)
def test_gguf_reads_our_blocks_as_we_do(dtype):
    x = normal(40, 4, 64) * np.exp(2 * normal(40, 4, 1))
    x[0], x[1], x[2], x[3, 0], x[4] = 0, abs(x[1]), -abs(x[2]), 0, 1e-12
    blocks = (centred_blocks if dtype.block_size == 32 else offset_blocks)(x, BITS[dtype])
    read = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(dtype.value))
    assert_array_equal(rounded(dtype, x), read.reshape(x.shape))


@pytest.mark.parametrize("size", [64, 80, 100, 512])
@pytest.mark.parametrize("dtype", BITS, ids=lambda it: it.name)
def test_the_error_is_that_of_the_types_bits(dtype, size):
    x = normal(50, 3, size)
    # 32 normal values span about ±2.4, and rounding errs by a step over √12.
    assert (rounded(dtype, x) - x).std() < 4.8 / 2 ** BITS[dtype] / 12**0.5 * 1.05


def test_a_small_block_never_spans_heads():
    x = normal(2, 3, 80)
    loud = x * np.array([1, 1000, 1], np.float32)[:, None]
    assert_array_equal(rounded(DType.Q4_0, loud)[:, ::2], rounded(DType.Q4_0, x)[:, ::2])


def test_bf16_rounds_to_even_and_keeps_what_is_not_finite():
    x = np.append(normal(99), [1 + 2**-8, 1 + 3 * 2**-8, np.inf, np.nan]).astype(np.float32)
    expected = torch.tensor(x).bfloat16().float()
    assert_array_equal(rounded(DType.BF16, x.reshape(1, 1, -1)).ravel(), expected)


def test_a_position_takes_whole_blocks():
    cache = KVCache("cache", 1, 32, 3, 64, 80, DType.Q4_K, DType.Q8_0)
    assert cache.position_bytes == 144 + 3 * 3 * 34
