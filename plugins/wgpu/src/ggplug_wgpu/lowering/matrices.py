"""How the kernels that use matrix units divide their tiles, and what fits in workgroup memory."""

from itertools import product

from ggplug_wgpu._layout import PAGE, RUN, VECTOR_BYTES, round_up
from ggplug_wgpu._settings import MatrixShape

MATRIX_FILES = "matrices board elements"
WORKGROUP_VECTORS = 32_768 // VECTOR_BYTES
ATTENTION_THREADS = 128
# Beside its board, the GEMM has one word, and attention also the exchange of teams.wgsl.
GEMM_OTHER_VECTORS = 1
ATTENTION_OTHER_VECTORS = ATTENTION_THREADS + 1


def vectors(values: int, shape: MatrixShape) -> int:
    return values * shape.input_bytes // VECTOR_BYTES


def gemm_constants(side: int, is_f16: bool, shape: MatrixShape) -> dict[str, int | str] | None:
    """For gemm_matrices.wgsl with tiles of this many rows and tokens, if they fit."""
    threads = 2 * side
    subgroups = threads // max(shape.subgroup_sizes)
    # The squarer a subgroup's share, the fewer factors it loads.
    along_tokens = min(1 << (subgroups.bit_length() - 1) // 2, side // shape.m)
    board = max(2 * side * (vectors(RUN, shape) + 1), along_tokens * shape.m * (side // 4 + 1))
    if board > WORKGROUP_VECTORS - GEMM_OTHER_VECTORS:
        return None
    return _shape_constants(shape, board, is_f16) | {
        "THREADS": threads,
        "ROWS": side,
        "TOKEN_SUBGROUPS": along_tokens,
        "ROW_SUBGROUPS": min(subgroups // along_tokens, side // shape.n),
    }


def attention_constants(
    head_size: int, latent_keys: int, is_f16: bool, shape: MatrixShape
) -> dict[str, int | str] | None:
    """For attention_matrices.wgsl, with as many queries and then as wide a tile as fit.

    `latent_keys` is the size of the keys if the values count in the scores too, and otherwise 0.
    """
    head = max(1 << (head_size - 1).bit_length(), 64)
    latent_start = round_up(latent_keys, 64)
    subgroups = ATTENTION_THREADS // max(shape.subgroup_sizes)
    for rows, tile in product((32, 16, 8), (128, 64)):
        # Queries, shares and scores, and then the tile. Each row of each has a spare vector.
        board = rows * (vectors(latent_start + head + PAGE, shape) + PAGE // 4 + 3)
        board += PAGE * (vectors(tile, shape) + 1)
        fits = board <= WORKGROUP_VECTORS - ATTENTION_OTHER_VECTORS
        if fits and tile <= head and shape.m <= rows <= shape.m * subgroups:
            return _shape_constants(shape, board, is_f16) | {
                "THREADS": ATTENTION_THREADS,
                "ROWS": rows,
                "TILE": tile,
                "HEAD": head,
                "LATENT_START": latent_start,
                "OWN": max(rows // shape.m * PAGE // shape.n // subgroups, 1),
            }
    return None


def _shape_constants(shape: MatrixShape, board: int, is_f16: bool) -> dict[str, int | str]:
    """`is_f16` says that the weights or the cache are F16, and so need no scale."""
    halves = shape.inputs == "f16"
    sizes = {"MATRIX_M": shape.m, "MATRIX_N": shape.n, "MATRIX_K": shape.k, "BOARD_VECTORS": board}
    return {**sizes, "Element": shape.inputs, "HALVES": halves, "MAY_MISFIT": halves and not is_f16}
