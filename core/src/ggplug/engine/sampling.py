"""Chooses the next token, with llama.cpp's samplers in its order and with its defaults."""

from __future__ import annotations

import logging
import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import inf, log
from typing import TYPE_CHECKING, Any

import numpy as np

from ggplug.engine.checks import require_integer, require_number
from ggplug.engine.options import check_options, declarations, option
from ggplug.errors import InputError
from ggplug.formats.metadata import Metadata
from ggplug.graph import Array, Tensor
from ggplug.models import StepGraph

if TYPE_CHECKING:
    from ggplug.chat.grammar import Grammar

MAX_LOGPROBS = 20
_FILE_PREFIX = "general.sampling."
_COLDEST = 1e-200  # No float32 overflows a float64 when divided by this.


def _check_bias(biases: object) -> None:
    if not isinstance(biases, Mapping):
        raise InputError("logit_bias must map token ids to numbers")
    for bias in biases.values():
        require_number("a logit_bias", bias, -1000, 1000)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied as: bias, penalties, grammar, top-k, top-p, min-p, temperature.

    A field that has flags is also a flag of `run`, and a field of the server's requests.
    """

    temperature: float = option(
        0.8,
        "--temp",
        "--temperature",
        help="0 takes the likeliest token",
        span=(0, 1000),
        file_key="temp",
    )
    top_k: int = option(40, "--top-k", help="0 turns it off", span=(0, inf), file_key="top_k")
    top_p: float = option(0.95, "--top-p", help="1 turns it off", span=(0, 1), file_key="top_p")
    min_p: float = option(0.05, "--min-p", help="0 turns it off", span=(0, 1), file_key="min_p")
    repeat_penalty: float = option(
        1.0,
        "--repeat-penalty",
        help="1 turns it off",
        span=(0.001, 1000),
        aliases=("repetition_penalty",),
        file_key="penalty_repeat",
    )
    repeat_last_n: int = option(
        64,
        "--repeat-last-n",
        help="the tokens that penalties see; -1 is all",
        span=(-1, inf),
        file_key="penalty_last_n",
    )
    presence_penalty: float = option(
        0.0, "--presence-penalty", help="0 turns it off", span=(-1000, 1000)
    )
    frequency_penalty: float = option(
        0.0, "--frequency-penalty", help="0 turns it off", span=(-1000, 1000)
    )
    logit_bias: Mapping[int, float] | None = option(None, check=_check_bias)
    seed: int | None = option(None, kind=int, span=(0, inf))
    logprobs: int | None = option(
        None, kind=int, span=(0, MAX_LOGPROBS), called="the number of logprobs"
    )

    def __post_init__(self) -> None:
        check_options(self)


SAMPLERS = {field.name: declared for field, declared in declarations(Sampling) if declared.flags}
# Other engines' samplers, each with the value that turns it off. A request for one is refused.
LACKING_SAMPLERS = {
    **dict.fromkeys(("typical_p", "tfs_z"), 1),
    **dict.fromkeys(
        ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), 0
    ),
    "top_n_sigma": -1,
}
_FILE_KEYS = {declared.file_key: name for name, declared in SAMPLERS.items()}


def file_defaults(metadata: Metadata) -> dict[str, Any]:
    """The fields of `Sampling` that a model's file recommends."""
    defaults: dict[str, Any] = {}
    for key in (key for key in metadata if key.startswith(_FILE_PREFIX)):
        name, value = key.removeprefix(_FILE_PREFIX), metadata[key]
        try:
            if name in _FILE_KEYS:
                is_off = name == "top_k" and value in (-1, 2**32 - 1)
                setting: dict[str, Any] = {_FILE_KEYS[name]: 0 if is_off else value}
                Sampling(**setting)
                defaults |= setting
            elif value and (name == "sequence" or value != LACKING_SAMPLERS.get(name, value)):
                raise InputError("ggplug lacks that sampler")
        except ValueError as error:
            logging.getLogger("ggplug").warning("the file's %s is not used: %s", key, error)
    return defaults


class Sampler:
    """One reply's sampler, with a random generator of its own."""

    def __init__(
        self,
        settings: Sampling,
        step: StepGraph,
        grammar: Grammar | None = None,
        suppressed: Collection[int] = (),
    ) -> None:
        self.step = step
        self._settings = settings
        self.grammar = grammar
        self._random = random.Random(None if settings.seed is None else int(settings.seed))
        self._top_k = 1 if settings.temperature == 0 else settings.top_k or step.logits.width
        self._suppressed = list(suppressed)
        self._candidates = self._top_k + len(suppressed)
        bias = settings.logit_bias or {}
        for token in bias:
            require_integer("a token id in logit_bias", token, 0, step.logits.width - 1)
        self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)
        penalties = (settings.repeat_penalty, settings.presence_penalty, settings.frequency_penalty)
        self._is_adjusted = bool(bias) or penalties != (1, 0, 0)
        device_ranks = not (self._is_adjusted or grammar) and self._candidates <= step.top_ids.width
        self._reads_row = not device_ranks
        self.wanted: tuple[Tensor, ...] = () if device_ranks else (step.logits,)
        """The outputs that `choose` and `logprobs` need, beside the log-sum-exp."""
        if device_ranks or settings.logprobs:
            self.wanted += (step.top_ids, step.top_logits)

    def choose(self, outputs: Mapping[Tensor, Array], history: list[int], row: int = 0) -> int:
        step, k = self.step, self._candidates
        if self._reads_row:
            logits = self._adjusted(outputs[step.logits][row], history)
            if self.grammar:
                allowed = self.grammar.allowed()
                ids = allowed[_largest(logits[allowed], k)]
            else:
                ids = _largest(logits, k)
            ranked = logits[ids]
        else:
            ids, ranked = outputs[step.top_ids][row, :k], outputs[step.top_logits][row, :k]
        if self._suppressed and len(kept := np.flatnonzero(~np.isin(ids, self._suppressed))):
            ids, ranked = ids[kept[: self._top_k]], ranked[kept[: self._top_k]]
        rank = self._draw(ranked) if self._top_k > 1 else 0
        token = int(ids[rank])
        if self.grammar:
            self.grammar.accept(token)
        return token

    def logprobs(
        self, outputs: Mapping[Tensor, Array], token: int, row: int
    ) -> list[tuple[int, float]]:
        """The chosen token, then the likeliest, with their log-probabilities; if asked for."""
        step, count = self.step, self._settings.logprobs
        if count is None:
            return []
        best = []
        if step.top_ids in self.wanted:
            ids, logits = (
                outputs[tensor][row].tolist() for tensor in (step.top_ids, step.top_logits)
            )
            best = list(zip(ids, logits, strict=True))
        chosen = float(outputs[step.logits][row, token]) if self._reads_row else dict(best)[token]
        total = outputs[step.log_sum_exp][row].item()
        return [(id, min(logit - total, 0.0)) for id, logit in [(token, chosen), *best[:count]]]

    def _adjusted(self, logits: Array, history: list[int]) -> Array:
        if not self._is_adjusted:
            return logits
        settings, logits = self._settings, logits.copy()
        logits[self._bias[0]] += self._bias[1]
        window = len(history) if settings.repeat_last_n < 0 else settings.repeat_last_n
        seen, counts = np.unique(
            np.array(history[-window:] if window else [], np.intp), return_counts=True
        )
        penalty, old = settings.repeat_penalty, logits[seen]
        logits[seen] = np.where(old > 0, old / penalty, old * penalty)
        logits[seen] -= settings.presence_penalty + settings.frequency_penalty * counts
        return logits

    def _draw(self, ranked: Array) -> int:
        """The rank of a token. Each filter keeps the first `kept` of the ranking.

        A step leaves the processor's caches cold, so each call of NumPy counts.
        """
        settings = self._settings
        gaps = np.subtract(ranked[0], ranked, dtype=np.float64)
        kept = gaps.searchsorted(-log(settings.min_p) if settings.min_p else inf, "right")
        if kept == 1:
            return 0
        mass = np.exp(-gaps).cumsum()
        kept = min(kept, mass.searchsorted(settings.top_p * mass[-1]) + 1)
        tempered = np.exp(gaps[:kept] / -max(settings.temperature, _COLDEST)).cumsum()
        return int(tempered.searchsorted(self._random.random() * tempered[-1]))


def _largest(logits: Array, k: int) -> Array:
    """The ids that the top_k op would give, without sorting the whole row."""
    if (k := min(k, len(logits))) == 1:
        return np.array([logits.argmax()])
    ids = np.flatnonzero(logits >= np.partition(logits, -k)[-k])
    # Whole numbers that order as (-logit, id) sort several times faster than a stable argsort.
    bits = (0 - logits[ids]).view(np.int32).astype(np.int64)
    keys = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | ids
    return np.sort(keys)[:k] & 0xFFFFFFFF
