"""Every call into cuBLASLt. CuPy does not bind it, and refuses cuBLAS calls during a capture."""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from dataclasses import dataclass
from typing import Any

from ggplug.backend import DeviceError, OutOfMemory, Precision, Unavailable

# From cublasLt.h and the headers that it includes.
R_32F, R_16F = 0, 2
COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 68, 77
DESC_TRANSA, DESC_EPILOGUE, DESC_BIAS_POINTER = 3, 7, 8
LAYOUT_BATCH_COUNT, LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
EPILOGUE_BIAS = 4
OP_T = 1
STATUS_ALLOC_FAILED = 3


@dataclass(frozen=True)
class Product:
    """y = x · weightsᵀ + bias + residual. All is in C order, by address.

    x is (tokens, width) and the weights (rows, width), in f16 at that precision and else in f32. y
    and the residual are f32, with rows `stride` values apart. With `twin`, the call is a batch of
    two products, and `twin` has the byte offsets of the second one's weights and y.
    """

    precision: Precision
    tokens: int
    rows: int
    width: int
    stride: int
    x: int
    weights: int
    y: int
    workspace: int
    workspace_bytes: int
    bias: int = 0
    residual: int = 0
    twin: tuple[int, int] | None = None


def load_library() -> ctypes.CDLL:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except DynamicLibNotFoundError as error:
        remedy = "Install ggplug with its `cuda12` or `cuda13` extra."
        raise Unavailable("cuBLASLt is missing", remedy) from error


class Blas:
    """A handle for the device that is current."""

    def __init__(self) -> None:
        self._library = load_library()
        self._handle = c_void_p()
        self._call("Create", byref(self._handle))

    def multiply(self, product: Product, stream: int) -> None:
        """cuBLAS is in Fortran order, where this is weightsᵀ × x."""
        kind, size = (R_16F, 2) if product.precision is Precision.F16 else (R_32F, 4)
        compute = COMPUTE_32F_FAST_TF32 if product.precision is Precision.TF32 else COMPUTE_32F
        with ExitStack() as owned:

            def create(name: str, settings: dict[int, Any], *arguments: Any) -> c_void_p:
                made = c_void_p()
                self._call(f"{name}Create", byref(made), *arguments)
                owned.callback(self._call, f"{name}Destroy", made)
                for key, value in settings.items():
                    nbytes = c_size_t(sizeof(value))
                    self._call(f"{name}SetAttribute", made, key, byref(value), nbytes)
                return made

            def layout(kind: int, rows: int, columns: int, stride: int, offset: int) -> c_void_p:
                batch = {
                    LAYOUT_BATCH_COUNT: c_int32(2),
                    LAYOUT_STRIDED_BATCH_OFFSET: c_int64(offset),
                }
                shape = (c_uint64(rows), c_uint64(columns), c_int64(stride))
                return create("MatrixLayout", batch if product.twin else {}, kind, *shape)

            settings: dict[int, Any] = {DESC_TRANSA: c_int32(OP_T)}
            if product.bias:
                settings[DESC_EPILOGUE] = c_int32(EPILOGUE_BIAS)
                settings[DESC_BIAS_POINTER] = c_void_p(product.bias)
            weights_offset, y_offset = product.twin or (0, 0)
            y = layout(R_32F, product.rows, product.tokens, product.stride, y_offset // 4)
            self._call(
                "Matmul",
                self._handle,
                create("MatmulDesc", settings, compute, R_32F),
                byref(c_float(1)),
                c_void_p(product.weights),
                layout(kind, product.width, product.rows, product.width, weights_offset // size),
                c_void_p(product.x),
                layout(kind, product.width, product.tokens, product.width, 0),
                byref(c_float(bool(product.residual))),
                *(c_void_p(product.residual or product.y), y, c_void_p(product.y), y),
                None,  # The library's heuristics choose the algorithm.
                *(c_void_p(product.workspace), c_size_t(product.workspace_bytes), c_void_p(stream)),
            )

    def close(self) -> None:
        self._call("Destroy", self._handle)

    def _call(self, name: str, *arguments: Any) -> None:
        status = self._library[f"cublasLt{name}"](*arguments)
        if status == STATUS_ALLOC_FAILED:
            raise OutOfMemory("cuBLASLt is out of memory; lower the context (-c)")
        if status:
            remedy = "try a micro-batch of 32 (-ub), and report this"
            raise DeviceError(f"cublasLt{name} failed with status {status}; {remedy}")
