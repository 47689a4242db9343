"""Chooses the next token, with llama.cpp's samplers in its order and with its defaults."""

import random
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ggplug.engine.checks import require_integer, require_number
from ggplug.graph import Array, Tensor
from ggplug.models import StepGraph

PENALTY_WINDOW = 64


@dataclass(frozen=True)
class Sampling:
    """Applied as: penalties, top-k, top-p, min-p, temperature."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, 0, 1000)
        require_integer("top_k", self.top_k, 0)
        require_number("top_p", self.top_p, 0, 1)
        require_number("min_p", self.min_p, 0, 1)
        require_number("repeat_penalty", self.repeat_penalty, 0.001, 1000)
        require_number("presence_penalty", self.presence_penalty, -1000, 1000)
        if self.seed is not None:
            require_integer("seed", self.seed, 0)


class Sampler:
    """One reply's sampler, with a random generator of its own."""

    def __init__(self, settings: Sampling, step: StepGraph) -> None:
        self._settings = settings
        self._step = step
        self._random = random.Random(None if settings.seed is None else int(settings.seed))
        self._top_k = 1 if settings.temperature == 0 else settings.top_k or step.logits.width
        self._penalized = settings.repeat_penalty != 1 or settings.presence_penalty != 0
        device_ranks = not self._penalized and self._top_k <= step.top_ids.width
        self.wanted = (step.top_ids, step.top_logits) if device_ranks else (step.logits,)
        """The outputs that `choose` needs."""

    def choose(self, outputs: Mapping[Tensor, Array], history: list[int], row: int = 0) -> int:
        step, k = self._step, self._top_k
        if step.logits in self.wanted:
            logits = self._penalize(outputs[step.logits][row], history)
            ids = _largest(logits, k)
            ranked = logits[ids]
        else:
            ids, ranked = outputs[step.top_ids][row, :k], outputs[step.top_logits][row, :k]
        return int(ids[self._draw(ranked.astype(np.float64) - ranked[0]) if k > 1 else 0])

    def _penalize(self, logits: Array, history: list[int]) -> Array:
        if not self._penalized:
            return logits
        logits, seen = logits.copy(), list(set(history[-PENALTY_WINDOW:]))
        penalty, old = self._settings.repeat_penalty, logits[seen]
        logits[seen] = np.where(old > 0, old / penalty, old * penalty)
        logits[seen] -= self._settings.presence_penalty
        return logits

    def _draw(self, below_best: Array) -> int:
        settings = self._settings
        odds = np.exp(below_best)
        mass = np.cumsum(odds)
        nucleus = int(np.searchsorted(mass, settings.top_p * mass[-1])) + 1
        kept = min(nucleus, int(np.count_nonzero(odds >= settings.min_p)))
        with np.errstate(over="ignore"):
            tempered = np.cumsum(np.exp(below_best[:kept] / settings.temperature))
        return int(np.searchsorted(tempered, self._random.random() * tempered[-1]))


def _largest(logits: Array, k: int) -> Array:
    """The ids that the top_k op would give, without sorting the whole row."""
    k = min(k, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -k)[-k])
    return ids[np.argsort(-logits[ids], kind="stable")[:k]]
