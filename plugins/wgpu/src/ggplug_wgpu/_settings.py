"""What a plugin tells the runtime about a GPU."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from ggplug.backend import InputError


class Api(StrEnum):
    """The interface through which a runtime reaches a GPU. No other is ever loaded."""

    VULKAN = "Vulkan"
    METAL = "Metal"


class Runtime(StrEnum):
    """The library that compiles the kernels and drives the API."""

    WGPU = "wgpu"
    DAWN = "dawn"


class Feature(StrEnum):
    """What the fast kernels use. Every op is right without any of them."""

    SUBGROUPS = "subgroups"
    F16 = "f16"
    DOTS = "dots"
    MATRICES = "matrices"


@dataclass(frozen=True)
class MatrixShape:
    """A product that a subgroup does on the matrix units: m × k inputs times k × n."""

    inputs: str
    """WGSL's name for the type, such as `f16` or `i8`."""

    sums: str
    m: int
    n: int
    k: int

    subgroup_sizes: tuple[int, int]
    """The least and the most threads that may share it."""

    @property
    def input_bytes(self) -> int:
        return int(self.inputs[1:]) // 8


def best_shape(shapes: Iterable[MatrixShape]) -> MatrixShape | None:
    """The largest that the kernels can use, in f16 if that has f32 sums, which Metal's does not.

    Integers will not do: a run's scale would have to reach single sums, and WGSL hides them.
    """
    usable = (
        shape
        for shape in shapes
        if shape.inputs in ("f16", "f32") and shape.sums == "f32"
        if {shape.m, shape.n} <= {8, 16} and shape.k in (8, 16, 32)
    )
    return min(usable, key=lambda s: (s.input_bytes, -s.m * s.n * s.k), default=None)


@dataclass(frozen=True)
class Adapter:
    """A GPU as a runtime lists it. `driver` has the driver's version, where the API gives one."""

    api: Api
    index: int
    name: str
    driver: str
    vendor_id: int
    device_id: int
    runtime: Runtime = Runtime.WGPU
    matrix_shapes: tuple[MatrixShape, ...] = ()


@dataclass(frozen=True)
class Tile:
    """A workgroup's share of a GEMM, and each thread's. All are powers of two."""

    rows: int = 64
    tokens: int = 64
    thread_rows: int = 4
    thread_tokens: int = 8

    depth: int = 2
    """The runs of 32 values that are in workgroup memory at once, for int8 products."""

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.tokens // self.thread_tokens


@dataclass(frozen=True)
class MatVec:
    """How a mat-vec's workgroups divide their work."""

    threads: int
    rows: int
    """The rows that a thread multiplies at once: 2 or 4."""

    row_teams: int = 1
    """The teams of 32 threads that share those rows."""

    ahead: int = 1
    """The spans of each row whose loads a thread has in flight."""

    staging_batch: int = 2
    """The same for activations, while it stages them."""

    thinning: int = 1
    """This many times fewer workgroups run than would fill the GPU, so fewer stage the token."""


USUAL_MATVEC = "usual"
# What `ggplug tune` tries for one token, beside the usual one that follows from the Tuning.
MATVECS = {
    "wide": MatVec(256, 2, staging_batch=4),
    "deep": MatVec(128, 2, ahead=2, staging_batch=4),
    "lasting": MatVec(256, 4, ahead=2, staging_batch=4, thinning=2),
    "halves": MatVec(256, 4, row_teams=2, staging_batch=4),
    "deep_halves": MatVec(256, 2, row_teams=2, ahead=3, staging_batch=4),
    "quarters": MatVec(256, 4, row_teams=4, staging_batch=4),
}


@dataclass(frozen=True)
class Tuning:
    """Sizes that change speed, and no result beyond its rounding."""

    matvec_threads: int = 128
    """A multiple of 32, up to 512."""

    matvec_rows: int = 4
    """The rows that a team of 32 threads multiplies at once: 2 or 4."""

    matvec_span: int = 2
    """The adjacent runs of a K-quant that a thread takes: 1, 2 or 4."""

    matvec_tokens: int = 8
    """Up to this many tokens take the mat-vec, and more the GEMM."""

    gemm_tiles: tuple[Tile, ...] = (Tile(),)
    """Largest first. A product takes the first that gives enough workgroups to fill the GPU."""

    matrix_tiles: tuple[int, ...] = (128, 64)
    """The same for the matrix units: a tile's rows, and as many tokens. The last is 64."""

    busy_groups: int = 512
    """The workgroups of 128 threads that fill the GPU."""

    submission_work: int = 2**35
    """The multiply-adds in one submission, which must end well before the driver's timeout."""

    @property
    def busy_threads(self) -> int:
        return 128 * self.busy_groups


@dataclass(frozen=True)
class Settings:
    """How to run on an adapter. Features and limits are cut down to those that it has."""

    memory: int
    """The bytes beyond which nothing is allocated."""

    features: frozenset[Feature] = frozenset(Feature)
    tuning: Tuning = Tuning()

    subgroup_size: int | None = None
    """Set where the API fixes it, so that the kernels leave out the code for other sizes."""

    matrix_shape: MatrixShape | None = None
    """Left out, it is the best that the adapter reports."""

    matvecs: Mapping[str, str] = field(default_factory=dict)
    """By the name of a product, the mat-vec that `ggplug tune` found fastest."""

    unified_memory: bool = False
    """Whether the host writes weights and reads results in the buffers that the kernels use."""

    binding_bytes: int = 2**30
    """Larger tensors are sharded. Kernels count bytes in 32 bits."""

    grid_width: int = 65_535
    """Dispatches of more workgroups are folded into two dimensions."""

    upload_bytes: int = 2**24
    """The part of a weight that is in the host's memory at one time."""

    @property
    def matrices(self) -> MatrixShape | None:
        """The shape that prefill multiplies in, if it uses the matrix units."""
        shape, size = self.matrix_shape, self.subgroup_size
        if not shape or Feature.MATRICES not in self.features:
            return None
        return replace(shape, subgroup_sizes=(size, size)) if size else shape


def parse_runtime(text: object) -> Runtime:
    """The runtime of that name, or the default for `None`."""
    try:
        return Runtime.WGPU if text is None else Runtime(str(text).strip().lower())
    except ValueError:
        raise InputError(f"the runtime must be {' or '.join(Runtime)}, not {text!r}") from None


def parse_features(text: object, runtime: Runtime, api: Api) -> frozenset[Feature]:
    """The features in a comma list, which may be `none`."""
    names = {word.strip().lower() for word in str(text).split(",")} - {"none"}
    if not names <= set(Feature):
        raise InputError(
            f"the features must be none, or a comma list of {', '.join(Feature)}, not {text!r}"
        )
    if Feature.MATRICES in names and runtime is not Runtime.DAWN:
        raise InputError(
            f"the matrices feature needs Dawn: install ggplug[dawn], and add "
            f"--{api.lower()}-runtime dawn ({api.lower()}_runtime in Python)"
        )
    return frozenset(map(Feature, names))
