"""Decides whether a long step is faster with the host's weights sent to the GPU, by measuring.

Sending costs the same for any step, and the GPU saves time on each token. So there is a number of
tokens from which streaming wins.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil, prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ggplug.backend import Device
from ggplug.formats.reencode import original
from ggplug.graph import Builder, DType, Extent, Node, Tensor, Weight, ops
from ggplug.scheduler.place import Placed, matrices
from ggplug.scheduler.plan import make_plan
from ggplug.scheduler.program import Program

# Enough to hide a device's fixed costs, and still only milliseconds on a CPU.
PROBE_VALUES, PROBE_TOKENS, PROBE_ROUNDS = 1 << 24, 64, 3


class Speed(NamedTuple):
    """Stored bytes that a device loads per second, and products that it makes per second."""

    link: float
    products: float


def streamable(placed: Sequence[Placed], source: str, target: Device) -> dict[str, Sequence[Node]]:
    """By name, the source's nodes whose time grows with the tokens, as the target would take them.

    State stays where it is, and a re-encoded weight is too slow to read again.
    """
    moved: dict[str, Sequence[Node]] = {}
    for node in (each.node for each in placed if each.device == source):
        per_token = all(tensor.rows is Extent.TOKENS for tensor in node.outputs)
        if per_token and not (node.op.states or isinstance(node.op, ops.Lookup)):
            pieces = [node] if target.offer(node) else list(node.primitives())
            is_stored = all(original(matrix) is matrix for matrix in matrices(node))
            if is_stored and all(map(target.offer, pieces)):
                moved[node.name] = pieces
    return moved if any(matrices(node) for nodes in moved.values() for node in nodes) else {}


def products_per_row(node: Node) -> int:
    """The weights that one row is multiplied by. Of a stack of experts, only the chosen count."""
    if isinstance(node.op, ops.ExpertMatmul | ops.ExpertGlu):
        return sum(node.op.ids.width * prod(matrix.shape[1:]) for matrix in matrices(node))
    return (
        0
        if isinstance(node.op, ops.Lookup)
        else sum(prod(matrix.shape) for matrix in matrices(node))
    )


def break_even(nodes: Sequence[Node], source: Speed, target: Speed) -> int | None:
    """The fewest tokens for which the target runs the nodes sooner, though it must load them."""
    sending = sum(matrix.nbytes for node in nodes for matrix in matrices(node)) / target.link
    saving = sum(map(products_per_row, nodes)) * (1 / source.products - 1 / target.products)
    # One token is a step of decoding, and is bound by reading the weights wherever it runs.
    return max(ceil(sending / saving), 2) if saving > 0 else None


def measure(devices: Mapping[str, Device], weight: Weight) -> Speed:
    """Loads and multiplies the first rows of a weight, on the first of the devices that can."""
    inputs = weight.shape[-1]
    weight = replace(weight, shape=(min(weight.row_count, PROBE_VALUES // inputs + 1), inputs))
    g, x = Builder(), Tensor("x", DType.F32, Extent.TOKENS, (inputs,))
    limits = {Extent.TOKENS: PROBE_TOKENS}
    plan = make_plan(g.finish(g(ops.Matmul(x, weight))), devices, limits)
    rows = np.ones(x.shape(limits), np.float32)
    loads, runs = [], []
    for _ in range(PROBE_ROUNDS):
        start = perf_counter()
        with Program(plan, devices) as program:
            # A device may finish an upload only when the first run needs it.
            program.run({x: rows[:1]}).result()
            loaded = perf_counter()
            program.run({x: rows}).result()
            loads.append(loaded - start)
            runs.append(perf_counter() - loaded)
    return Speed(weight.nbytes / min(loads), PROBE_TOKENS * prod(weight.shape) / min(runs))
