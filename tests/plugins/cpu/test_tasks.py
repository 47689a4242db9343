"""Real models give many threads enough tasks. The kernels count them, and run none."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import GgufFile, Metadata
from ggplug.graph import Extent, Graph, Tensor, Weight, ops
from ggplug.models.layout import model_metadata, stored_type, tensor_shapes
from ggplug.tools.synth import SHAPES, Experts, Shape, wanted_types
from ggplug_cpu._device import _Plan
from ggplug_cpu._native import ffi, lib
from ggplug_cpu._weights import Weights

# A task for each of 64 threads, and four for each of 16, unless tasks are small already.
ENOUGH_TASKS = 64
SMALL_TASK_BYTES = 128 << 10
# About what a core computes in the time that it reads a byte.
OPERATIONS_PER_BYTE = 32

MODELS = {
    "qwen3-8b": replace(SHAPES["qwen3-8b"], layers=1),
    "smollm2-1.7b": Shape("llama", 1, 2048, 8192, 32, 32, 64, 49_152, True, 8192),
    "olmoe-1b-7b": replace(SHAPES["olmoe-1b-7b"], layers=1),
    "few experts": replace(SHAPES["olmoe-1b-7b"], layers=1, experts=Experts(8, 2, 4096)),
    "qwen3.5-0.8b": replace(SHAPES["qwen3.5-0.8b"], layers=4),
    "qwen3.5-9b": replace(SHAPES["qwen3.5-9b"], layers=4, head=False),
    "granite4-h-1b": replace(SHAPES["granite4-h-1b"], layers=10),
}
# Sequences, and the tokens that each has cached and adds.
STEPS = {
    "decode": (1, 2047, 1),
    "batch": (8, 255, 1),
    "short prompt": (1, 32, 64),
    "prefill": (1, 32, 512),
}


def header_of(shape):
    types = wanted_types("Q4_K_M", shape)
    weights = {
        name: Weight(name, stored_type(types[name], name, size), size, bytes(4 * size[-1]))
        for name, size in tensor_shapes(shape).items()
    }
    return GgufFile((), 3, Metadata(model_metadata(shape, "counted", "Q4_K_M")), weights)


def wanted_tasks(nbytes):
    return min(nbytes // SMALL_TASK_BYTES, ENOUGH_TASKS)


def tasks_of(plan, threads):
    """The tasks in each round of each node, with the inputs that the plan was last given."""
    lowering, rounds = plan._lowering, {node: [] for node in plan._part.nodes}
    for step, index in enumerate(lowering.node_of_step):
        node = plan._part.nodes[index]
        if isinstance(node.op, ops.Route):
            ids = plan._view(node.outputs[1])
            scores = np.random.default_rng(0).random((len(ids), node.op.x.width))
            ids[:] = scores.argsort()[:, : node.op.k]
        report = ffi.callback("void(int64_t)", rounds[node].append)
        assert lib.ggplug_count_tasks(threads, lowering.steps + step, report)
    return rounds


def shortfalls(plan, threads):
    live = {extent: rows[0] for extent, rows in plan._lowering.live.items()}
    inputs = {tensor: array[: live[tensor.rows]] for tensor, array in plan._arrays.items()}
    for node, rounds in tasks_of(plan, threads).items():
        work = Graph((node,), node.outputs).work(inputs, live)
        cost = max(work.nbytes, work.operations // OPERATIONS_PER_BYTE)
        # A first round, which may only prepare for the next, reads at least the op's first input.
        read = node.op.operands(Tensor)[0].nbytes(live)
        if isinstance(node.op, ops.Gather):
            read = cost = node.outputs[0].nbytes(live)
        for tasks, nbytes in (rounds[:1], read), (rounds, cost):
            if max(tasks, default=1) < wanted_tasks(nbytes):
                yield f"{node.name} has {rounds} tasks, and work for {wanted_tasks(nbytes)}"


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize("model", MODELS)
def test_no_op_is_short_of_tasks(monkeypatch, model, threads):
    plans, short = [], []
    monkeypatch.setattr(Weights, "load", lambda *_: None)
    monkeypatch.setattr(_Plan, "_run_steps", lambda plan, *_: plans.append(plan))
    settings = Settings(device="cpu", context=4096, sequences=8)
    catalog = Catalog(discover(), {"threads": threads})
    with start_runner(header_of(MODELS[model]), settings, catalog) as runner:
        tokens = count(1)  # Each sequence has its own, so that none shares pages.
        for step, (sequences, cached, added) in STEPS.items():
            outputs = {runner.start([next(tokens)] * cached): 1 for _ in range(sequences)}
            score(runner, outputs, [])
            for sequence in outputs:
                sequence.tokens.extend([0] * added)
            plans.clear()
            score(runner, outputs, [runner.step.top_ids])
            (plan,) = plans
            assert plan._lowering.live[Extent.TOKENS][0] == sequences * added
            short += [f"{step}: {line}" for line in shortfalls(plan, threads)]
    assert not short, "\n".join(short)
