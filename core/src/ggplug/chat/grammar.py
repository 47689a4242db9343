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
        self.allowed()

    def allowed(self) -> NDArray[np.intp]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise InputError(f"the schema cannot be enforced: {cause:.300}")
        return np.flatnonzero(np.unpackbits(mask, count=self._size, bitorder="little"))

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def forced_after(self, draft: list[int]) -> list[int]:
        """Tokens that spell the text that must follow the draft, if any must."""
        matcher = self._matcher.deep_copy()
        if draft and matcher.try_consume_tokens(draft) < len(draft):
            return []
        text = matcher.compute_ff_bytes().decode(errors="ignore")
        return self._tokens.greedy_tokenize(text) if text else []
