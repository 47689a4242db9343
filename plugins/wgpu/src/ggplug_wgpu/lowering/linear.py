"""The ops that read a weight matrix. All but the lookup are products with one input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import accumulate, zip_longest
from typing import Any

from ggplug.backend import CODEBOOK_TYPES
from ggplug.graph import Activation, Counts, DType, Tensor, Weight, ops
from ggplug_wgpu._kernels import Kernel, Launch
from ggplug_wgpu._layout import RUN, VECTOR_BYTES, ceil_div, row_bytes
from ggplug_wgpu._settings import Feature, MatrixShape, Settings
from ggplug_wgpu.lowering.matrices import MATRIX_FILES, gemm_constants
from ggplug_wgpu.lowering.rows import ACTIVATIONS, THREADS
from ggplug_wgpu.lowering.site import MOVE, Site, span

Linear = (
    ops.Matmul | ops.MatmulAdd | ops.NormProject | ops.NormGlu | ops.ExpertMatmul | ops.ExpertGlu
)

TEAM = 32
STAGE_THREADS = 128
MATVEC_MATRICES = 3
MATVEC_TOKENS = 4
# Keyed by whether activations are int8: the size of a staged run of 32 values, and the runs that a
# mat-vec stages at once.
STAGED_BYTES = {True: 48, False: 128}
STAGED_RUNS = {True: 512, False: 128}
# Most rows need no more, and with less workgroup memory, more workgroups fit a core.
NARROW_RUNS = 128
# The loads of activations that a thread has in flight while it stages.
STAGING_BATCH = 2
# The most tiles for one workgroup. That bounds its time, and its loop iterations on lavapipe.
MATVEC_TILES = 32
MAX_EXPERTS = 4096
# A GEMM's thread has so much work in flight that this many times fewer of them fill the GPU.
GEMM_OCCUPANCY = 5


class Ending(IntEnum):
    STORE = 0
    ADD_RESIDUAL = 1
    GATE_IN_PLACE = 2
    GATE_PAIRS = 3


@dataclass(frozen=True)
class _Product:
    weight: Weight
    y: Tensor
    bias: Weight | None = None
    residual: Tensor | None = None
    gate: Activation | None = None
    """If set, the previous product's y is the gate of this one."""

    def ending(self) -> dict[str, Any]:
        if self.gate:
            activation = ACTIVATIONS.index(self.gate)
            return {"ending": Ending.GATE_IN_PLACE, "activation": activation}
        return {"ending": Ending.ADD_RESIDUAL, "residual": self.residual} if self.residual else {}


@dataclass(frozen=True)
class _Gemm:
    """A kernel with the size of its tiles, and the one that stages its inputs."""

    stage: Kernel
    kernel: Kernel
    rows: int
    tokens: int
    threads: int


def is_int8(weight: Weight, settings: Settings) -> bool:
    """Whether products with this weight round the activations to int8."""
    quantized = len(weight.shape) > 1 and weight.dtype.block_size > 1
    return quantized and Feature.DOTS in settings.features


def lookup(op: ops.Lookup, y: Tensor, site: Site) -> list[Launch]:
    files, constants = _format(op.table.dtype)
    kernel = site.kernel(f"lookup {files}", THREADS=THREADS, **constants)
    values = site.rows(y) * y.width
    given = {"ids": op.ids, "y": y, "tokens": site.rows(y), **_geometry(op.table)}
    size = ceil_div(values, THREADS), MOVE * values
    return [
        site.launch(kernel, *size, weights=shard.view, shard=shard.span, **given)
        for shard in site.shards[op.table]
    ]


def workspace(op: Linear, capacity: Counts, settings: Settings) -> list[int]:
    """The GEMM's staged inputs, and with experts its tiles and their order."""
    tokens = capacity[op.x.rows]
    matrices = [weight for weight in op.operands(Weight) if len(weight.shape) > 1]
    if tokens <= settings.tuning.matvec_tokens:
        return []
    width = matrices[0].shape[-1]
    row = max(_staged_bytes(matrix, settings) for matrix in matrices)
    sizes = [tokens * op.x.width // width * row]
    if isinstance(op, ops.ExpertMatmul | ops.ExpertGlu):
        choices, experts = tokens * op.ids.width, matrices[0].shape[0]
        sizes += [VECTOR_BYTES * _expert_tiles(choices, experts, settings), 4 * choices]
    return sizes


def multiply(op: Linear, ys: Sequence[Tensor], site: Site) -> list[Launch]:
    products, tokens = _products(op, ys), site.rows(op.x)
    width = products[0].weight.shape[-1]
    reading: dict[str, Any] = {"x": op.x, "width": width}
    if isinstance(op, ops.NormProject | ops.NormGlu):
        reading |= {"norm": op.norm, "has_norm": True, "eps": op.eps}
    ids, routing = None, {"tokens": tokens, "readers": 1, "experts": 0}
    if isinstance(op, ops.ExpertMatmul | ops.ExpertGlu):
        ids, experts = op.ids, products[0].weight.shape[0]
        readers = ids.width * width // op.x.width
        routing = {"tokens": tokens * ids.width, "readers": readers, "experts": experts}
    if tokens > site.settings.tuning.matvec_tokens:
        return list(_gemms(products, reading, routing, ids, site))
    given = reading | routing | {"ids": ids}
    return [launch for stack in _stacks(products, site) for launch in _matvecs(stack, given, site)]


def _products(op: Linear, ys: Sequence[Tensor]) -> list[_Product]:
    match op:
        case ops.NormProject():
            return [_Product(*parts) for parts in zip_longest(op.weights, ys, op.biases)]
        case ops.NormGlu():
            return [_Product(op.gate, ys[0]), _Product(op.up, ys[0], gate=op.activation)]
        case ops.ExpertGlu():
            up = _Product(op.up, ys[0], op.up_bias, gate=op.activation)
            return [_Product(op.gate, ys[0], op.gate_bias), up]
        case ops.ExpertMatmul():
            return [_Product(op.weight, ys[0], op.bias)]
        case ops.MatmulAdd(addend=Weight() as bias):
            return [_Product(op.weight, ys[0], bias)]
        case ops.MatmulAdd(addend=Tensor() as residual):
            return [_Product(op.weight, ys[0], residual=residual)]
    return [_Product(op.weight, ys[0])]


def _format(dtype: DType) -> tuple[str, dict[str, int | str]]:
    """The files that unpack a type, and their constants."""
    if dtype.block_size > 1:
        shared = "formats/blocks" + " formats/codebook" * (dtype in CODEBOOK_TYPES)
        return f"formats/{dtype.name.lower()} {shared}", {}
    return "formats/floats", {"BITS": 8 * dtype.block_bytes, "BRAIN": dtype is DType.BF16}


def _geometry(weight: Weight) -> dict[str, Any]:
    sizes = {"width": weight.shape[-1], "row_vectors": row_bytes(weight) // VECTOR_BYTES}
    return sizes | ({"codebook": weight.dtype} if weight.dtype in CODEBOOK_TYPES else {})


def _product_kernel(files: str, weight: Weight, site: Site, **constants: int | str) -> Kernel:
    unpacking, own = _format(weight.dtype)
    arithmetic = "int8" if is_int8(weight, site.settings) else "float"
    files = f"{files} input_{{0}} product_{{0}} {unpacking} results activations".format(arithmetic)
    return site.kernel(files, **constants, **own)


def _stacks(products: Sequence[_Product], site: Site) -> list[list[_Product]]:
    """Groups weights of one type that lie whole in one buffer, so that they share a dispatch."""
    stacks: list[list[_Product]] = []
    open_stacks: dict[Any, list[_Product]] = {}
    for product in products:
        first, *more = site.shards[product.weight]
        key = product if more else (product.weight.dtype, first.view.buffer)
        if key not in open_stacks or len(open_stacks[key]) == MATVEC_MATRICES:
            open_stacks[key] = []
            stacks.append(open_stacks[key])
        open_stacks[key].append(product)
    return stacks


def _matvecs(stack: Sequence[_Product], given: dict[str, Any], site: Site) -> Iterator[Launch]:
    weight, tuning, tokens = stack[0].weight, site.settings.tuning, given["tokens"]
    together = 1 if tokens == 1 or given["experts"] else MATVEC_TOKENS
    int8 = is_int8(weight, site.settings)
    chunk = STAGED_RUNS[int8] // together
    if given["width"] <= NARROW_RUNS * RUN:
        chunk = min(chunk, NARROW_RUNS)
    kernel = _product_kernel(
        "matvec inputs stage_{0} teams",
        weight,
        site,
        THREADS=tuning.matvec_threads,
        ROWS=tuning.matvec_rows,
        TOKENS=together,
        CHUNK=chunk,
        BATCH=STAGING_BATCH,
        SPAN=min(tuning.matvec_span, weight.dtype.block_size // RUN) if int8 else 1,
        RAGGED=weight.dtype.block_size == 1,
        Stored="f32",
    )
    rows, ending = [product.weight.shape[-2] for product in stack], stack[-1].ending()
    tile_rows = tuning.matvec_threads // TEAM * tuning.matvec_rows
    ends = list(accumulate(ceil_div(row, tile_rows) for row in rows))
    if len(stack) > 1 and stack[-1].gate:
        ends, ending["ending"] = [ceil_div(rows[0], tile_rows // 2)], Ending.GATE_PAIRS
    given = given | ending | _geometry(weight)
    given |= {"rows": rows, "tile_ends": ends + ends[-1:] * 2}
    given["bias"], given["bias_starts"] = site.vectors(*(product.bias for product in stack))
    outputs = dict.fromkeys(product.y for product in stack)
    given |= zip(("y", "second_y", "third_y"), outputs, strict=False)

    shards, starts = site.shards[weight], [0]
    if len(stack) > 1:
        views = [site.shards[product.weight][0].view for product in stack]
        whole = span(views)
        starts = [(view.offset - whole.offset) // VECTOR_BYTES for view in views]
        count = max(product.weight.row_count for product in stack)
        shards = [replace(shards[0], count=count, view=whole)]
    batches = ceil_div(tokens, together)
    # Staging costs as much as several rows, so it is done by no more workgroups than fill the GPU.
    turns = ceil_div(batches * ends[-1] * tuning.matvec_threads, tuning.busy_threads)
    turns = min(turns, MATVEC_TILES) if given["width"] <= chunk * RUN else 1
    given["stride"] = ceil_div(ends[-1], max(turns, 1))
    size = batches * given["stride"], MOVE * batches * sum(rows) * given["width"]
    for shard in shards:
        yield site.launch(
            kernel, *size, weights=shard.view, shard=shard.span, starts=starts, **given
        )


def _staged_bytes(weight: Weight, settings: Settings) -> int:
    """The size of a row of activations that is staged for a GEMM with this weight."""
    runs = ceil_div(weight.shape[-1], RUN)
    if shape := settings.matrices:
        return (runs + 1) * RUN * shape.input_bytes
    return runs * STAGED_BYTES[is_int8(weight, settings)]


def _expert_tile_tokens(settings: Settings) -> int:
    tuning = settings.tuning
    return tuning.matrix_tiles[-1] if settings.matrices else tuning.gemm_tiles[-1].tokens


def _expert_tiles(choices: int, experts: int, settings: Settings) -> int:
    """The most tiles that the choices can fall into."""
    return min(choices, choices // _expert_tile_tokens(settings) + experts)


def _fills_gpu(weight: Weight, tokens: int, gemm: _Gemm, settings: Settings) -> bool:
    """An expert's tokens are too few for any but the smallest tile."""
    groups = weight.shape[0] // gemm.rows * (tokens // gemm.tokens) * (len(weight.shape) == 2)
    return GEMM_OCCUPANCY * groups * gemm.threads >= settings.tuning.busy_threads


def _plain_gemms(weight: Weight, site: Site) -> Iterator[_Gemm]:
    int8, tiles = is_int8(weight, site.settings), site.settings.tuning.gemm_tiles
    files = "stage inputs input_{0} stage_{0} teams".format("int8" if int8 else "float")
    stage = site.kernel(files, THREADS=STAGE_THREADS, RAGGED=not int8)
    halved = weight.dtype is DType.F16 and Feature.F16 in site.settings.features
    for tile in tiles if int8 else [replace(tiles[-1], depth=1)]:
        kernel = _product_kernel(
            "gemm tiles",
            weight,
            site,
            THREADS=tile.threads,
            ROWS=tile.rows,
            TOKENS=tile.tokens,
            THREAD_ROWS=tile.thread_rows,
            THREAD_TOKENS=tile.thread_tokens,
            DEPTH=tile.depth,
            Stored="f16" if halved else "f32",
        )
        yield _Gemm(stage, kernel, tile.rows, tile.tokens, tile.threads)


def _matrix_gemms(weight: Weight, shape: MatrixShape, site: Site) -> Iterator[_Gemm]:
    stage = site.kernel(
        "stage_elements elements inputs teams",
        THREADS=STAGE_THREADS,
        RAGGED=True,
        HALVES=shape.inputs == "f16",
    )
    unpacking, own = _format(weight.dtype)
    files = f"gemm_matrices tiles {MATRIX_FILES} {unpacking} results activations"
    for side in site.settings.tuning.matrix_tiles:
        if constants := gemm_constants(side, shape):
            yield _Gemm(stage, site.kernel(files, **constants, **own), side, side, 2 * side)


def _gemm(weight: Weight, tokens: int, site: Site) -> _Gemm:
    """The one with the largest tiles that still fill the GPU."""
    shape = site.settings.matrices
    *larger, least = _matrix_gemms(weight, shape, site) if shape else _plain_gemms(weight, site)
    return next((gemm for gemm in larger if _fills_gpu(weight, tokens, gemm, site.settings)), least)


def _gemms(
    products: Sequence[_Product],
    reading: dict[str, Any],
    routing: dict[str, int],
    ids: Tensor | None,
    site: Site,
) -> Iterator[Launch]:
    settings, tokens, width = site.settings, routing["tokens"], reading["width"]
    tiling: dict[str, Any] = {}
    if ids:
        experts, (_, tiles, order) = routing["experts"], site.workspace
        count = _expert_tiles(tokens, experts, settings)
        size = _expert_tile_tokens(settings)
        tiling = {"token_tiles": count, "tiles": tiles, "order": order}
        kernel = site.kernel("group_experts", THREADS=THREADS, TILE=size, MAX_EXPERTS=MAX_EXPERTS)
        yield site.launch(kernel, 1, tokens, ids=ids, choices=tokens, experts=experts, **tiling)

    inputs, input_rows, staged = site.workspace[0], tokens // routing["readers"], None
    for product in products:
        weight = product.weight
        gemm, rows = _gemm(weight, tokens, site), weight.shape[-2]
        if staged != gemm.stage:
            staged, work = gemm.stage, MOVE * input_rows * width
            yield site.launch(staged, input_rows, work, inputs=inputs, **reading)
        given = {"token_tiles": ceil_div(tokens, gemm.tokens)} | tiling | routing
        groups = given["token_tiles"] * ceil_div(rows, gemm.rows)
        given |= product.ending() | _geometry(weight)
        given |= {
            "y": product.y,
            "rows": rows,
            "bias": product.bias,
            "has_bias": bool(product.bias),
        }
        for shard in site.shards[weight]:
            given |= {"inputs": inputs, "weights": shard.view, "shard": shard.span}
            yield site.launch(
                gemm.kernel, groups, groups * gemm.rows * gemm.tokens * width, **given
            )
