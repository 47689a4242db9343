"""Which tokens a grammar allows next, by llguidance."""

import threading
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from ggplug.chat import grammar_trial
from ggplug.errors import InputError, ModelError
from ggplug.tokenizer.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
except ImportError:
    raise InputError(
        "JSON schemas and tools need llguidance; install the server extra, ggplug[server]"
    ) from None

# The digests of the latest grammars compiled in a child process, each with whether it passed.
_verdicts, _MAX_VERDICTS = OrderedDict[bytes, bool](), 4096
_trials = threading.Semaphore(2)
# No text starts with more different tokens than this.
_MOST_PREFIXES = 32


@dataclass(frozen=True)
class _Table:
    """A vocabulary as llguidance reads one."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # Our grammars force no tokens.


def grammar_tokens(tokenizer: Tokenizer, shown: Collection[int]) -> LLTokenizer:
    """The vocabulary for llguidance. Tokens match by the text that they add to a reply; only stop
    tokens and those without text can be named by id."""
    stops = sorted(tokenizer.stop_tokens)
    if not stops:
        raise ModelError("a grammar needs a token that ends a reply, and this model has none")
    pieces = [tokenizer.piece(token, special=token in shown) for token in range(tokenizer.size)]
    special = sorted({*stops, *(token for token, piece in enumerate(pieces) if not piece)})
    for token in special:
        pieces[token] = b"<|%d|>" % token
    return LLTokenizer(TokenizerWrapper(_Table(pieces, special, stops[0])), eos_token=stops)


def _require_affordable(source: str) -> None:
    digest = sha256(source.encode()).digest()
    if (passed := _verdicts.get(digest)) is None:
        with _trials:  # Another request may have tried the same one meanwhile.
            if (passed := _verdicts.get(digest)) is None:
                passed = _verdicts[digest] = grammar_trial.survives(source)
                if len(_verdicts) > _MAX_VERDICTS:
                    _verdicts.popitem(last=False)
    if not passed:
        raise InputError(
            f"the schema cannot be enforced: compiling it may take {grammar_trial.SECONDS} s, "
            f"{grammar_trial.MEMORY_BYTES >> 20:,} MiB and a stack of "
            f"{grammar_trial.STACK_BYTES >> 20} MiB at most; simplify its patterns"
        )


class Grammar:
    """The state of one reply's grammar matcher."""

    def __init__(self, tokens: LLTokenizer, source: str) -> None:
        _require_affordable(source)
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokens, source, log_level=0, limits=limits)
        self._tokens, self._size = tokens, tokens.vocab_size
        self._allowed: NDArray[np.intp] | None = None
        self.allowed()

    def allowed(self) -> NDArray[np.intp]:
        if self._allowed is None:
            self._allowed = self._allowed_by(self._matcher)
        return self._allowed

    def accept(self, token: int) -> None:
        self._allowed = None
        self._matcher.consume_token(token)

    def forced_after(self, draft: list[int]) -> list[int]:
        """The tokens that may follow the draft, the longest first, if all start the same text.

        This goes by the mask. llguidance's own forced bytes have no bound on their length, and
        finding them spends the lexer's budget, which a copy of the matcher shares.
        """
        try:
            if draft:
                (matcher := self._matcher.deep_copy()).consume_tokens(draft)
            allowed = self._allowed_by(matcher) if draft else self.allowed()
        except InputError:  # Sampling reports it, if the reply gets that far.
            return []
        tokens = allowed.tolist() if len(allowed) <= _MOST_PREFIXES else []
        if any(map(self._tokens.is_special_token, tokens)):
            return []
        pieces = {token: self._tokens.decode_bytes([token]) for token in tokens}
        tokens.sort(key=lambda token: -len(pieces[token]))
        return tokens if all(pieces[tokens[0]].startswith(own) for own in pieces.values()) else []

    def _allowed_by(self, matcher: LLMatcher) -> NDArray[np.intp]:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise InputError(f"the schema cannot be enforced: {cause:.300}")
        return np.flatnonzero(np.unpackbits(mask, count=self._size, bitorder="little"))
