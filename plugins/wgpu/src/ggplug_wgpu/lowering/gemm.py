"""Products with many tokens, in tiles, on the matrix units where the settings have them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggplug.graph import DType, Tensor, Weight
from ggplug_wgpu._kernels import Kernel, Launch
from ggplug_wgpu._layout import RUN, ceil_div
from ggplug_wgpu._settings import Feature, MatrixShape, Settings
from ggplug_wgpu.lowering.matrices import MATRIX_FILES, gemm_constants
from ggplug_wgpu.lowering.products import Product, geometry, is_int8, product_kernel, unpacking
from ggplug_wgpu.lowering.rows import THREADS
from ggplug_wgpu.lowering.site import MOVE, Site

STAGE_THREADS = 128
# The size of a staged run of 32 values, by whether they are int8.
STAGED_BYTES = {True: 48, False: 128}
MAX_EXPERTS = 4096
# A GEMM's thread has so much work in flight that this many times fewer of them fill the GPU.
GEMM_OCCUPANCY = 5


@dataclass(frozen=True)
class _Gemm:
    """A kernel with the size of its tiles, and the one that stages its inputs."""

    stage: Kernel
    kernel: Kernel
    rows: int
    tokens: int
    threads: int


def staged_bytes(weight: Weight, settings: Settings) -> int:
    """The size of a row of activations that is staged for a GEMM with this weight."""
    runs = ceil_div(weight.shape[-1], RUN)
    if shape := settings.matrices:
        return (runs + 1) * RUN * shape.input_bytes
    return runs * STAGED_BYTES[is_int8(weight, settings)]


def _expert_tile_tokens(settings: Settings) -> int:
    tuning = settings.tuning
    return tuning.matrix_tiles[-1] if settings.matrices else tuning.gemm_tiles[-1].tokens


def expert_tiles(choices: int, experts: int, settings: Settings) -> int:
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
        kernel = product_kernel(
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
    formats, own = unpacking(weight.dtype)
    files = f"gemm_matrices tiles {MATRIX_FILES} {formats} results activations"
    for side in site.settings.tuning.matrix_tiles:
        if constants := gemm_constants(side, weight.dtype is DType.F16, shape):
            yield _Gemm(stage, site.kernel(files, **constants, **own), side, side, 2 * side)


def _gemm(weight: Weight, tokens: int, site: Site) -> _Gemm:
    """The one with the largest tiles that still fill the GPU."""
    shape = site.settings.matrices
    *larger, least = _matrix_gemms(weight, shape, site) if shape else _plain_gemms(weight, site)
    return next((gemm for gemm in larger if _fills_gpu(weight, tokens, gemm, site.settings)), least)


def launches(
    products: Sequence[Product],
    reading: dict[str, Any],
    routing: dict[str, int],
    ids: Tensor | None,
    site: Site,
) -> Iterator[Launch]:
    settings, tokens, width = site.settings, routing["tokens"], reading["width"]
    tiling: dict[str, Any] = {}
    if ids:
        experts, (_, tiles, order) = routing["experts"], site.workspace
        count = expert_tiles(tokens, experts, settings)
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
        given |= product.ending() | geometry(weight)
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
