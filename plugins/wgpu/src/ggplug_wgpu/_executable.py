"""A compiled part. Commands can be submitted only once, so each run encodes the next one's.

Only the first submission is encoded ahead; the others are encoded while earlier ones run. A long
prefill has thousands, and Metal loses the device at 4,096 command buffers that are not submitted.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np

from ggplug.backend import (
    DeviceError,
    Executable,
    InputError,
    MappedFile,
    Part,
    Pending,
    Slot,
    Ticket,
)
from ggplug.graph import Array, Counts, Extent, State, Tensor, Weight, ops
from ggplug_wgpu._layout import ALIGNMENT, VECTOR_BYTES, Shard, round_up
from ggplug_wgpu._mailboxes import Posted, fits
from ggplug_wgpu._native import Handle, View
from ggplug_wgpu._queue import BindGroups, Queue, Run, Submission, release_all
from ggplug_wgpu.lowering import launches, workspace_parts
from ggplug_wgpu.lowering.site import Site

# How many distinct steps have their dispatches cached.
RECORDINGS = 64
# Steps up to this position share a recording, since making one takes as long as several steps.
SHALLOW = 255


@dataclass(frozen=True)
class _Step:
    """All that a run's dispatches depend on. `depth` is a power of two above every position, and
    `ahead` is no less than any token reads past its own."""

    live: tuple[tuple[Extent, int], ...]
    depth: int
    ahead: int
    wanted: frozenset[Tensor]


@dataclass(frozen=True)
class _Recording:
    """`nodes` has the index of each launch's node, and `results` is where the host reads, or
    where a mailbox takes them from if the run `is_posted`."""

    submissions: list[Submission]
    nodes: list[int]
    copies: list[tuple[View, View]]
    results: dict[Tensor, View]
    matrix_launches: int
    is_posted: bool


class Compiled(Executable):
    def __init__(
        self,
        queue: Queue,
        part: Part,
        arenas: Sequence[View],
        shards: Mapping[Weight | State, Sequence[Shard]],
        readbacks: Mapping[Tensor, View],
        files: Collection[MappedFile],
    ) -> None:
        """Without `readbacks`, results are read where the kernels left them."""

        def view(slot: Slot) -> View:
            nbytes = round_up(slot.nbytes, VECTOR_BYTES)
            return arenas[slot.arena].part(slot.offset, nbytes)

        self._queue = queue
        self._part = part
        self._shards = shards
        self._readbacks = readbacks
        self._files = files
        self._tensors = {tensor: view(slot) for tensor, slot in part.slots.items()}
        self._workspaces = list(map(view, part.workspaces))
        reading = (node.op for node in part.nodes if isinstance(node.op, ops.Attention))
        self._reaches = {(op.positions, op.last_positions or op.positions) for op in reading}
        self._drawn = {node.outputs[0] for node in part.nodes if isinstance(node.op, ops.Sample)}
        self._bind_groups = BindGroups()
        self._tallying = queue.tallying(self._bind_groups)
        self._recording = lru_cache(RECORDINGS)(self._record)
        self._ahead: dict[_Step, Handle] = {}
        self._is_closed = False

    def close(self) -> None:
        """Lets go of all that keeps a buffer alive."""
        self._is_closed, self._files = True, ()
        self._drop_ahead()
        self._recording.cache_clear()
        release_all(self._bind_groups)

    def run(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts, wanted: Collection[Tensor]
    ) -> Ticket:
        feeds = self._feeds(inputs, live)
        # Waiting for another device must not hold up the readers of this one's tickets.
        arrays = {
            tensor: np.ascontiguousarray(inputs[tensor], tensor.numpy_dtype)
            for tensor in self._part.inputs
            if tensor not in feeds
        }
        queue = self._queue
        with queue.lock:
            step = self._step(arrays, live, wanted)
            recording = self._recording(step)
            queue.counts.update(runs=1, runs_encoded_ahead=step in self._ahead)
            queue.counts.update(matrix_launches=recording.matrix_launches)
            self._write(arrays)
            with queue.tally.counting(len(recording.submissions), feeds.values()):
                for submission in recording.submissions:
                    commands = self._ahead.pop(step, None) or self._encode(recording, submission)
                    last = queue.submit(commands, submission.dispatches)
            results = recording.results, dict(live), self._require_files
            if recording.is_posted:
                ticket: Ticket = queue.mailbox().post(*results)
            else:
                queue.latest = ticket = Run(queue, last, *results)
            self._drop_ahead()
            self._ahead[step] = self._encode(recording, recording.submissions[0])
        return ticket

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float] | None:
        if not self._queue.gpu.has_timestamps:
            return None
        arrays = {
            tensor: np.ascontiguousarray(inputs[tensor], tensor.numpy_dtype)
            for tensor in self._part.inputs
        }
        seconds = [0.0] * len(self._part.nodes)
        with self._queue.lock:
            recording = self._recording(self._step(arrays, live, self._part.outputs))
            self._write(arrays)
            for submission in filter(
                lambda submission: submission.dispatches, recording.submissions
            ):
                for origin, taken in zip(
                    submission.origins, self._queue.gpu.time(submission.dispatches), strict=True
                ):
                    seconds[recording.nodes[origin]] += taken
        return seconds

    def _feeds(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts
    ) -> dict[Tensor, tuple[View, View]]:
        """A copy for each input that is still in one of this GPU's mailboxes."""
        feeds = {}
        for tensor in self._part.inputs:
            value = inputs[tensor]
            if not (isinstance(value, Pending) and isinstance(source := value.ticket, Posted)):
                continue
            place = (
                source.places.get(value.tensor) if source.mailbox.gpu is self._queue.gpu else None
            )
            given = value.tensor.dtype, value.tensor.shape(source.live)
            # The host needs the positions, to choose attention's kernels.
            is_position = any(tensor in pair for pair in self._reaches)
            if place and given == (tensor.dtype, tensor.shape(live)) and not is_position:
                feeds[tensor] = place, self._tensors[tensor]
        return feeds

    def _step(
        self, arrays: Mapping[Tensor, Array], live: Counts, wanted: Collection[Tensor]
    ) -> _Step:
        if self._is_closed:
            raise DeviceError("the memory of this executable has been freed")
        self._require_files()
        for extent, capacity in self._part.capacity.items():
            if not 0 <= live[extent] <= capacity:
                raise InputError(f"{live[extent]} {extent} do not fit a capacity of {capacity}")
        for tensor, array in arrays.items():
            if array.shape != tensor.shape(live):
                raise InputError(f"{tensor.name} must be {tensor.shape(live)}, not {array.shape}")
        deepest = ahead = 0
        for positions, lasts in self._reaches:
            deepest = max(deepest, int(arrays[lasts].max(initial=SHALLOW)))
            if lasts is not positions:
                ahead = max(ahead, int((arrays[lasts] - arrays[positions]).max(initial=0)))
        depth, ahead = 1 << deepest.bit_length(), (1 << ahead.bit_length()) - 1
        return _Step(tuple(live.items()), depth, ahead, frozenset(wanted))

    def _require_files(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def _write(self, arrays: Mapping[Tensor, Array]) -> None:
        self._queue.fetch_latest()
        for tensor, array in arrays.items():
            if array.size:
                self._queue.gpu.write(self._tensors[tensor], array)

    def _encode(self, recording: _Recording, submission: Submission) -> Handle:
        is_last = submission is recording.submissions[-1]
        copies = recording.copies + self._queue.tally.copies if is_last else ()
        return self._queue.gpu.encode([*submission.dispatches, self._tallying], copies)

    def _drop_ahead(self) -> None:
        if self._ahead:
            self._ahead.popitem()[1].release()

    def _record(self, step: _Step) -> _Recording:
        part, settings, live = self._part, self._queue.settings, dict(step.live)
        made, nodes = [], []
        for index in _needed(part, step.wanted):
            node = part.nodes[index]
            sizes = workspace_sizes(workspace_parts(node, part.capacity, settings))
            spans = zip(accumulate(sizes, initial=0), sizes, strict=False)
            workspace = [self._workspaces[index].part(*span) for span in spans]
            site = Site(
                settings, live, step.depth, step.ahead, self._tensors, self._shards, workspace
            )
            own = launches(node, site)
            made += own
            nodes += [index] * len(own)
        results = {
            tensor: self._tensors[tensor].part(0, tensor.nbytes(live)) for tensor in step.wanted
        }
        copies = []
        # A drawn token is for the next run, which will be queued before this one is read.
        is_posted = bool(self._drawn & step.wanted) and fits(results)
        if self._readbacks and not is_posted:
            copies = [
                (view, self._readbacks[tensor]) for tensor, view in results.items() if view.nbytes
            ]
            results = {
                result: self._readbacks[result].part(0, results[result].nbytes)
                for result in results
            }
        submissions = self._queue.prepare(made, self._bind_groups)
        matrix_launches = sum(launch.kernel.uses_matrices for launch in made)
        return _Recording(submissions, nodes, copies, results, matrix_launches, is_posted)


def workspace_sizes(parts: Sequence[int]) -> list[int]:
    return [round_up(part, ALIGNMENT) for part in parts]


def _needed(part: Part, wanted: Collection[Tensor]) -> list[int]:
    """The nodes that lead to a wanted output or write state, in order."""
    needed, indices = set(wanted), []
    for index, node in reversed(list(enumerate(part.nodes))):
        writes = node.op.states and not isinstance(node.op, ops.Attention)
        if writes or needed.intersection(node.outputs):
            needed.update(node.op.operands(Tensor))
            indices.append(index)
    return indices[::-1]
