"""The interface's promises beyond arithmetic.

They are tried on the quick op cases that the device claims, so a backend with one op is held to
them too.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ggplug.backend import CODEBOOK_TYPES, Finished, Pending, Scratch, Support, WeightSet
from ggplug.errors import InputError, OutOfMemory
from ggplug.graph import (
    Builder,
    DType,
    FileRange,
    KVCache,
    Node,
    Op,
    Operand,
    RecurrentState,
    State,
    Tensor,
    Weight,
    ops,
)
from ggplug_conformance.cases import recurrent
from ggplug_conformance.cases.grid import WEIGHT_TYPES
from ggplug_conformance.cases.leaks import require_estimated, require_level
from ggplug_conformance.cases.pages import Pages
from ggplug_conformance.draw import Draw, floats, indices
from ggplug_conformance.rig import Rig, copied
from ggplug_conformance.scenario import Run, Scenario, Unsupported, graph_of, require
from ggplug_conformance.trial import Case, Finding, OpCase, Trial, identical

Samples = Sequence[OpCase]

_ESTIMATED_WIDTH = 4096


def _claimed(trial: Trial, samples: Samples, *, each_type: bool = False) -> list[Scenario]:
    """A scenario that the device claims of each op, or of each op and type."""
    found: dict[tuple[str, ...], Scenario] = {}
    for sample in reversed(samples):  # The first cases are too small to show much.
        key = tuple(sample.id.split("/")[: 1 + each_type])
        if key not in found and sample.op in trial.device.ops:
            scenario = sample.build(Draw(trial.rng))
            if trial.refusal(scenario) is None:
                found[key] = scenario
    if not found:
        raise Unsupported("it claims none of the quick op cases")
    return list(found.values())


def claims(trial: Trial, samples: Samples) -> None:
    """A device claims at least one op."""
    scenarios = (
        sample.build(Draw(trial.rng)) for sample in samples if sample.op in trial.device.ops
    )
    require(
        any(trial.refusal(scenario) is None for scenario in scenarios), "the device claims nothing"
    )


def supports(trial: Trial, samples: Samples) -> None:
    """`supports` answers for any type, gives reasons, and neither reads nor allocates."""
    device, before = trial.device, trial.device.allocated()
    # A K-quant's case has widths that every type's blocks divide.
    for sample in {(sample.op, "/q4_k" in sample.id): sample for sample in samples}.values():
        (node,) = sample.build(Draw(trial.rng)).subject.nodes
        for dtype in DType:
            op = replace(node.op, **node.op.arguments(partial(_retyped, dtype)))
            try:
                op.results()
            except InputError:  # The type's blocks do not fit, so core would not offer it.
                continue
            answer = device.offer(replace(node, op=op))
            asked = f"{node.op.name} in {dtype.name}"
            require(isinstance(answer, Support), f"the answer for {asked} is {answer!r}")
            require(answer.refusal != "", f"{asked} is refused without a reason")
    require(device.allocated() == before, "supports allocated memory")


def _retyped(dtype: DType, operand: Operand) -> Operand:
    if isinstance(operand, KVCache) and operand.name != "recent":
        return replace(operand, key_type=dtype, value_type=dtype)
    if isinstance(operand, Weight):
        return replace(operand, dtype=dtype, source=FileRange(os.devnull, 0))
    return operand


def footprint(trial: Trial, samples: Samples) -> None:
    """Each allocation takes what `footprint` said, runs take nothing, and `free` gives all back."""
    device = trial.device
    for scenario in _claimed(trial, samples, each_type=True):
        name, before = scenario.subject.nodes[0].op.name, device.allocated()
        with Rig(device, scenario.checked, audit=True) as rig:
            planned = device.allocated()
            rig.play()
            grown = device.allocated() - planned
            require(not grown, f"running {name} took {grown:,} bytes that were not planned")
        left = device.allocated() - before
        require(not left, f"{left:,} bytes are still held after all of {name} was freed")


def replay(trial: Trial, samples: Samples) -> None:
    """An executable reads its inputs afresh, though they come in the same arrays as before."""
    for scenario in _claimed(trial, samples):
        runs, observed = [], []
        with Rig(trial.device, scenario.checked) as rig:
            for run in scenario.checked:
                arrays = {tensor: run.inputs[tensor].copy() for tensor in run.inputs}
                for version in (run, _varied(run)):
                    for tensor, array in arrays.items():
                        array[:] = version.inputs[tensor]
                    runs.append(version)
                    observed.append(copied(rig.queue(version, arrays).result()))
        trial.judge(replace(scenario, runs=tuple(runs)), observed)


def _varied(run: Run) -> Run:
    """Other activations, and other indices unless they address state, in the same shapes."""
    inputs = dict(run.inputs)
    for tensor, array in run.inputs.items():
        if tensor.dtype is DType.F32:
            inputs[tensor] = np.roll(array, 1) / -2
        elif any(getattr(node.op, "spans", None) == tensor for node in run.graph.nodes):
            inputs[tensor] = array[::-1].copy()
        elif not run.graph.states:
            # A row of expert ids must have no duplicates.
            inputs[tensor] = array[::-1, ::-1].copy() if tensor.row_shape else array // 2
    return Run(run.graph, inputs)


def tickets(trial: Trial, samples: Samples) -> None:
    """Queued runs take effect in order, have consumed their inputs, and keep their results."""
    for scenario in _claimed(trial, samples):
        runs = tuple(each for run in scenario.checked for each in (run, _varied(run)))
        with Rig(trial.device, runs) as rig:
            queued = []
            for run in runs:
                arrays = {tensor: run.inputs[tensor].copy() for tensor in run.inputs}
                queued.append(rig.queue(run, arrays))
                for array in arrays.values():
                    array[:] = 0
            observed = [copied(ticket.result()) for ticket in reversed(queued)][::-1]
            trial.judge(replace(scenario, runs=runs), observed)
            again = [ticket.result() for ticket in queued]
            require(identical(observed, again), "a ticket gave another result the second time")


def pending(trial: Trial, samples: Samples) -> None:
    """An input may be the output of another device's ticket, or of the device's own."""
    for scenario in _claimed(trial, samples):
        runs, observed = [], []
        with Rig(trial.device, scenario.checked) as rig:
            for run in scenario.checked:
                foreign = Finished(copied(run.inputs))
                ticket = rig.queue(run, {tensor: Pending(foreign, tensor) for tensor in run.inputs})
                own = {
                    x: Pending(ticket, y)
                    for x in run.graph.inputs
                    for y in run.graph.outputs
                    if replace(y, name=x.name) == x
                }
                chained = rig.queue(run, {**copied(run.inputs), **own})
                runs += [run, Run(run.graph, {**run.inputs, **{x: np.array(own[x]) for x in own}})]
                observed += [copied(ticket.result()), copied(chained.result())]
        trial.judge(replace(scenario, runs=tuple(runs)), observed)


def wanted(trial: Trial, samples: Samples) -> None:
    """A ticket gives just the wanted outputs, and a run that wants none still writes its state."""
    for scenario in _claimed(trial, samples):
        *earlier, last = scenario.checked
        with Rig(trial.device, scenario.checked) as rig:
            for run in earlier:
                given = list(rig.queue(run, wanted=()).result())
                require(not given, f"no output was wanted, and the ticket gave {given}")
            outputs = {
                tensor: rig.queue(last, wanted=[tensor]).result()[tensor]
                for tensor in last.graph.outputs
            }
        unread = (replace(run, graph=replace(run.graph, outputs=())) for run in earlier)
        trial.judge(replace(scenario, runs=(*unread, last)), [*[{}] * len(earlier), outputs])


def threads(trial: Trial, samples: Samples) -> None:
    """Core calls from one thread at a time, but not always from the one that opened the device."""
    for scenario in _claimed(trial, samples):
        with Rig(trial.device, scenario.checked) as rig, ThreadPoolExecutor(1) as other:
            trial.judge(scenario, other.submit(rig.play).result())


def out_of_memory(trial: Trial, samples: Samples) -> None:
    """A petabyte raises `OutOfMemory` and takes nothing, and the device goes on."""
    device, scenarios = trial.device, _claimed(trial, samples)
    requests: list[tuple[Callable[[Any], Any], Scratch | State | WeightSet]] = []
    if device.max_arena_bytes is None:
        requests.append((device.allocate, Scratch((4096, 2**50))))
    for node in _enormous(trial):
        requests += [(device.allocate, state) for state in node.op.states]
        requests += [
            (device.load, WeightSet({weight: (node,)})) for weight in node.op.operands(Weight)
        ]
    requests = [
        request
        for request in requests
        if device.footprint(request[1]) > trial.choice.info.memory.total
    ]
    if not requests:
        raise Unsupported("it claims nothing that is too large for it")
    for make, thing in requests:
        before, kind = device.allocated(), type(thing).__name__
        try:
            device.free(make(thing))
        except OutOfMemory:
            require(device.allocated() == before, f"a refused {kind} still holds memory")
        else:
            require(False, f"a {kind} of {device.footprint(thing):,} bytes did not raise")
    trial.check(scenarios[0])


def _enormous(trial: Trial) -> list[Node]:
    """Claimed nodes that need more than a 48-bit address space can map, however lazily."""
    pages = Pages(Draw(trial.rng), (DType.F16, DType.F16), (1,), 2**12, 128, 128)
    state, taps = (
        RecurrentState("huge", 2**30, 3 * 2**17),
        Weight.from_floats("taps", np.zeros(2**19)),
    )
    candidates = [
        ops.KVWrite(replace(pages.cache, pages=2**24), pages.k, pages.v, *pages.addresses),
        ops.CausalConv(state, floats("x", 2**17), taps, *recurrent.ADDRESSES),
    ]
    weights = (
        Weight("huge", dtype, (2**26, 2**24), FileRange(os.devnull, 0)) for dtype in WEIGHT_TYPES
    )
    graph = graph_of(*candidates, *(ops.Matmul(floats("x", 2**24), weight) for weight in weights))
    return list(
        {node.op.name: node for node in reversed(graph.nodes) if trial.device.offer(node)}.values()
    )


def close(trial: Trial, samples: Samples) -> None:
    """`close` finishes queued runs, frees everything, may be repeated, and spares other devices."""
    scenarios, device = _claimed(trial, samples), trial.choice.open()
    try:
        rigs = [(scenario, Rig(device, scenario.checked)) for scenario in scenarios]
        queued = [
            (scenario, [rig.queue(run) for run in scenario.checked]) for scenario, rig in rigs
        ]
    finally:
        device.close()
    require(not device.allocated(), f"{device.allocated():,} bytes are still held after close")
    device.close()
    for scenario, given in queued:
        trial.judge(scenario, [ticket.result() for ticket in given])
    trial.check(scenarios[0])


def leaks(trial: Trial, samples: Samples) -> None:
    """Neither runs nor closed devices pile up memory, threads or files in the process."""
    scenarios = _claimed(trial, samples)
    # Without state, runs can come in any order.
    repeatable = [each for each in scenarios if not each.subject.states] or scenarios
    require_level(trial, max(repeatable, key=lambda each: len(each.checked)))


def estimate(trial: Trial) -> None:
    """A footprint that is an estimate is near to what the process really takes, runs included."""
    if not trial.device.footprint_is_estimate:
        return None  # Then `footprint` holds it to the byte.
    draw, x = Draw(trial.rng), floats("x", _ESTIMATED_WIDTH)
    for dtype in WEIGHT_TYPES:
        shape = _ESTIMATED_WIDTH, _ESTIMATED_WIDTH
        if trial.device.offer(graph_of(ops.Matmul(x, Weight("", dtype, shape, b""))).nodes[0]):
            weights = (draw.matrix(dtype, rows, shape[1]) for rows in (32, shape[0]))
            small, large = (draw.replays(graph_of(ops.Matmul(x, own)), (1,)) for own in weights)
            return require_estimated(trial, small, large)
    raise Unsupported("it claims no matmul to measure")


def state(trial: Trial) -> Finding:
    """Two caches of one shape stay apart, and outlast other allocations between their steps."""
    draw, types = Draw(trial.rng), (DType.F16, DType.F16)
    both = [Pages(draw, types, (35,), 2, 64, 64, name) for name in ("first", "second")]
    steps = [(0, 31), (31, 1), (32, 1), (33, 2)]
    runs = tuple(
        pages.run(graph, pages.tokens([start], [count]))
        for start, count in steps
        for pages in both
        for graph in (pages.writer(), pages.reader())
    )
    return _among_strangers(trial, runs, both[0].poison(both[0].writer()))


def slots(trial: Trial) -> Finding:
    """Two recurrent states stay apart, and outlast other allocations between their steps."""
    draw = Draw(trial.rng)
    first, second = (
        recurrent.causal_conv(draw, DType.F32, 64, t=(5, 1, 2), name=name)
        for name in ("first", "second")
    )
    runs = tuple(run for pair in zip(first.checked, second.checked, strict=True) for run in pair)
    return _among_strangers(trial, runs, first.runs[0])


def _among_strangers(trial: Trial, runs: tuple[Run, ...], poison: Run) -> Finding:
    scenario = Scenario(runs[0].graph, runs)
    trial.require_claimed(scenario)
    observed = []
    with Rig(trial.device, runs) as rig:
        for run in runs:
            observed.append(copied(rig.queue(run).result()))
            with Rig(trial.device, [poison]) as bystander:
                bystander.play()
    return Finding(error=trial.judge(scenario, observed))


def tied(trial: Trial, dtype: DType) -> Finding:
    """One weight serves lookup and matmul."""
    draw, g, ids = Draw(trial.rng), Builder(), indices("ids")
    table = draw.matrix(dtype, 101, 256)
    rows = g(ops.Lookup(table, ids))
    graph = g.finish(rows, g(ops.Matmul(floats("x", 256), table)))
    chosen = draw.rng.permutation(101).astype(np.int32)
    return trial.check(draw.replays(graph, (1, 40), given=lambda n: {ids: chosen[:n]}))


def reuse(trial: Trial, dtype: DType) -> Finding:
    """Chained fused ops are right in reused slots, and overwrite nothing that is read later."""
    draw, g, x = Draw(trial.rng), Builder(), floats("x", 256)
    for hidden in (512, 256):
        gate, up = (draw.matrix(dtype, hidden, 256) for _ in range(2))
        wide = g(ops.NormGlu(x, draw.vector(256), 1e-5, gate, up))
        x = g(ops.MatmulAdd(wide, draw.matrix(dtype, 256, hidden), x))
    siblings = (draw.matrix(dtype, 256, 256), draw.matrix(dtype, 40, 256))
    first, second = g.add(ops.NormProject(x, draw.vector(256), 1e-5, siblings))
    graph = g.finish(second, g(ops.Add(first, x)))
    return trial.check_placed(draw.replays(graph, (1, 29, 4)))


def ranks_nan(trial: Trial, ranking: Callable[[Tensor], Op], width: int) -> None:
    """The ids stay in range, and the other rows are right."""
    x = floats("logits", width)
    graph, rows = graph_of(ranking(x)), Draw(trial.rng).rows(4, width)
    rows[1], rows[2, ::3] = np.nan, np.nan
    clean = Scenario(graph, (Run(graph, {x: rows[::3]}),))
    trial.require_claimed(clean)
    with Rig(trial.device, [Run(graph, {x: rows})], exact=True) as rig:
        (outputs,) = rig.play()
    ids = outputs[graph.outputs[1]]
    require(bool(((ids >= 0) & (ids < width)).all()), f"ids run from {ids.min()} to {ids.max()}")
    trial.judge(clean, [{tensor: array[::3] for tensor, array in outputs.items()}])


def cases(op_cases: Samples) -> Iterator[Case]:
    top_k = partial(ranks_nan, ranking=partial(ops.TopK, k=64), width=521)
    route = partial(ranks_nan, ranking=partial(ops.Route, k=8), width=256)
    yield Case("top_k/f32/width=521,k=64,values=nan", True, top_k)
    yield Case("route/f32/experts=256,top=8,values=nan", True, route)
    samples = [case for case in op_cases if case.quick]
    general = (claims, supports, footprint, replay, tickets, pending, wanted, threads)
    for contract in (*general, out_of_memory, close, leaks):
        yield _case(contract, samples=samples)
    yield from map(_case, (state, slots, estimate))
    for dtype in WEIGHT_TYPES:
        name, usual = dtype.name.lower(), dtype in (DType.F32, DType.Q4_K)
        yield _case(tied, f"/{name}", dtype not in CODEBOOK_TYPES, dtype=dtype)
        yield _case(reuse, f"/{name}", usual, dtype=dtype)


def _case(
    contract: Callable[..., Finding | None], detail: str = "", quick: bool = True, **given: Any
) -> Case:
    id = f"contract/{contract.__name__}{detail}"
    return Case(id, quick, partial(contract, **given), str(contract.__doc__))
