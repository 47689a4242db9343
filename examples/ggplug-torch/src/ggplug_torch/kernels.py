"""One function for each op. Each takes the op's arguments and returns a list of its results."""

import torch
from torch.nn import functional


def add(x, addend):
    return [x + addend]


def attention(cache, q, positions, sequences, page_table, scale, window=None):
    _, page_size, heads, key_size = cache["keys"].shape
    query_heads = q.shape[1] // key_size
    y = q.new_empty(len(q), query_heads * cache["values"].shape[3])
    for sequence in sequences.unique().tolist():
        tokens = sequences == sequence
        own = positions[tokens]
        first = max(int(own.min()) + 1 - window, 0) if window else 0
        read = torch.arange(first, int(own.max()) + 1)
        age = own[:, None] - read
        visible = (age >= 0) & (age < window) if window else age >= 0
        # A position that no query sees may hold anything, and so may its page's number.
        seen = visible.any(dim=0)
        read, visible = read[seen], visible[:, seen]
        place = page_table[sequence, read // page_size], read % page_size
        keys, values = cache["keys"][place].float(), cache["values"][place].float()

        queries = q[tokens].view(len(own), heads, query_heads // heads, key_size)
        scores = scale * torch.einsum("thgd,phd->hgtp", queries, keys)
        shares = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)
        y[tokens] = torch.einsum("hgtp,phd->thgd", shares, values).flatten(1)
    return [y]


def copy_pages(cache, sources, targets):
    for stored in cache.values():
        stored[targets] = stored[sources]
    return []


def gather(x, rows):
    return [x[rows]]


def glu(gate, up):
    return [functional.silu(gate) * up]


def kv_write(cache, k, v, positions, sequences, page_table):
    for stored, new in ((cache["keys"], k), (cache["values"], v)):
        _, page_size, heads, size = stored.shape
        place = page_table[sequences, positions // page_size], positions % page_size
        stored[place] = new.view(len(new), heads, size).to(stored.dtype)
    return []


def log_sum_exp(x):
    return [x.logsumexp(dim=1, keepdim=True)]


def lookup(table, ids):
    return [table[ids]]


def matmul(x, weight):
    return [x @ weight.T]


def matmul_add(x, weight, addend):
    return [torch.addmm(addend, x, weight.T)]


def rms_norm(x, weight, eps):
    runs = x.unflatten(1, (x.shape[1] // len(weight), len(weight)))
    return [functional.rms_norm(runs, weight.shape, weight, eps).flatten(1)]


def rope(x, positions, frequencies, head_size, interleaved):
    n = len(frequencies)
    if interleaved:
        first, second = slice(0, 2 * n, 2), slice(1, 2 * n, 2)
    else:
        first, second = slice(0, n), slice(n, 2 * n)
    angles = (positions.float()[:, None] * frequencies)[:, None]
    cos, sin = angles.cos(), angles.sin()
    heads = x.unflatten(1, (x.shape[1] // head_size, head_size))
    a, b, y = heads[..., first], heads[..., second], heads.clone()
    y[..., first], y[..., second] = a * cos - b * sin, a * sin + b * cos
    return [y.flatten(1)]


def top_k(x, k):
    # torch.topk leaves the order of equal values open.
    values, ids = x.sort(dim=1, descending=True, stable=True)
    return [values[:, :k], ids[:, :k]]
