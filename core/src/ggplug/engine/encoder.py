"""Runs texts through an encoder, packed into steps with those of all other callers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from ggplug.engine.driver import Status
from ggplug.engine.loaded import Loaded
from ggplug.errors import DeviceLost, NumericError
from ggplug.graph import Array, Extent, ops
from ggplug.models.kit.pooling import Text, encoder_inputs


@dataclass(eq=False)
class _Request:
    texts: Sequence[Text]
    results: Array
    done: int = 0

    def waiting(self) -> Iterator[tuple["_Request", int]]:
        return ((self, index) for index in range(self.done, len(self.texts)))


class Encoder(Loaded):
    """It has no thread: whoever has the turn runs a step for everyone."""

    def __init__(self, *loaded: Any, step_tokens: int) -> None:
        """A step has `step_tokens` at most, unless its one text is longer."""
        super().__init__(*loaded)
        self.pooled, all_ops = (
            self.step.main.outputs["pooled"],
            (node.op for node in self.step.graph.nodes),
        )
        self.vocabulary = next(op.table.shape[0] for op in all_ops if isinstance(op, ops.Lookup))
        self._step_tokens = min(step_tokens, self.step.limits[Extent.TOKENS])
        self._requests: list[_Request] = []
        self._lost: DeviceLost | None = None

    def encode(self, texts: Sequence[Text]) -> Array:
        """A row for each text. None is empty, or longer than the context."""
        request = _Request(texts, np.empty((len(texts), self.pooled.width), np.float32))
        self._requests.append(request)
        try:
            while request.done < len(texts):
                self.in_turn(partial(self._run_step, request))
        except DeviceLost as error:
            self._lost = error
            raise
        finally:
            self._requests.remove(request)
        if not np.isfinite(request.results).all():
            raise NumericError(
                "the model's output is not finite: its weights are damaged, or the device is at "
                "fault (`ggplug diverge` finds the node)"
            )
        return request.results

    def status(self) -> Status:
        return Status(len(self._requests), 0, 0, 0, self._lost)

    def _run_step(self, own: _Request) -> None:
        if own.done == len(own.texts):  # Another's step has finished it meanwhile.
            return
        batch = self._batch(own)
        inputs = encoder_inputs(self.step, [request.texts[index] for request, index in batch])
        rows = self.program.run(inputs).result()[self.pooled]
        for (request, index), row in zip(batch, rows, strict=True):
            request.results[index], request.done = row, index + 1

    def _batch(self, own: _Request) -> list[tuple[_Request, int]]:
        """A text of each request in turn, so that a short one never waits for a long one."""
        queues = (request.waiting() for request in dict.fromkeys([own, *self._requests]))
        batch: list[tuple[_Request, int]] = []
        tokens, most_texts = 0, self.step.limits[Extent.OUTPUTS]
        for request, index in filter(None, chain.from_iterable(zip_longest(*queues))):
            tokens += len(request.texts[index].ids)
            if batch and (tokens > self._step_tokens or len(batch) == most_texts):
                break
            batch.append((request, index))
        return batch


def not_for_text(*, ranks: bool) -> str:
    if ranks:
        return "this is a reranking model, and writes no text; use rerank, or /v1/rerank"
    return (
        "this is an embedding model, and writes no text; use embed, `ggplug embed` or "
        "/v1/embeddings"
    )
