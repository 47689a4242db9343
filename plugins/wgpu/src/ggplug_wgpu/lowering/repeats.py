"""Gives an op a copy of a tensor that it names twice, since no kernel may bind a range twice."""

from dataclasses import fields, replace
from typing import Any

from ggplug.graph import Counts, Op, Tensor
from ggplug_wgpu._kernels import Launch
from ggplug_wgpu._layout import VECTOR_BYTES, ceil_div
from ggplug_wgpu.lowering.rows import THREADS
from ggplug_wgpu.lowering.site import MOVE, Site


def _repeats(op: Op) -> dict[str, Tensor]:
    """The arguments whose tensor an earlier argument has too."""
    if len(set(op.operands(Tensor))) == len(op.operands(Tensor)):
        return {}
    values = [getattr(op, field.name) for field in fields(op)]
    return {
        field.name: value
        for i, (field, value) in enumerate(zip(fields(op), values, strict=True))
        if isinstance(value, Tensor) and value in values[:i]
    }


def workspace(op: Op, capacity: Counts) -> list[int]:
    return [tensor.nbytes(capacity) for tensor in _repeats(op).values()]


def separate(op: Op, site: Site) -> tuple[Op, Site, list[Launch]]:
    """The op on distinct tensors, its site, and the launches that make the copies.

    The copies take the last parts of the workspace.
    """
    if not (repeats := _repeats(op)):
        return op, site, []
    own, spare = site.workspace[: -len(repeats)], site.workspace[-len(repeats) :]
    kernel, launches = site.kernel("copy", THREADS=THREADS), []
    twins: dict[str, Any] = {}
    for (name, tensor), view in zip(repeats.items(), spare, strict=True):
        twins[name] = replace(tensor, name=f"{tensor.name} as {name}")
        vectors = ceil_div(tensor.nbytes(site.live), VECTOR_BYTES)
        size = ceil_div(vectors, THREADS), 4 * MOVE * vectors
        launches.append(site.launch(kernel, *size, x=tensor, y=view, vectors=vectors))
    tensors = {**site.tensors, **dict(zip(twins.values(), spare, strict=True))}
    return replace(op, **twins), replace(site, tensors=tensors, workspace=own), launches
