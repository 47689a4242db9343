"""Chooses the micro-batch size at which a prompt flows through several devices soonest.

Devices idle while the first micro-batch fills the pipeline and the last drains it, which favours
small ones. Each step also reads all the weights, which favours large ones. For n tokens in steps
of s, the time is in proportion to (n / s + idle) × (s + fixed), and least at √(n × fixed / idle).
"""

from collections import Counter
from collections.abc import Mapping
from math import log2, prod
from typing import NamedTuple

from ggplug.backend import DeviceKind
from ggplug.graph import Extent
from ggplug.scheduler.place import matrices
from ggplug.scheduler.plan import Plan
from ggplug.scheduler.streaming import products_per_row

# The tokens whose products take as long as one reading of the weights. The CPU's is measured, on
# Zen 5. A GPU's is an estimate: some 300 operations for each byte read, at 4.5 bits a weight.
# A remote device may be either, so it lies between.
FIXED_TOKENS = {DeviceKind.CPU: 8, DeviceKind.GPU: 96, DeviceKind.REMOTE: 32}
SMALLEST_STEP = 32


class Pipeline(NamedTuple):
    """`idle` is the other devices' work over the busiest's, and `fixed` a step's cost in tokens."""

    idle: float
    fixed: float

    def step_tokens(self, prompt: int) -> int:
        """A power of two, as are the capacities that devices compile for."""
        best = 1 << round(log2(max(prompt * self.fixed / self.idle, 1)) / 2)
        return max(best, SMALLEST_STEP)


def pipeline_of(plan: Plan, kinds: Mapping[str, DeviceKind]) -> Pipeline | None:
    """None where whole micro-batches are best.

    Of unlike devices the slowest takes nearly all the time, and streaming is paid for each step.
    """
    products: Counter[str] = Counter()
    values = 0
    for placed in plan.placed:
        per_token = all(output.rows is Extent.TOKENS for output in placed.node.outputs)
        if per_token and (count := products_per_row(placed.node)):
            products[placed.device] += count
            values += sum(prod(weight.shape) for weight in matrices(placed.node))
    working = {kinds[name] for name in products}
    if plan.streaming or len(products) < 2 or len(working) > 1 or working - FIXED_TOKENS.keys():
        return None
    # A mixture's step reads all the experts, though a token is multiplied by only a few.
    fixed = FIXED_TOKENS[working.pop()] * values / products.total()
    return Pipeline(products.total() / max(products.values()) - 1, fixed)
