"""The references are the oracle for every device, so they are held to torch and to plain loops."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from ggplug.graph import Activation, DType, KVArrays, KVCache, ops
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


@pytest.mark.filterwarnings("error")
def test_the_other_activations():
    gate, up = np.array([[-1e4, -30, -1, 0, 2, 30, 1e4]]), 9 * normal(1, 7)
    g, u = torch.tensor(gate), torch.tensor(up)
    low = g.clamp(max=7)
    expected = {
        Activation.GELU: functional.gelu(g, approximate="tanh") * u,
        Activation.SIGMOID: g.sigmoid() * u,
        Activation.CLAMPED_SILU: low * (1.702 * low).sigmoid() * (u.clamp(-7, 7) + 1),
    }
    for activation, y in expected.items():
        assert_allclose(ops.Glu.reference(gate, up, activation), y, atol=1e-12)


def test_scale_and_slice():
    x = np.arange(12.0).reshape(2, 6)
    assert_allclose(ops.Scale.reference(x, 0.5, 3.0), 3 * (torch.tensor(x) / 6).tanh())
    assert ops.Scale.reference(x, -2.0)[0, 3] == -6
    assert ops.Slice.reference(x, 3, 1, 2).tolist() == [[1, 2, 4, 5], [7, 8, 10, 11]]


def test_hadamard_follows_its_formula_and_undoes_itself():
    x = normal(3, 16)
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(8)] for i in range(8)])
    y = ops.Hadamard.reference(x, 8)
    assert_allclose(y[:, 8:], x[:, 8:] @ signs / math.sqrt(8))
    assert_allclose(ops.Hadamard.reference(y, 8), x)


def test_a_router_with_groups_and_a_bias_is_deepseek_v3s():
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    sizes = {"n_routed_experts": 24, "num_experts_per_tok": 5, "n_group": 4, "topk_group": 2}
    theirs = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=24, **sizes))
    logits, bias = normal(9, 24), normal(24) / 4
    theirs.weight.data, theirs.e_score_correction_bias = torch.eye(24), torch.tensor(bias)
    _, shares, ids = theirs(torch.tensor(logits))
    expected, ours = np.zeros((2, 9, 24))
    np.put_along_axis(expected, ids.numpy(), shares.detach().numpy(), axis=1)
    shares, ids = ops.Route.reference(logits, 5, np.full(24, 2.5), True, bias, True, 4, 2)
    np.put_along_axis(ours, ids, shares, axis=1)
    assert_allclose(ours, expected, rtol=1e-5)


def test_the_expert_ops_are_a_mixture_with_renormalised_shares():
    x, logits, scales = normal(3, 8), normal(3, 6), normal(6)
    up, down, bias = normal(6, 5, 8), normal(6, 4, 5), normal(6, 5)
    shares, ids = ops.Route.reference(logits, 2, scales)
    inner = ops.ExpertMatmul.reference(x, up, ids, bias.ravel())
    y = ops.WeightedSum.reference(ops.ExpertMatmul.reference(inner, down, ids), shares)
    for t, (chances, chosen) in enumerate(
        zip(*torch.tensor(logits).softmax(1).topk(2), strict=True)
    ):
        expected = sum(
            float(chance / chances.sum()) * scales[e] * down[e] @ (up[e] @ x[t] + bias[e])
            for chance, e in zip(chances, chosen, strict=True)
        )
        assert_allclose(y[t], expected)


def in_two_steps(step, size):
    """Runs 7 tokens as 2 and then 5, from slots of NaN, and checks the snapshot between."""
    state, positions, sequences = np.full((3, size), np.nan), np.arange(7), np.ones(7, int)
    first = step(state, slice(2), positions[:2], sequences[:2], np.array([[-9, -9], [0, 2]]))
    snapshot = state[2].copy()
    rest = step(state, slice(2, 7), positions[2:], sequences[2:], np.array([[-9, -9], [2, 1]]))
    assert_array_equal(state[2], snapshot)
    assert np.isnan(state[0]).all()
    return np.concatenate([first, rest])


def test_causal_conv_is_a_padded_depthwise_convolution():
    x, taps = normal(7, 5), normal(5, 4)
    y = in_two_steps(lambda s, t, *at: ops.CausalConv.reference(s, x[t], taps.ravel(), *at), 15)
    whole = functional.conv1d(torch.tensor(x.T), torch.tensor(taps)[:, None], padding=3, groups=5)
    assert_allclose(y, functional.silu(whole[:, :7]).T)


def test_gated_delta_is_the_delta_rule_in_its_matrix_form():
    qkv, alpha, beta = normal(7, 32), normal(7, 4), normal(7, 4, seed=1)
    rate, bias = -np.exp(normal(4)), normal(4, seed=1)

    def step(state, t, *at):
        return ops.GatedDelta.reference(state, qkv[t], alpha[t], beta[t], rate, bias, 2, 3, 0, *at)

    y = in_two_steps(step, 60)
    for head in range(4):
        s = np.zeros((3, 5))
        for t, row in enumerate(qkv):
            q, k = (it / np.linalg.norm(it) for it in row[:12].reshape(2, 2, 3)[:, head % 2])
            decay = (1 + math.exp(alpha[t, head] + bias[head])) ** rate[head]
            strength, v = 1 / (1 + math.exp(-beta[t, head])), row[12:].reshape(4, 5)[head]
            s = (np.eye(3) - strength * np.outer(k, k)) @ (decay * s) + strength * np.outer(k, v)
            assert_allclose(y[t].reshape(4, 5)[head], q @ s / math.sqrt(3))


def test_selective_scan_is_masked_attention_with_a_decay():
    xbc, dt, rate = normal(7, 32), normal(7, 4), -np.exp(normal(4))
    bias, skip = normal(4, seed=1), normal(4, seed=2)

    def step(state, t, *at):
        return ops.SelectiveScan.reference(state, xbc[t], dt[t], rate, bias, skip, 2, 3, *at)

    y = in_two_steps(step, 60).reshape(7, 4, 5)
    for head in range(4):
        x = xbc[:, :20].reshape(7, 4, 5)[:, head]
        b, c = xbc[:, 20:].reshape(7, 2, 2, 3)[:, :, head // 2].swapaxes(0, 1)
        steps = np.log1p(np.exp(dt[:, head] + bias[head]))
        elapsed = np.cumsum(steps)
        scores = np.tril(c @ b.T * np.exp(rate[head] * (elapsed[:, None] - elapsed)) * steps)
        assert_allclose(y[:, head], scores @ x + skip[head] * x)


def test_ropes_magnitude_spares_the_values_that_pass_through():
    x, turn = normal(3, 8), (np.arange(3), np.ones(3), 8, False)
    plain = ops.Rope.reference(x, *turn)
    assert_allclose(ops.Rope.reference(x, *turn, 1.5), plain * ([1.5] * 6 + [1] * 2))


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


@pytest.mark.parametrize("window", [None, 2, 5])
def test_a_token_reads_its_own_page_from_recent_and_a_sink_takes_a_share(window):
    cache = KVArrays(normal(6, 4, 1, 3), normal(6, 4, 1, 2))
    recent = KVArrays(normal(3, 4, 1, 3), normal(3, 4, 1, 2))
    q, sinks, recent_table = normal(11, 6), np.array([0.5, 800]), np.array([[1, 2, 0]])
    at = (np.arange(11), np.zeros(11, int), PAGE_TABLE)
    y = ops.Attention.reference(cache, q, *at, 0.7, window, sinks, recent, recent_table)
    for t in range(11):
        places = [
            (recent, recent_table[0, p // 4], p % 4)
            if p // 4 == t // 4
            else (cache, PAGE_TABLE[0, p // 4], p % 4)
            for p in range(max(t + 1 - (window or 11), 0), t + 1)
        ]
        keys = np.array([it.keys[page, slot, 0] for it, page, slot in places])
        values = np.array([it.values[page, slot, 0] for it, page, slot in places])
        for head in range(2):
            scores = np.append(0.7 * keys @ q[t].reshape(2, 3)[head], sinks[head])
            shares = torch.tensor(scores).softmax(0).numpy()[:-1]
            assert_allclose(y[t].reshape(2, 2)[head], shares @ values, atol=1e-12)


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
