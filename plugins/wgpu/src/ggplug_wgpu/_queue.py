"""Turns launches into dispatches and submissions. It builds each pipeline and bind group once."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from ggplug.backend import Ticket, codebook
from ggplug.graph import Array, Counts, DType, Tensor
from ggplug_wgpu._kernels import Joined, Kernel, Launch, Signature, kernel
from ggplug_wgpu._layout import ALIGNMENT, VECTOR_BYTES, ceil_div
from ggplug_wgpu._mailboxes import Mailbox
from ggplug_wgpu._native import STORAGE, UNIFORM, Access, Dispatch, Handle, View
from ggplug_wgpu._settings import Adapter, Feature, Settings, best_shape
from ggplug_wgpu._tally import Tally
from ggplug_wgpu.runtimes import gpu_class

# A timed dispatch has its own pass, which takes up to three of Metal's 4,096 command buffers.
SUBMISSION_DISPATCHES = 1024
COPY_THREADS = 64
COUNTERS = (
    *("pipelines", "bind_groups", "submissions", "dispatches", "matrix_launches"),
    *("runs", "runs_encoded_ahead"),
)

# A binding's number is below this.
BINDING_NUMBERS = 32

# An executable's bind groups, and the copies of joined weights that they use.
BindGroups = dict[tuple[Handle, tuple[View, ...]] | Joined, Handle]


def release_all(bind_groups: BindGroups) -> None:
    while bind_groups:
        bind_groups.popitem()[1].release()


@dataclass(frozen=True)
class Submission:
    """`origins` has the index of each dispatch's launch."""

    dispatches: list[Dispatch]
    origins: list[int]


class Queue:
    """A GPU with its settings. Whoever uses it holds `lock`, since any thread may read a ticket."""

    def __init__(self, adapter: Adapter, settings: Settings) -> None:
        self.gpu = gpu = gpu_class(adapter.runtime)(adapter, settings)
        shape = settings.matrix_shape or best_shape(adapter.matrix_shapes)
        self.settings = replace(
            settings,
            features=gpu.features if shape else gpu.features - {Feature.MATRICES},
            matrix_shape=shape,
            binding_bytes=min(settings.binding_bytes, gpu.binding_bytes) // ALIGNMENT * ALIGNMENT,
            grid_width=min(settings.grid_width, gpu.grid_width),
        )
        self.lock = threading.RLock()
        self.tally = Tally(gpu, settings.unified_memory)
        self.latest: Run | None = None
        self._mailboxes = deque[Mailbox]()
        self.is_closed = False
        self.counts = Counter(dict.fromkeys(COUNTERS, 0))
        self._pipelines: dict[Kernel, tuple[Signature, Handle, Handle]] = {}
        self._layouts: dict[tuple[tuple[int, Access], ...], Handle] = {}
        # For unused bindings. One buffer cannot be both read-only and writable in a dispatch.
        self._blanks = {
            access: gpu.buffer(BINDING_NUMBERS * ALIGNMENT, STORAGE)
            for access in (Access.READ, Access.WRITE)
        }
        # Codebooks, and the distinct values of kernels' `Fixed`.
        self._constants: dict[DType | bytes, View] = {}

    def fetch_latest(self) -> None:
        """Saves the last run's results, before their buffers are written or freed."""
        if self.latest:
            self.latest.fetch()
            self.latest = None

    def mailbox(self) -> Mailbox:
        """Two take turns: the host reads one while the next run fills the other."""
        while len(self._mailboxes) < 2:
            self._mailboxes.append(Mailbox(self.gpu, self.tally, self.lock))
        self._mailboxes.rotate()
        return self._mailboxes[0]

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        for mailbox in self._mailboxes:
            mailbox.close()
        pipelines = (pipeline for *_, pipeline in self._pipelines.values())
        for handle in (
            *pipelines,
            *self._layouts.values(),
            *(view.buffer for view in (*self._blanks.values(), *self._constants.values())),
        ):
            handle.release()
        self.tally.release()
        self.gpu.close()

    def prepare(self, launches: Iterable[Launch], bind_groups: BindGroups) -> list[Submission]:
        """At least one submission, each within the bound on its work. Adds to `bind_groups`."""
        bound = self.settings.tuning.submission_work
        submissions, room = [Submission([], [])], bound
        for index, launch in enumerate(launches):
            for dispatch, work in self._dispatches(launch, bind_groups):
                count = len(submissions[-1].dispatches)
                if count and (work > room or count == SUBMISSION_DISPATCHES):
                    submissions.append(Submission([], []))
                    room = bound
                submissions[-1].dispatches.append(dispatch)
                submissions[-1].origins.append(index)
                room -= work
        return submissions

    def tallying(self, bind_groups: BindGroups) -> Dispatch:
        """The dispatch that ends each submission of a step."""
        launch = Launch(kernel("tally", self.settings, THREADS=1), 1, 1, {"tally": self.tally.view})
        return next(self._dispatches(launch, bind_groups))[0]

    def submit(self, commands: Handle, dispatches: Sequence[Dispatch] = ()) -> int:
        self.counts.update(submissions=1, dispatches=len(dispatches))
        return self.gpu.submit(commands)

    def _dispatches(
        self, launch: Launch, bind_groups: BindGroups
    ) -> Iterator[tuple[Dispatch, int]]:
        if not launch.groups:
            return
        signature, layout, pipeline = self._pipeline(launch.kernel)
        assert signature.names.issuperset(launch.arguments), launch
        views = self._views(signature, launch.arguments, bind_groups)
        key = layout, tuple(views.values())
        if key not in bind_groups:
            bind_groups[key] = self.gpu.bind_group(layout, views)
            self.counts["bind_groups"] += 1
        each = max(launch.work // launch.groups, 1)
        width = self.settings.grid_width
        most = min(max(self.settings.tuning.submission_work // each, 1), width * width)
        for first in range(0, launch.groups, most):
            count = min(launch.groups - first, most)
            height = -(-count // width)
            immediates = signature.params.pack(
                {**launch.arguments, "groups": (first, first + count)}
            )
            grid = -(-count // height), height
            yield Dispatch(pipeline, bind_groups[key], immediates, grid), count * each

    def _views(
        self, signature: Signature, arguments: Mapping[str, Any], bind_groups: BindGroups
    ) -> dict[int, View]:
        views = {}
        for name, number in signature.bindings.items():
            access, given = signature.accesses[number], arguments.get(name)
            if access is Access.UNIFORM:
                given = self._constant(signature.fixed.pack(arguments))
            elif isinstance(given, DType):
                given = self._constant(given)
            elif isinstance(given, Joined):
                given = self._joined(given, bind_groups)
            views[number] = given or self._blanks[access].part(number * ALIGNMENT, ALIGNMENT)
        return views

    def _constant(self, key: DType | bytes) -> View:
        if key not in self._constants:
            is_fixed = isinstance(key, bytes)
            data = np.frombuffer(key, np.uint8) if isinstance(key, bytes) else codebook(key)
            self._constants[key] = self.gpu.buffer(data.nbytes, UNIFORM if is_fixed else STORAGE)
            self.gpu.write(self._constants[key], data)
        return self._constants[key]

    def _joined(self, joined: Joined, bind_groups: BindGroups) -> View:
        *starts, nbytes = accumulate((view.nbytes for view in joined.views), initial=0)
        if joined not in bind_groups:
            whole = self.gpu.buffer(nbytes, STORAGE)
            bind_groups[joined] = whole.buffer
            for view, start in zip(joined.views, starts, strict=True):
                self._copy(view, whole.part(start, view.nbytes), bind_groups)
        return View(bind_groups[joined], 0, nbytes)

    def _copy(self, source: View, target: View, bind_groups: BindGroups) -> None:
        """By a kernel, in a step of its own, so that the tally proves it."""
        vectors = source.nbytes // VECTOR_BYTES
        copier = kernel("copy", self.settings, THREADS=COPY_THREADS)
        arguments = {"x": source, "y": target, "vectors": vectors}
        launch = Launch(copier, ceil_div(vectors, COPY_THREADS), vectors, arguments)
        dispatches = [dispatch for dispatch, _ in self._dispatches(launch, bind_groups)]
        dispatches.append(self.tallying(bind_groups))
        self.fetch_latest()
        with self.tally.counting(1):
            self.submit(self.gpu.encode(dispatches))

    def _pipeline(self, kernel: Kernel) -> tuple[Signature, Handle, Handle]:
        if kernel not in self._pipelines:
            source = kernel.source()
            signature = Signature(source)
            key = tuple(signature.accesses.items())
            if key not in self._layouts:
                self._layouts[key] = self.gpu.layout(signature.accesses)
            layout = self._layouts[key]
            pipeline = self.gpu.pipeline(source, layout, signature.params.nbytes)
            self._pipelines[kernel] = signature, layout, pipeline
            self.counts["pipelines"] += 1
        return self._pipelines[kernel]


class Run(Ticket):
    """Its results are fetched when they are asked for, or before the next run overwrites them."""

    def __init__(
        self,
        queue: Queue,
        submission: int,
        views: Mapping[Tensor, View],
        live: Counts,
        require_files: Callable[[], None],
    ) -> None:
        """`require_files` raises if a mapped file has changed, and so perhaps the results."""
        self._require_files = require_files
        self._queue = queue
        self._submission = submission
        self._views = {tensor: view for tensor, view in views.items() if view.nbytes}
        self._outputs = {
            view: np.empty(view.shape(live), view.numpy_dtype)
            for view in views
            if view not in self._views
        }
        self._live = live
        self._is_over = False

    def result(self) -> Mapping[Tensor, Array]:
        if not self._is_over:
            with self._queue.lock:
                self._finish()
        self._require_files()
        return self._outputs

    def _finish(self) -> None:
        queue = self._queue
        if self._views or self is queue.latest:
            self._read()
        elif not queue.is_closed:
            # Reading the tally would wait for later runs, and their proof includes this one.
            queue.gpu.wait(self._submission)
            queue.gpu.check()
        self._is_over = True

    def fetch(self) -> None:
        """Copies the outputs to the host. It does not wait if there are none left to copy."""
        if self._views:
            self._read()

    def _read(self) -> None:
        gpu, tally = self._queue.gpu, self._queue.tally
        gpu.check()  # The buffers of a lost device may have been freed.
        *arrays, proof = gpu.read([*self._views.values(), tally.readable])
        tally.verify(proof, tally.expected)
        for tensor, data in zip(self._views, arrays, strict=True):
            self._outputs[tensor] = data.view(tensor.numpy_dtype).reshape(tensor.shape(self._live))
        self._views, self._is_over = {}, True
