"""Decides where a worker gets each weight: from its own copy of the file, or from the driver."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from ggplug.backend import DeviceError
from ggplug.graph import Array, FileRange, Weight
from ggplug_ray import _files
from ggplug_ray._link import Link

log = logging.getLogger("ggplug")


class Sources:
    """A weight's source never changes once chosen, since a device looks weights up by equality."""

    def __init__(
        self, device: str, link: Link, folder: str | None, reader: Callable[[], Link]
    ) -> None:
        self._device, self._link, self._folder, self._reader = device, link, folder, reader
        self.chosen: dict[Weight, FileRange | _files.Sent] = {}
        self.sent_bytes = 0

    def choose(self, weights: Iterable[Weight]) -> None:
        for path, spans in _files.by_file(weights).items():
            if not (spans := {span: spans[span] for span in spans if span not in self.chosen}):
                continue
            copy = (
                path if self._folder is None else str(PurePath(self._folder, PurePath(path).name))
            )
            theirs = self._link.call("stamp", copy)
            if fault := self._fault(path, copy, theirs, list(spans.values())):
                nbytes = sum(span.nbytes for span in spans)
                where = f"{self._device} on {self._link.node}"
                log.warning("%s", f"{where} {fault}, so {nbytes:,} bytes are sent to it")
                self.sent_bytes += nbytes
                fetch = _Fetch(self._reader().actor)
                self.chosen |= {span: _files.Sent.of(span, fetch) for span in spans}
            else:
                self.chosen |= {
                    weight: FileRange(copy, offset, theirs.version)
                    for weight, (offset, _) in spans.items()
                }

    def _fault(
        self, path: str, copy: str, theirs: _files.Stamp | None, spans: Sequence[_files.Span]
    ) -> str | None:
        """Why the worker's copy is unusable, or None. Every byte that it would load is compared."""
        link, ours = self._link, _files.stamp(path)
        if theirs is None:
            return f"has no {copy}"
        if ours == theirs:
            return None
        if ours and ours.size == theirs.size:
            hashing = link.send("digests", copy, spans)
            own = _files.digests(path, spans)
            if (copied := link.get(hashing)) is None:
                return f"cannot read {copy}"
            if own == copied:
                return None
        return f"has a different file at {copy}"


@dataclass(frozen=True)
class _Fetch:
    """Runs in the worker, and asks the actor on the driver's node."""

    reader: Any

    def __call__(self, weight: Weight, start: int, stop: int) -> Array:
        try:
            rows: Array = ray.get(self.reader.read.remote(weight, start, stop))
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise DeviceError(f"the process that was sending {weight.name} died") from error
        return rows
