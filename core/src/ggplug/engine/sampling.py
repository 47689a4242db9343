"""Chooses the next token, with llama.cpp's samplers in its order and with its defaults."""

from __future__ import annotations

import logging
import random
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, log
from typing import TYPE_CHECKING, Any

import numpy as np

from ggplug.engine.checks import require_integer, require_number
from ggplug.engine.options import check_options, declarations, option
from ggplug.errors import InputError
from ggplug.formats.metadata import Metadata
from ggplug.graph import Array, SampleRule, Tensor
from ggplug.models import StepGraph
from ggplug.models.kit.step import CANDIDATES

if TYPE_CHECKING:
    from ggplug.chat.grammar.matcher import Grammar
    from ggplug.chat.reasoning_budget import ReasoningBudget

LogitsProcessor = Callable[[Array, Array], Array]
"""Takes the ids so far and the next token's logits, and gives logits."""

MAX_LOGPROBS = 20
RANDOM_SEEDS = (-1, 2**32 - 1)
"""What llama.cpp's users give for a seed that is drawn."""
BANNED = -1000
"""The lowest bias."""
MAX_BREAKERS, MAX_BREAKER_LENGTH = 64, 40
_FILE_PREFIX = "general.sampling."
_COLDEST = 1e-200  # No float32 overflows a float64 when divided by this.
# A `SampleRule` is right down to this temperature, and for a best logit up to this size.
_COLDEST_RULE, _LARGEST_FOR_RULE = 0.001, 2**13


# In their order, each with its letter in llama.cpp and the fields that turn it off.
_STAGES: dict[str, tuple[str, dict[str, float]]] = {
    "penalties": ("e", {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}),
    "dry": ("d", {"dry_multiplier": 0}),
    "top_n_sigma": ("s", {"top_n_sigma": -1}),
    "top_k": ("k", {"top_k": 0}),
    "typ_p": ("y", {"typical_p": 1}),
    "top_p": ("p", {"top_p": 1}),
    "min_p": ("m", {"min_p": 0}),
    "xtc": ("x", {"xtc_probability": 0}),
    "temperature": ("t", {"temperature": 1}),
}
_STAGE_NAMES = {letter: name for name, (letter, _) in _STAGES.items()} | {
    "typical_p": "typ_p",
    "typical": "typ_p",
    "temp": "temperature",
    "i": "infill",
}


def _stage_names(given: object) -> list[str]:
    """From a list, from names between semicolons, or from letters."""
    if isinstance(given, str):
        given = given.split(";") if ";" in given or given in _STAGES else list(given)
    names = [str(own).replace("-", "_") for own in given] if isinstance(given, Sequence) else [""]
    names = [_STAGE_NAMES.get(name, name) for name in names]
    if not {*_STAGES, "infill"}.issuperset(names):
        raise InputError(f"samplers must be some of {', '.join(_STAGES)}, not {given!r:.100}")
    return names


def _check_bias(biases: object) -> None:
    if not isinstance(biases, Mapping):
        raise InputError("logit_bias must map token ids to numbers")
    for bias in biases.values():
        require_number("a logit_bias", bias, BANNED, -BANNED)


def _check_breakers(breakers: object) -> None:
    is_list = isinstance(breakers, list | tuple) and len(breakers) <= MAX_BREAKERS
    texts = breakers if isinstance(breakers, list | tuple) else ()
    if not (is_list and all(isinstance(t, str) and len(t) <= MAX_BREAKER_LENGTH for t in texts)):
        raise InputError(
            f"dry_sequence_breakers must be a list of at most {MAX_BREAKERS} strings, of "
            f"{MAX_BREAKER_LENGTH} characters at most"
        )


def _check_processors(processors: object) -> None:
    if not (isinstance(processors, Sequence) and all(map(callable, processors))):
        raise InputError("logits_processors must be a list of functions of (ids, logits)")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied as: bias, processors, penalties, DRY, grammar, top-n-sigma, top-k, typical, top-p,
    min-p, XTC, temperature.

    A field that has flags is also a flag of `run` and `serve`, and a field of requests.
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
    typical_p: float = option(
        1.0, "--typical", "--typical-p", help="1 turns it off", span=(0, 1), aliases=("typ_p",)
    )
    top_n_sigma: float = option(
        -1.0, "--top-nsigma", "--top-n-sigma", help="0 or less turns it off", span=(-1000, 1000)
    )
    xtc_probability: float = option(
        0.0, "--xtc-probability", help="0 turns it off", span=(0, 1), file_key="xtc_probability"
    )
    xtc_threshold: float = option(
        0.1, "--xtc-threshold", help="over 0.5 turns it off", span=(0, 1), file_key="xtc_threshold"
    )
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
    dry_multiplier: float = option(0.0, "--dry-multiplier", help="0 turns it off", span=(0, 1000))
    dry_base: float = option(1.75, "--dry-base", help="below 1 turns it off", span=(0, 1000))
    dry_allowed_length: int = option(
        2, "--dry-allowed-length", help="the shortest repeat that DRY penalizes", span=(0, 1024)
    )
    dry_penalty_last_n: int = option(
        64, "--dry-penalty-last-n", help="the tokens that DRY sees; -1 is all", span=(-1, inf)
    )
    dry_sequence_breakers: Sequence[str] = option(("\n", ":", '"', "*"), check=_check_breakers)
    logits_processors: Sequence[LogitsProcessor] | None = option(None, check=_check_processors)
    samplers: str | Sequence[str] | None = option(None)
    logit_bias: Mapping[int, float] | None = option(None, check=_check_bias)
    seed: int | None = option(None, kind=int, span=(0, inf))
    logprobs: int | None = option(
        None, kind=int, span=(0, MAX_LOGPROBS), called="the number of logprobs"
    )

    def __post_init__(self) -> None:
        check_options(self)
        listed = _stage_names(self.samplers or ())
        active = [name for name in listed if name in _STAGES and self._is_on(name)]
        if active != [name for name in _STAGES if name in active]:
            raise InputError(
                f"samplers always apply in the order {', '.join(_STAGES)}; list them so, or leave "
                "the list out"
            )

    def listed_only(self) -> Sampling:
        """With all off that `samplers` leaves out. llama.cpp's `infill` keeps to the likeliest."""
        if not (listed := _stage_names(self.samplers or ())):
            return self
        left_out = (off for name, (_, off) in _STAGES.items() if name not in listed)
        changes: dict[str, Any] = {key: value for off in left_out for key, value in off.items()}
        if "infill" in listed:
            changes["temperature"] = 0
        return replace(self, **changes)

    def _is_on(self, stage: str) -> bool:
        return any(getattr(self, key) != value for key, value in _STAGES[stage][1].items())


SAMPLERS = {field.name: declared for field, declared in declarations(Sampling) if declared.flags}
# Other engines' samplers, each with the value that turns it off. A request for one is refused.
LACKING_SAMPLERS = {
    "tfs_z": 1,
    "mirostat": 0,
    "dynatemp_range": 0,
    "top_a": 0,
    "adaptive_target": -1,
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
        *,
        piece: Callable[[int], bytes] = lambda token: b"",
        budget: ReasoningBudget | None = None,
    ) -> None:
        """`piece` gives a token's text, for DRY's breakers."""
        self.step = step
        self._settings = settings = settings.listed_only()
        self.grammar, self._budget = grammar, budget
        self.image_token = 0
        self._random = random.Random(None if settings.seed is None else int(settings.seed))
        # These two may drop the likeliest token, so that even a temperature of 0 needs the others.
        drops_best = settings.typical_p < 1 or settings.xtc_probability > 0
        is_greedy = settings.temperature == 0 and not drops_best
        self._top_k = 1 if is_greedy else settings.top_k or step.logits.width
        self._sigmas = 0 if is_greedy else max(settings.top_n_sigma, 0)
        # Whatever the sample op could draw is drawn by its arithmetic, on the host too.
        self._rule: SampleRule | None = None
        if self._top_k == 1:
            self._rule = SampleRule.of(1, 1, 0, 1)
        elif self._top_k <= CANDIDATES and settings.temperature >= _COLDEST_RULE and not drops_best:
            self._rule = SampleRule.of(
                int(self._top_k), settings.top_p, settings.min_p, settings.temperature
            )
        self._numbers = deque[float]()  # Those that `rule` has handed out ahead of `choose`.
        self._dry = None
        if settings.dry_multiplier and settings.dry_base >= 1 and settings.dry_penalty_last_n:
            from ggplug.engine.dry import Dry

            own = settings.dry_multiplier, settings.dry_base, settings.dry_allowed_length
            self._dry = Dry(*own, settings.dry_sequence_breakers, piece)
        self._suppressed = list(suppressed)
        self._candidates = self._top_k + len(suppressed)
        bias = settings.logit_bias or {}
        for token in bias:
            require_integer("a token id in logit_bias", token, 0, step.logits.width - 1)
        self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)
        penalties = (settings.repeat_penalty, settings.presence_penalty, settings.frequency_penalty)
        self._is_adjusted = bool(bias or settings.logits_processors or self._dry)
        self._is_adjusted |= penalties != (1, 0, 0)
        is_plain = not (self._is_adjusted or grammar or budget or self._sigmas)
        device_ranks = is_plain and self._candidates <= step.top_ids.width
        self._reads_row = not device_ranks
        self.wanted: tuple[Tensor, ...] = () if device_ranks else (step.logits,)
        """The outputs that `choose` and `logprobs` need, beside the log-sum-exp."""
        if device_ranks or settings.logprobs:
            self.wanted += (step.top_ids, step.top_logits)

    def rule(self, unread: int) -> SampleRule | None:
        """Has a device draw what `choose` will after `unread` more calls, if a device can."""
        if self._reads_row or self._suppressed or not self._rule:
            return None
        while len(self._numbers) <= unread:
            self._numbers.append(self._random.random())
        return self._rule.at(self._numbers[unread])

    def choose(self, outputs: Mapping[Tensor, Array], history: list[int], row: int = 0) -> int:
        token = self._budget.forced() if self._budget else None
        if token is None:
            ids, ranked = self._ranked(outputs, history, row)
            token = int(ids[self._draw(ranked) if self._top_k > 1 else 0])
        for follower in (self.grammar, self._budget):
            if follower:
                follower.accept(token)
        return token

    def _ranked(
        self, outputs: Mapping[Tensor, Array], history: list[int], row: int
    ) -> tuple[Array, Array]:
        """The candidates' ids and logits, the likeliest first."""
        step, k = self.step, self._candidates
        if self._reads_row:
            logits = self._adjusted(outputs[step.logits][row], history)
            allowed = self.grammar.allowed() if self.grammar else None
            own = logits if allowed is None else logits[allowed]
            ids = _largest(own, k) if allowed is None else allowed[_largest(own, k)]
            if not np.isfinite(logits[ids[0]]):
                raise InputError("the logits processors leave no token to choose")
            if self._sigmas:
                least = logits[ids[0]] - self._sigmas * own[np.isfinite(own)].std(dtype=np.float64)
                ids = ids[logits[ids] >= least]
            ranked = logits[ids]
        else:
            ids, ranked = outputs[step.top_ids][row, :k], outputs[step.top_logits][row, :k]
        if self._suppressed and len(kept := np.flatnonzero(~np.isin(ids, self._suppressed))):
            ids, ranked = ids[kept[: self._top_k]], ranked[kept[: self._top_k]]
        return ids, ranked

    def logprobs(
        self, outputs: Mapping[Tensor, Array], token: int, row: int, is_given: bool = False
    ) -> list[tuple[int, float]]:
        """The token, then the likeliest, with their log-probabilities; if asked for.

        For a token that `is_given` and was not chosen, the outputs must have the logits.
        """
        step, count = self.step, self._settings.logprobs
        if count is None:
            return []
        best = []
        if step.top_ids in self.wanted:
            ids, logits = (
                outputs[tensor][row].tolist() for tensor in (step.top_ids, step.top_logits)
            )
            best = list(zip(ids, logits, strict=True))
        has_row = self._reads_row or is_given
        chosen = float(outputs[step.logits][row, token]) if has_row else dict(best)[token]
        total = outputs[step.log_sum_exp][row].item()
        return [(id, min(logit - total, 0.0)) for id, logit in [(token, chosen), *best[:count]]]

    def _adjusted(self, logits: Array, history: list[int]) -> Array:
        if not self._is_adjusted:
            return logits
        settings, logits = self._settings, logits.copy()
        logits[self._bias[0]] += self._bias[1]
        for processor in settings.logits_processors or ():
            logits = _processed(processor, visible_ids(history, self.image_token), logits)
        recent = np.array(_last(history, settings.repeat_last_n), np.intp)
        seen, counts = np.unique(recent[recent >= 0], return_counts=True)
        penalty, old = settings.repeat_penalty, logits[seen]
        logits[seen] = np.where(old > 0, old / penalty, old * penalty)
        logits[seen] -= settings.presence_penalty + settings.frequency_penalty * counts
        if self._dry:
            self._dry.penalize(logits, _last(history, settings.dry_penalty_last_n))
        return logits

    def _draw(self, ranked: Array) -> int:
        """The rank of a token. A step leaves the processor's caches cold, so each call counts."""
        settings = self._settings
        if self._rule:
            if self._is_adjusted and abs(ranked[0]) > _LARGEST_FOR_RULE:
                ranked = ranked - ranked[0]
            number = self._numbers.popleft() if self._numbers else self._random.random()
            return self._rule.at(number).rank(ranked)
        gaps = np.subtract(ranked[0], ranked, dtype=np.float64)
        if settings.typical_p == 1:
            return self._draw_by(gaps)
        ranks = _typical(gaps, settings.typical_p)
        return int(ranks[self._draw_by(gaps[ranks] - gaps[ranks[0]])])

    def _draw_by(self, gaps: Array) -> int:
        """`gaps` are below the best logit. Each filter keeps the ranks from `first` to `kept`."""
        settings, first = self._settings, 0
        kept = gaps.searchsorted(-log(settings.min_p) if settings.min_p else inf, "right")
        if kept == 1:
            return 0
        mass = np.exp(-gaps).cumsum()
        kept = min(kept, mass.searchsorted(settings.top_p * mass[-1]) + 1)
        if settings.xtc_probability and self._random.random() < settings.xtc_probability:
            likely = np.exp(-gaps[:kept]) >= settings.xtc_threshold * mass[kept - 1]
            first = max(int(likely.sum()) - 1, 0) if settings.xtc_threshold <= 0.5 else 0
            gaps = gaps - gaps[first]
        tempered = np.exp(gaps[first:kept] / -max(settings.temperature, _COLDEST)).cumsum()
        return first + int(tempered.searchsorted(self._random.random() * tempered[-1]))


def _last(history: list[int], count: int) -> list[int]:
    return history if count < 0 else history[max(len(history) - count, 0) :]


def visible_ids(tokens: list[int], image_token: int) -> Array:
    """The ids as users see them, with the model's placeholder for each row of an image."""
    ids = np.array(tokens)
    return np.where(ids < 0, image_token, ids)


def _processed(processor: LogitsProcessor, history: Array, logits: Array) -> Array:
    given = processor(history, logits)
    with suppress(TypeError, ValueError):
        result = np.array(given, np.float32)
        if result.shape == logits.shape and (result < inf).all():
            return result
    raise InputError(
        f"a logits processor must return {len(logits):,} numbers, none of them NaN or +inf"
    )


def _typical(gaps: Array, mass: float) -> Array:
    """The ranks whose surprise is nearest to the entropy, until they have over that mass."""
    gaps = gaps[np.isfinite(gaps)]
    surprises = gaps + log(np.exp(-gaps).sum())
    chances = np.exp(-surprises)
    order = np.argsort(abs(surprises - chances @ surprises), kind="stable")
    return np.sort(order[: chances[order].cumsum().searchsorted(mass, "right") + 1])


def _largest(logits: Array, k: int) -> Array:
    """The ids that the top_k op would give, without sorting the whole row."""
    if (k := min(k, len(logits))) == 1:
        return np.array([logits.argmax()])
    ids = np.flatnonzero(logits >= np.partition(logits, -k)[-k])
    # Whole numbers that order as (-logit, id) sort several times faster than a stable argsort.
    bits = (0 - logits[ids]).view(np.int32).astype(np.int64)
    keys = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | ids
    return np.sort(keys)[:k] & 0xFFFFFFFF
