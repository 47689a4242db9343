"""Says which models a device would run wholly, and what it lacks for the others."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ggplug.backend import CODEBOOK_TYPES, Device
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType, Node, Operand, Weight
from ggplug.models import StepSettings, build_step, open_checkpoint
from ggplug.tools.synth import TINY_ENCODERS, TINY_SHAPES, TYPES, Shape, synth, wanted_types

PAGES = 12
SHAPES = TINY_SHAPES | TINY_ENCODERS
# People download the mixes of some types, and not the plain ones. A device that lacks a type with a
# codebook gets it re-encoded.
_CODED = {dtype.name for dtype in CODEBOOK_TYPES}
FILE_TYPES = tuple(name for name in TYPES if f"{name}_M" not in TYPES and name not in _CODED)


def reach(device: Device) -> str:
    """By what the device claims, with the default cache."""
    lacks = {}
    for architecture, shape in SHAPES.items():
        nodes = _nodes(shape)
        typed = [node for node in nodes if any(map(_is_typed, node.op.operands(Weight)))]
        always = frozenset(_lacks(device, (node for node in nodes if node not in typed)))
        for name in FILE_TYPES:
            lacks[architecture, name] = always.union(_lacks(device, _retyped(typed, shape, name)))
    groups: dict[tuple[str, ...], list[str]] = {}
    for architecture in SHAPES:
        types = tuple(name for name in FILE_TYPES if not lacks[architecture, name])
        groups.setdefault(types, []).append(architecture)
    lines = [
        f"Runs wholly on the device: {', '.join(names)}, in "
        + ("every type of file" if types == FILE_TYPES else ", ".join(types))
        for types, names in groups.items()
        if types
    ]
    return "\n".join([*(lines or ["No model runs wholly on the device"]), *_next_step(lacks)])


def _next_step(lacks: dict[tuple[str, str], frozenset[str]]) -> Iterator[str]:
    """Of the fewest additions that complete any model, those that complete the most."""
    if not (counts := Counter(filter(None, lacks.values()))):
        return
    best = min(counts, key=lambda own: (len(own), -counts[own], sorted(own)))
    unlocked = [model for model, own in lacks.items() if own == best]
    names, types = (list(dict.fromkeys(column)) for column in zip(*unlocked, strict=True))
    shown = ", ".join(types) if len(types) < 4 else f"{len(types)} types of file"
    yield f"Add {', '.join(sorted(best))} to unlock the most: {', '.join(names)}, in {shown}"


@cache
def _nodes(shape: Shape) -> tuple[Node, ...]:
    with TemporaryDirectory() as folder:
        synth(shape, path := Path(folder, "tiny.gguf"), "Q8_0")
        settings = StepSettings(PAGES, DType.F16, DType.F16, sequences=1)
        return build_step(open_checkpoint(read_gguf(path)), settings).graph.nodes


def _is_typed(weight: Weight) -> bool:
    """Whether the file's type decides its own."""
    return weight.dtype is DType.Q8_0


def _retyped(nodes: Iterable[Node], shape: Shape, file_type: str) -> Iterator[Node]:
    retyped = partial(_in_file, wanted_types(file_type, shape))
    return (replace(node, op=replace(node.op, **node.op.arguments(retyped))) for node in nodes)


def _in_file(types: Mapping[str, DType], operand: Operand) -> Operand:
    if not (isinstance(operand, Weight) and _is_typed(operand)):
        return operand
    dtype = types[operand.name]
    return operand if operand.shape[-1] % dtype.block_size else replace(operand, dtype=dtype)


def _lacks(device: Device, nodes: Iterable[Node]) -> Iterator[str]:
    for node in nodes:
        if (refusal := device.offer(node).refusal) is None:
            continue
        name = node.op.name
        if pieces := node.pieces():
            yield from _lacks(device, pieces)
        elif name not in device.ops:
            yield name
        elif unknown := [key for key in node.op.arguments() if key not in device.ops[name]]:
            yield from (f"{name}'s {key}" for key in unknown)
        else:
            missing = refusal.removeprefix("it has no ")
            yield missing if missing != refusal else f"what {name} lacks ({refusal})"
