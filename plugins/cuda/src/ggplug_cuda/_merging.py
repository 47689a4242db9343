"""Finds the neighbouring nodes that one launch runs: in a step of one token, the cache write, the
attention that follows it, and the Hadamard that undoes a quantized cache's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from ggplug.backend import Part
from ggplug.graph import Counts, Node, Tensor, ops
from ggplug_cuda._attention import merged
from ggplug_cuda._scope import Scope
from ggplug_cuda._settings import Feature
from ggplug_cuda._steps import Launch

PLACE = ("cache", "positions", "sequences", "page_table", "recent", "recent_table")


def may_merge(node: Node, following: Node, capacity: Counts) -> bool:
    """With more tokens, one block would need the keys that another is still writing."""
    match node.op, following.op:
        case ops.RopeKVWrite(), ops.Attention(q=x, value_q=None):
            fits = all(getattr(node.op, name) == getattr(following.op, name) for name in PLACE)
        case ops.Attention(cache), ops.Hadamard(x, size):
            fits = cache.value_size % size == 0
        case _:
            return False
    return fits and node.outputs == (x,) and capacity[x.rows] == 1


def merged_launches(nodes: Sequence[Node], scope: Scope) -> Iterator[tuple[range, Launch]]:
    """Each launch with the indices of its nodes. It takes the attention's workspace."""
    for first, node in enumerate(nodes):
        if isinstance(node.op, ops.RopeKVWrite) and Feature.MERGING in scope.settings.features:
            end = first + 1
            while end < len(nodes) and may_merge(nodes[end - 1], nodes[end], scope.capacity):
                end += 1
            group = nodes[first:end]
            if group[1:] and (launch := merged(group, replace(scope, workspace_bytes=0))):
                yield range(first, end), launch


def launches_by_node(part: Part, scope: Scope) -> dict[int, list[Launch]]:
    """The launches of the nodes that are merged, by index. The attention has them all."""
    return {
        index: [launch] * (index == indices[1])
        for indices, launch in merged_launches(part.nodes, scope)
        if _share_no_slot(part, indices)
        for index in indices
    }


def _share_no_slot(part: Part, indices: range) -> bool:
    """They may if the part was planned elsewhere, as for a device on another machine."""
    nodes = [part.nodes[index] for index in indices]
    tensors = {tensor for node in nodes for tensor in (*node.op.operands(Tensor), *node.outputs)}
    slots = (*(part.slots[tensor] for tensor in tensors), *(part.workspaces[i] for i in indices))
    spans = sorted((slot.arena, slot.offset, slot.nbytes) for slot in slots if slot.nbytes)
    return all((arena, at + size) <= after[:2] for (arena, at, size), after in pairwise(spans))
