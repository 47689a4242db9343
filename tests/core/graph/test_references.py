"""The references are the oracle for every device, so they are held to torch and to plain loops."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from ggplug.graph import DType, KVArrays, KVCache, ops
from support.operands import CACHE

PAGE_TABLE = np.array([[4, 0, 2], [1, 5, -77]], np.int32)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def test_lookup_and_gather_pick_rows():
    table, ids = normal(7, 4), np.array([6, 0, 6], np.int32)
    expected = functional.embedding(torch.tensor(ids), torch.tensor(table))
    assert_array_equal(ops.Lookup.reference(table, ids), expected)
    assert_array_equal(ops.Gather.reference(table, ids), expected)


def test_matmul_is_a_linear_layer():
    x, weight = normal(3, 8), normal(5, 8)
    expected = functional.linear(torch.tensor(x), torch.tensor(weight))
    assert_allclose(ops.Matmul.reference(x, weight), expected)


def test_add_takes_a_tensor_or_a_bias():
    x = np.array([[1.0, 2.0], [3.0, 4.0]])
    assert ops.Add.reference(x, x).tolist() == [[2, 4], [6, 8]]
    assert ops.Add.reference(x, np.array([10.0, 20.0])).tolist() == [[11, 22], [13, 24]]


@pytest.mark.parametrize("run", [12, 4])
def test_rms_norm_works_on_rows_or_on_heads(run):
    x, weight = normal(3, 12), normal(run)
    expected = functional.rms_norm(torch.tensor(x).view(3, -1, run), [run], torch.tensor(weight), 1)
    assert_allclose(ops.RmsNorm.reference(x, weight, 1.0), expected.view(3, 12))


@pytest.mark.filterwarnings("error")
def test_glu_is_swiglu_and_does_not_overflow():
    gate, up = np.array([[-1e4, -30, -1, 0, 2, 30, 1e4]], np.float32), normal(1, 7)
    expected = functional.silu(torch.tensor(gate).double()) * torch.tensor(up)
    assert_allclose(ops.Glu.reference(gate, up), expected, rtol=1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [4, 3])
def test_rope_multiplies_each_pair_by_a_complex_unit(interleaved, pairs):
    x, positions = normal(3, 16), np.array([0, 5, 100_000], np.int32)
    frequencies = np.float32(1e4) ** -(np.arange(pairs, dtype=np.float32) / pairs)
    expected = x.copy()
    for t, head, i in np.ndindex(3, 2, pairs):
        a, b = np.add(8 * head, (2 * i, 2 * i + 1) if interleaved else (i, i + pairs))
        angle = float(np.float32(positions[t]) * frequencies[i])
        turned = complex(x[t, a], x[t, b]) * complex(math.cos(angle), math.sin(angle))
        expected[t, a], expected[t, b] = turned.real, turned.imag
    before = x.copy()
    assert_allclose(ops.Rope.reference(x, positions, frequencies, 8, interleaved), expected)
    assert_array_equal(x, before)


def test_kv_write_touches_only_the_addressed_slots_and_rounds():
    cache = KVArrays.zeros(KVCache("cache", 6, 4, 2, 8, 6, DType.F16, DType.F32))
    k, v = normal(2, 16), normal(2, 12)
    ops.KVWrite.reference(cache, k, v, np.array([9, 4]), np.array([0, 1]), PAGE_TABLE)
    assert np.argwhere(cache.keys.any(axis=(2, 3))).tolist() == [[2, 1], [5, 0]]
    assert_array_equal(cache.keys[2, 1].ravel(), k[0].astype(np.float16))
    assert_array_equal(cache.values[5, 0].ravel(), v[1].astype(np.float32))


@pytest.mark.parametrize("window", [None, 1, 5])
def test_paged_ragged_attention_is_dense_causal_attention(window):
    cache = KVArrays.zeros(CACHE)
    cache.keys[...] = cache.values[...] = np.nan
    queries, expected, addresses = [], [], []
    for sequence, (length, fresh) in enumerate([(11, 7), (6, 1)]):
        q, k, v = (normal(length, n, seed=sequence).astype(np.float32) for n in (48, 16, 12))
        positions, sequences = np.arange(length), np.full(length, sequence)
        ops.KVWrite.reference(cache, k, v, positions, sequences, PAGE_TABLE)
        age = torch.tensor(positions[:, None] - positions)
        dense = functional.scaled_dot_product_attention(
            *(
                torch.tensor(it).view(length, heads, -1).transpose(0, 1)
                for it, heads in ((q, 6), (k, 2), (v, 2))
            ),
            attn_mask=(age >= 0) & (age < (window or length)),
            scale=0.7,
            enable_gqa=True,
        )
        queries += list(q[-fresh:])
        expected += list(dense.transpose(0, 1).reshape(length, -1)[-fresh:].numpy())
        addresses += zip(positions[-fresh:], sequences[-fresh:], strict=True)

    order = np.random.default_rng(0).permutation(len(queries))
    q, (positions, sequences) = np.array(queries)[order], np.array(addresses)[order].T
    y = ops.Attention.reference(cache, q, positions, sequences, PAGE_TABLE, 0.7, window)
    assert_allclose(y, np.array(expected)[order], atol=1e-5)


def test_copy_pages_leaves_the_other_pages():
    cache = KVArrays(normal(4, 2, 1, 3), normal(4, 2, 1, 5))
    keys, values = cache.keys.copy(), cache.values.copy()
    ops.CopyPages.reference(cache, np.array([3, 3]), np.array([0, 2]))
    assert_array_equal(cache.keys, keys[[3, 1, 3, 3]])
    assert_array_equal(cache.values, values[[3, 1, 3, 3]])


def test_top_k_is_sorted_and_prefers_the_lower_id():
    x = normal(3, 100)
    values, ids = ops.TopK.reference(x, 5)
    assert_array_equal(values, torch.tensor(x).topk(5).values)
    assert_array_equal(ids, torch.tensor(x).topk(5).indices)
    assert ops.TopK.reference(np.array([[1.0, 7.0] * 40]), 3)[1].tolist() == [[1, 3, 5]]


def test_log_sum_exp_survives_large_values_and_shows_bad_ones():
    x = 1e3 * normal(4, 9)
    x[0, 0] = -np.inf
    assert_allclose(ops.LogSumExp.reference(x), torch.tensor(x).logsumexp(1, keepdim=True))
    x[1, 3], x[2, 3] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert np.isfinite(ops.LogSumExp.reference(x)).ravel().tolist() == [1, 0, 0, 1]
