"""Products with a few tokens. Matrices that read the same input share a dispatch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ggplug.backend import CODEBOOK_TYPES
from ggplug.graph import DType
from ggplug_wgpu._kernels import Kernel, Launch
from ggplug_wgpu._layout import RUN, VECTOR_BYTES, ceil_div, row_bytes
from ggplug_wgpu._settings import MATVECS, MatVec, Settings
from ggplug_wgpu.lowering.products import Ending, Product, geometry, is_int8, product_kernel
from ggplug_wgpu.lowering.site import MOVE, Site, span

TEAM = 32
MOST_THREADS = 256
MOST_MATRICES = 3
MOST_TYPES = 2
BATCH_TOKENS = 4
# The runs that are staged at once, by whether they are int8.
STAGED_RUNS = {True: 512, False: 128}
# Most rows need no more, and with less workgroup memory, more workgroups fit a core.
NARROW_RUNS = 128
# The most tiles for one workgroup. That bounds its time, and its loop iterations on lavapipe.
MOST_TILES = 32


def name_of(products: Sequence[Product], choices: int, settings: Settings) -> str:
    """The key in a tuning plan. `choices` is the number of experts that a token takes, or 1."""
    weights = [product.weight for product in products]
    shapes = (f"{weight.dtype.name}[{'x'.join(map(str, weight.shape))}]" for weight in weights)
    inputs = "int8" if any(is_int8(weight, settings) for weight in weights) else "f32"
    return f"{'+'.join(shapes)} {inputs}" + f", {choices} experts" * (choices > 1)


def launches(
    products: Sequence[Product], given: dict[str, Any], tokens: int, site: Site
) -> Iterator[Launch]:
    """`given` counts each of a token's experts as a token."""
    choice = None
    if tokens == 1:
        choice = site.settings.matvecs.get(name_of(products, given["tokens"], site.settings))
    for stack in _stacks(products, site):
        variant = MATVECS.get(choice or "") or _usual(stack, given, site.settings)
        yield from _launches(stack, variant, given, site)


def _stacks(products: Sequence[Product], site: Site) -> list[list[Product]]:
    """Groups weights that lie whole in one buffer, and whose types can be in one kernel."""
    stacks: list[list[Product]] = []
    open_stacks: dict[Any, list[Product]] = {}
    is_gated = products[-1].gate is not None
    for product in products:
        dtype, (first, *more) = product.weight.dtype, site.shards[product.weight]
        # A kernel has one codebook, and a gate's rows take turns with the others in one loop.
        mixes = dtype.block_size > 1 and dtype not in CODEBOOK_TYPES and not is_gated
        key = product if more else (None if mixes else dtype, first.view.buffer)
        stack = open_stacks.get(key, [])
        if len(stack) in (0, MOST_MATRICES) or len(_types([*stack, product])) > MOST_TYPES:
            stack = open_stacks[key] = []
            stacks.append(stack)
        stack.append(product)
    return stacks


def _types(stack: Sequence[Product]) -> list[DType]:
    return list(dict.fromkeys(product.weight.dtype for product in stack))


def _span(stack: Sequence[Product], settings: Settings) -> int:
    if not is_int8(stack[0].weight, settings):
        return 1
    return min(settings.tuning.matvec_span, *(dtype.block_size // RUN for dtype in _types(stack)))


def _usual(stack: Sequence[Product], given: dict[str, Any], settings: Settings) -> MatVec:
    """Where one token's rows leave half of the GPU idle, twice the threads share each row."""
    threads, rows = settings.tuning.matvec_threads, settings.tuning.matvec_rows
    teams = given["tokens"] * sum(product.weight.shape[-2] for product in stack) // rows
    is_lone = given["tokens"] == 1 or given["experts"]
    is_wide = given["width"] >= 2 * TEAM * _span(stack, settings) * RUN
    if is_lone and is_wide and 2 * teams * TEAM <= settings.tuning.busy_threads:
        return MatVec(min(2 * threads, MOST_THREADS), rows, row_teams=2)
    return MatVec(threads, rows)


def _kernel(
    stack: Sequence[Product], variant: MatVec, together: int, chunk: int, site: Site
) -> Kernel:
    weight, (_, *second) = stack[0].weight, _types(stack)
    kernel = product_kernel(
        f"matvec matvec_rows {'two_types' if second else 'one_type'} inputs stage_{{0}} teams",
        weight,
        site,
        THREADS=variant.threads,
        ROWS=variant.rows,
        ROW_TEAMS=variant.row_teams,
        AHEAD=variant.ahead,
        BATCH=variant.staging_batch,
        TOKENS=together,
        CHUNK=chunk,
        SPAN=_span(stack, site.settings),
        RAGGED=weight.dtype.block_size == 1,
        Stored="f32",
    )
    if not second:
        return kernel
    product = "product_int8" if is_int8(weight, site.settings) else "product_float"
    return replace(
        kernel, second_files=("matvec_rows", product, f"formats/{second[0].name.lower()}")
    )


def _launches(
    stack: Sequence[Product], variant: MatVec, given: dict[str, Any], site: Site
) -> Iterator[Launch]:
    weights, tokens, width = [product.weight for product in stack], given["tokens"], given["width"]
    together = 1 if tokens == 1 or given["experts"] else BATCH_TOKENS
    chunk = STAGED_RUNS[is_int8(weights[0], site.settings)] // together
    if width <= NARROW_RUNS * RUN:
        chunk = min(chunk, NARROW_RUNS)
    rows, ending = [weight.shape[-2] for weight in weights], stack[-1].ending()
    tile_rows = variant.threads // (variant.row_teams * TEAM) * variant.rows
    ends = list(accumulate(ceil_div(row, tile_rows) for row in rows))
    if len(stack) > 1 and stack[-1].gate:
        ends, ending["ending"] = [ceil_div(rows[0], tile_rows // 2)], Ending.GATE_PAIRS
    given = given | ending | geometry(weights[0])
    given |= {"rows": rows, "tile_ends": ends + ends[-1:] * 2}
    given["row_vectors"] = [row_bytes(weight) // VECTOR_BYTES for weight in weights]
    given["types"] = [weight.dtype is not weights[0].dtype for weight in weights]
    given["bias"], given["bias_starts"] = site.vectors(*(product.bias for product in stack))
    outputs = dict.fromkeys(product.y for product in stack)
    given |= zip(("y", "second_y", "third_y"), outputs, strict=False)

    shards = site.shards[weights[0]]
    if len(stack) > 1:
        views = [site.shards[weight][0].view for weight in weights]
        whole = span(views)
        given["starts"] = [(view.offset - whole.offset) // VECTOR_BYTES for view in views]
        shards = [replace(shards[0], count=max(w.row_count for w in weights), view=whole)]
    batches = ceil_div(tokens, together)
    # Staging costs as much as several rows, so it is done by no more workgroups than fill the GPU.
    threads = batches * ends[-1] * variant.threads * variant.thinning
    turns = min(ceil_div(threads, site.settings.tuning.busy_threads), MOST_TILES)
    given["stride"] = ceil_div(ends[-1], max(turns, 1) if width <= chunk * RUN else 1)
    kernel = _kernel(stack, variant, together, chunk, site)
    size = batches * given["stride"], MOVE * batches * sum(rows) * width
    for shard in shards:
        yield site.launch(kernel, *size, weights=shard.view, shard=shard.span, **given)
