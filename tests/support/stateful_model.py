"""A hand-built model with any mix of state. Its logits depend on all that each layer can see.

Every layer reads the embedding, so what is cached does not depend on how tokens were batched.
"""

from contextlib import ExitStack

from ggplug.backend._reference import ReferenceDevice
from ggplug.backend.discovery import Catalog
from ggplug.engine.runner import Runner
from ggplug.graph import DType, Extent, ops
from ggplug.models.kit import step as inputs
from ggplug.models.kit.cache import LayerCache, Rotary
from ggplug.scheduler import Program, make_plan
from ggplug.scheduler.pool import DevicePool
from support.operands import weight

VOCABULARY, WIDTH = 260, 32
KINDS = {
    "full": {},
    "windows": {"windows": (8, 40)},
    "coarse": {"cache_type": DType.Q4_0},
    "recurrent": {"recurrent": True},
    "everything": {"windows": (40,), "cache_type": DType.Q4_0, "recurrent": True},
}


def stateful_runner(kind, pages=16, sequences=2, micro_batch=48):
    step = _step(pages, sequences, micro_batch, **KINDS[kind])
    devices, owned = {"reference": ReferenceDevice()}, ExitStack()
    limits = {Extent.TOKENS: micro_batch, Extent.OUTPUTS: 8, Extent.SEQUENCES: 8}
    program = owned.enter_context(Program(make_plan(step.graph, devices, limits), devices))
    return Runner(
        program, step, pages * inputs.PAGE_SIZE, devices, DevicePool(Catalog([], {})), owned
    )


def _step(pages, sequences, micro_batch, windows=(), cache_type=DType.F32, recurrent=False):
    g = inputs.Step(inputs.StepSettings(pages, cache_type, cache_type, sequences, micro_batch))
    y = x = g(ops.Lookup(weight(VOCABULARY, WIDTH), inputs.TOKENS))
    for g.layer, window in enumerate((None, *windows)):
        cache = LayerCache(g, 1, WIDTH, WIDTH, window)
        y = g(ops.Add(y, cache.attend(cache.write(x, x, x, Rotary(weight(4))), 1.0)))
    if recurrent:
        addresses = (inputs.POSITIONS, inputs.SEQUENCES, inputs.SLOT_TABLE)
        y = g(ops.Add(y, g(ops.CausalConv(g.state("conv", 3 * WIDTH), x, weight(128), *addresses))))
    y = g(ops.Gather(y, inputs.OUTPUT_ROWS))
    g.output_logits(g(ops.Matmul(y, weight(VOCABULARY, WIDTH, name="output"))))
    return g.graphs()
