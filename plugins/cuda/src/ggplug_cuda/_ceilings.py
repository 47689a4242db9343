"""Measures the card's peak memory bandwidth and arithmetic rate."""

from collections.abc import Sequence

from ggplug.backend import Precision
from ggplug_cuda._queue import Queue, nowhere
from ggplug_cuda._steps import THREADS, Address, Gemm, Launch, Step, module

ROUNDS = 5
# Larger than the L2 cache, and within the card's reserve.
SWEEP_BYTES = 256 << 20
SWEEPS = 4
GEMM_SIZE = 4096
SPIN_ROUNDS = 20_000
# A fill byte that makes an ordinary number in both f16 and f32. A card runs faster on zeros.
FILLING = 0x3B


def sweep(queue: Queue, memory: Address, nbytes: int) -> Launch:
    blocks = 4 * queue.gpu.card.multiprocessors
    return Launch(module("probes"), "sweep", blocks, (memory, nbytes // 16, memory), 512)


def read_bandwidth(queue: Queue) -> float:
    with queue.borrow(SWEEP_BYTES, FILLING) as memory:
        return SWEEPS * SWEEP_BYTES / _best(queue, [sweep(queue, memory, SWEEP_BYTES)] * SWEEPS)


def peak_rate(queue: Queue, precision: Precision) -> float | None:
    """For int8, the tensor cores' rate on registers alone. For floats, a large cuBLAS GEMM's."""
    card, size = queue.gpu.card, GEMM_SIZE
    if precision is Precision.BF16 or (precision is Precision.TF32 and card.architecture < 80):
        return None
    nbytes = 4 * size * size
    with queue.borrow(3 * nbytes, FILLING) as x:
        if precision is Precision.INT8:
            spin = Launch(module("probes"), "spin_int8", 2 * card.multiprocessors, (SPIN_ROUNDS, x))
            products = spin.blocks * THREADS // 32 * SPIN_ROUNDS * 8
            return products * 2 * 16 * 8 * 32 / _best(queue, [spin])
        gemm = Gemm(precision, size, size, size, size, x, ((x + nbytes, x + 2 * nbytes),))
        return 2 * size**3 / _best(queue, [gemm])


def _best(queue: Queue, steps: Sequence[Step]) -> float:
    return min(queue.time([queue.bind([(step, nowhere) for step in steps])] * ROUNDS))
