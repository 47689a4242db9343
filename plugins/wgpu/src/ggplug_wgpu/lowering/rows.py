"""The ops that need neither a matrix nor state."""

from collections.abc import Sequence
from typing import Any, get_args

from ggplug.graph import Activation, Counts, Tensor, ops
from ggplug_wgpu._kernels import Launch
from ggplug_wgpu._layout import ceil_div
from ggplug_wgpu.lowering.site import MOVE, Site

THREADS = 256
ACTIVATIONS = (Activation.SILU, Activation.GELU, Activation.SIGMOID, Activation.CLAMPED_SILU)
Elementwise = (
    ops.Add
    | ops.Scale
    | ops.Glu
    | ops.Gather
    | ops.Slice
    | ops.WeightedSum
    | ops.Gelu
    | ops.Clamp
    | ops.AxialRope
    | ops.Mul
)
ELEMENTWISE = get_args(Elementwise)
# The columns that one workgroup of span_mean.wgsl averages.
MEAN_COLUMNS = 32
# The values of a row that one workgroup reduces.
CHUNK = 2048
# So that each round of top-k halves a row.
MAX_K = CHUNK // 2
# The most that the sample op draws from.
CANDIDATES = 64


def elementwise(op: Elementwise, y: Tensor, site: Site) -> list[Launch]:
    rows, width = site.rows(y), y.width
    given: dict[str, Any]
    match op:
        case (
            ops.Add(x, Tensor() as other)
            | ops.Mul(x, Tensor() as other)
            | ops.WeightedSum(x, other)
        ):
            given = {"other": other, "other_width": other.width}
        case ops.Add(x, vector) | ops.Mul(x, vector):
            given = {"vector": vector}
        case ops.Scale(x, factor, cap):
            given = {"factor": factor, "cap": cap}
        case ops.Glu(gate, x, kind):
            given = {
                "other": gate,
                "other_width": gate.width,
                "activation": ACTIVATIONS.index(kind),
            }
        case ops.Gather(x, picks):
            given = {"picks": picks, "x_rows": max(site.rows(x), 1)}
        case ops.Slice(x, run, start, width):
            rows, given = rows * x.width // run, {"run": run, "start": start}
        case ops.Gelu(x, exact):
            given = {"exact": exact}
        case ops.Clamp(x, low, high):
            given = {"low": low, "high": high}
        case ops.AxialRope(x, positions, frequencies, axes, size, gap):
            given = {"picks": positions, "other_width": positions.width, "vector": frequencies}
            given |= {"axes": axes, "pairs": axes.shape[0], "run": size, "gap": gap}
    files = "elementwise activations angles"
    kernel = site.kernel(files, THREADS=THREADS, OP=ELEMENTWISE.index(type(op)))
    groups, work = ceil_div(rows * width, THREADS), MOVE * site.rows(y) * (x.width + y.width)
    return [site.launch(kernel, groups, work, x=x, y=y, rows=rows, width=width, **given)]


def norm(op: ops.RmsNorm | ops.LayerNorm, y: Tensor, site: Site) -> list[Launch]:
    values, (size,) = site.rows(y) * y.width, op.weight.shape
    kernel = site.kernel("norm teams", THREADS=THREADS if size > 512 else 64)
    given = {"x": op.x, "y": y, "weight": op.weight, "size": size, "eps": op.eps}
    if isinstance(op, ops.LayerNorm):
        given |= {"is_layer_norm": True, "bias": op.bias}
    return [site.launch(kernel, values // size, 2 * MOVE * values, **given)]


def span_mean(op: ops.SpanMean, y: Tensor, site: Site) -> list[Launch]:
    kernel = site.kernel("span_mean", THREADS=THREADS, COLUMNS=MEAN_COLUMNS)
    groups, x_rows = site.rows(y) * ceil_div(y.width, MEAN_COLUMNS), site.rows(op.x)
    given = {"x": op.x, "y": y, "spans": op.spans, "width": y.width, "x_rows": x_rows}
    # Spans may overlap, so each may be all the rows.
    return [site.launch(kernel, groups, MOVE * groups * MEAN_COLUMNS * x_rows, **given)]


def workspace(op: ops.LogSumExp | ops.TopK, capacity: Counts) -> list[int]:
    """The values and the ids of each round but the last."""
    k = 1 if isinstance(op, ops.LogSumExp) else op.k
    kept = _round_widths(op.x.width, k)[1:]
    return [4 * capacity[op.x.rows] * width for width in kept for _ in range(2)]


def _round_widths(width: int, k: int) -> list[int]:
    """The width of a row at the start of each round of a reduction."""
    widths = [width]
    while widths[-1] > CHUNK:
        full, rest = divmod(widths[-1], CHUNK)
        widths.append(full * k + min(rest, k))
    return widths


def log_sum_exp(op: ops.LogSumExp, y: Tensor, site: Site) -> list[Launch]:
    kernel = site.kernel("log_sum_exp teams", THREADS=THREADS, CHUNK=CHUNK)
    rows, stages = site.rows(y), [op.x, *site.workspace[::2], y]
    return [
        site.launch(
            kernel,
            rows * ceil_div(width, CHUNK),
            MOVE * rows * width,
            x=stages[i],
            y=stages[i + 1],
            width=width,
        )
        for i, width in enumerate(_round_widths(op.x.width, 1))
    ]


def top_k(op: ops.TopK, ys: Sequence[Tensor], site: Site) -> list[Launch]:
    kernel = site.kernel("top_k", THREADS=THREADS, CHUNK=CHUNK, MAX_K=MAX_K)
    rows, widths = site.rows(op.x), [*_round_widths(op.x.width, op.k), op.k]
    stages, launches = [op.x, None, *site.workspace, *ys], []
    for i, width in enumerate(widths[:-1]):
        given: dict[str, Any] = {"width": width, "k": op.k, "kept": widths[i + 1], "has_ids": i > 0}
        given |= zip(("x", "x_ids", "y", "y_ids"), stages[2 * i :], strict=False)
        groups = rows * ceil_div(width, CHUNK)
        launches.append(site.launch(kernel, groups, groups * THREADS * CHUNK, **given))
    return launches


def sample(op: ops.Sample, y: Tensor, site: Site) -> list[Launch]:
    kernel, rows = site.kernel("sample", THREADS=CANDIDATES), site.rows(y)
    given = {"logits": op.logits, "ids": op.ids, "rules": op.rules, "width": op.logits.width}
    return [site.launch(kernel, rows, rows * CANDIDATES**2, y=y, **given)]


def route(op: ops.Route, ys: Sequence[Tensor], site: Site) -> list[Launch]:
    kernel = site.kernel("route teams", THREADS=THREADS, CHUNK=CHUNK, MAX_K=MAX_K)
    rows, width = site.rows(op.x), op.x.width
    given: dict[str, Any] = {"x": op.x, "y": ys[0], "y_ids": ys[1], "width": width, "k": op.k}
    given |= {"runs": op.groups, "used_runs": op.used_groups}
    given |= {"sigmoid": op.sigmoid, "normalized": op.normalized}
    given |= {"scales": op.scales, "has_scales": bool(op.scales)}
    given |= {"bias": op.bias, "has_bias": bool(op.bias)}
    return [site.launch(kernel, rows, rows * max(width, THREADS) * width, **given)]
