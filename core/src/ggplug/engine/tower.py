"""Runs a model's vision tower, which loads at the first image, and keeps its latest results."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from hashlib import sha256, shake_256
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ggplug.engine.loaded import Loaded
from ggplug.errors import NumericError
from ggplug.graph import Array, Tensor
from ggplug.scheduler import Program
from ggplug.vision import Projector
from ggplug.vision.pictures import MAX_PIXELS, read_picture

if TYPE_CHECKING:
    from PIL.Image import Image

    from ggplug.chat.images import Source

KEPT_BYTES = 512 << 20
# Of all the pictures that wait to be encoded. Any more are decoded again when their turn comes.
WAITING_PIXELS = MAX_PIXELS


class Encoded(NamedTuple):
    embeddings: Array
    ids: list[int]
    """What stands for each row among a sequence's tokens: negative, and this picture's alone."""


class Tower:
    def __init__(self, projector: Projector, load: Callable[[], Program]) -> None:
        self.projector, self._load = projector, load
        self._program: Program | None = None
        self._kept = dict[tuple[Hashable, bytes], Encoded]()
        self._keeping = threading.Lock()
        # A decoded photo is large, so few are in memory at once.
        self._decoding, self._encoding = threading.Lock(), threading.Lock()
        self._waiting_pixels = 0

    def encode(self, model: Loaded, sources: Sequence[Source], scope: Hashable) -> list[Encoded]:
        """Only callers with one `scope` share results, since the time would tell on others."""
        keys, new = [], {}
        found = dict[tuple[Hashable, bytes], Encoded | None]()
        with ExitStack() as waiting:
            # All are decoded first, so that a damaged one is refused before it waits for any other.
            for source in sources:
                picture = None if isinstance(source, bytes) else self._decoded(source)
                keys.append(key := (scope, _digest(picture or source)))
                if key not in found and not found.setdefault(key, self._kept.get(key)):
                    picture = picture or self._decoded(source)
                    new[key] = picture if self._may_wait(picture, waiting) else source
                del picture
            for key, source in new.items():
                with self._encoding:
                    found[key] = self._kept.get(key) or self._encoded(model, source, key[1])
                    self._keep(found)
        self._keep(found)
        return [encoded for key in keys if (encoded := found[key])]

    def _decoded(self, source: Source) -> Image:
        with self._decoding:
            return read_picture(source)

    def _may_wait(self, picture: Image, waiting: ExitStack) -> bool:
        """Whether there is room for it to stay decoded until `waiting` closes."""

        def count(pixels: int) -> bool:
            with self._keeping:
                if fits := self._waiting_pixels + pixels <= WAITING_PIXELS:
                    self._waiting_pixels += pixels
            return fits

        if fits := count(pixels := picture.width * picture.height):
            waiting.callback(count, -pixels)
        return fits

    def _encoded(self, model: Loaded, source: Source, digest: bytes) -> Encoded:
        def run(
            inputs: Mapping[Tensor, Array], branch: str | None = None
        ) -> Mapping[Tensor, Array]:
            def step() -> None:
                self._program = self._program or self._load()
                outputs.update(self._program.run(inputs, None, branch).result())

            outputs: dict[Tensor, Array] = {}
            model.in_turn(step)
            return outputs

        rows = self.projector.encode(read_picture(source), run)
        if not np.isfinite(rows).all():
            raise NumericError("an image's embeddings are not finite: the projector is damaged")
        hashes = np.frombuffer(shake_256(digest).digest(8 * len(rows)), np.int64)
        return Encoded(rows, (hashes | np.iinfo(np.int64).min).tolist())

    def _keep(self, latest: Mapping[tuple[Hashable, bytes], Encoded | None]) -> None:
        """The latest chat's stay whatever their size, which its context bounds."""
        with self._keeping:
            kept = {key: own for key, own in self._kept.items() if key not in latest}
            kept |= {key: own for key, own in latest.items() if own}
            excess = sum(own.embeddings.nbytes for own in kept.values()) - KEPT_BYTES
            for key in [key for key in kept if key not in latest]:
                if excess > 0:
                    excess -= kept.pop(key).embeddings.nbytes
            self._kept = kept


def _digest(source: Source) -> bytes:
    if isinstance(source, bytes):
        return sha256(b"file" + source).digest()
    return sha256(repr(source.size).encode() + source.tobytes()).digest()
