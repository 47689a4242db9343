"""Which tokens a grammar allows next, by llguidance."""

import re
import threading
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug.chat.grammar import trial
from ggplug.chat.grammar.lark import Source
from ggplug.chat.grammar.reply import Constraint, reply_grammar
from ggplug.chat.markup import Markup
from ggplug.errors import InputError, ModelError
from ggplug.tokenizer.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
except ImportError:
    raise InputError(
        "JSON schemas, grammars and tools need llguidance; install the server extra, ggplug[server]"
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
                passed = _verdicts[digest] = trial.survives(source)
                if len(_verdicts) > _MAX_VERDICTS:
                    _verdicts.popitem(last=False)
    if not passed:
        raise InputError(
            f"the schema or grammar cannot be enforced: compiling it may take {trial.SECONDS} s, "
            f"{trial.MEMORY_BYTES >> 20:,} MiB and a stack of "
            f"{trial.STACK_BYTES >> 20} MiB at most; simplify its patterns"
        )


def check_constraint(**constraint: Any) -> None:
    """Raises what a reply that is held to it would, with no need of a model."""
    source = reply_grammar(Markup(), Constraint(**constraint))
    _require_affordable(source.text)
    if error := LLMatcher.validate_grammar(source.text):
        raise InputError(_explained(error, source.owners))


class Grammar:
    """The state of one reply's grammar matcher."""

    def __init__(self, tokens: LLTokenizer, source: Source) -> None:
        _require_affordable(source.text)
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokens, source.text, log_level=0, limits=limits)
        self._tokens, self._size = tokens, tokens.vocab_size
        self._owners = source.owners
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
            raise InputError(_explained(matcher.get_error(), self._owners))
        return np.flatnonzero(np.unpackbits(mask, count=self._size, bitorder="little"))


def _explained(error: str, owners: tuple[str, ...]) -> str:
    """llguidance's error in the request's own terms, without the lines of our grammar."""
    at = re.match(r"at (\d+)\(\d+\): (?:failed to compile JSON schema: )?", error)
    owner = owners[min(int(at[1]), len(owners)) - 1] if at else "the schema or grammar"
    cause = re.sub(r"at \d+\(\d+\): ", "", error[at.end() if at else 0 :])
    if found := re.search(r"regex parse error:\n *(.*)\n(?s:.*?)\nerror: (.*)", cause):
        cause = f"its pattern {found[1]:.100} is not supported: {found[2]}"
    elif found := re.match(r"Unimplemented keys: \[(.*)\]", cause):
        cause = f"the keyword {found[1].replace(chr(34), '')} is not supported"
    elif cause.startswith("oneOf"):
        cause = "the keyword oneOf is supported only where its choices cannot overlap; use anyOf"
    return f"{owner} cannot be enforced: {cause.partition(chr(10))[0]:.300}"
