"""OpenAI's plain completions."""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Literal

from ggplug.api.model import Model
from ggplug.api.reply import Reply
from ggplug.chat.deltas import Logprob
from ggplug.server.errors import Refusal
from ggplug.server.protocols.exchange import Exchange, Json, spelling
from ggplug.server.protocols.openai_chat import Choices
from ggplug.server.protocols.request import Request
from ggplug.server.served import Served
from ggplug.tokenizer.tokenizer import check_length


class Prompts(Request):
    """`prompt` is a text, a list of ids and texts, or a list of several of those."""

    prompt: str | list[Any]
    parse_special: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not all(
            isinstance(p, str | list) for p in self.prompt
        )
        return [self.prompt] if is_one or not self.prompt else list(self.prompt)

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    def start(self, served: Served, client: str) -> list[Reply]:
        makers = (self.maker(served.model, prompt) for prompt in self.prompts)
        return self.replies(makers, self.options(served, client))

    def maker(self, model: Model, prompt: Any) -> Callable[..., Reply]:
        if isinstance(prompt, list) and any(isinstance(part, str) for part in prompt):
            prompt = mixed_ids(model, prompt, add_bos=True, special=self.parse_special)
        return partial(model.complete, prompt, special=self.parse_special)


def mixed_ids(model: Model, parts: Sequence[Any], add_bos: bool, special: bool) -> list[Any]:
    """The ids of texts and ids in a row. Only a text that comes first gets a BOS token."""
    # Each text costs a call of its own, however short it is.
    check_length(sum(len(part) + 64 for part in parts if isinstance(part, str)), model.context)
    ids: list[Any] = []
    for number, part in enumerate(parts):
        encode = partial(model.tokenize, add_bos=add_bos and not number, special=special)
        ids += encode(part) if isinstance(part, str) else [part]
    return ids


class Completion(Choices, Prompts):
    names = ("cmpl", "text_completion", "text_completion")

    logprobs: int | Literal[False] | None = None
    echo: bool = False
    suffix: str | None = None

    def logprob_count(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    def options(self, served: Served, client: str) -> Json:
        is_scored = self.echo and self.logprob_count() is not None
        return super().options(served, client) | {"prompt_logprobs": is_scored}

    def maker(self, model: Model, prompt: Any) -> Callable[..., Reply]:
        if self.suffix is None:
            return super().maker(model, prompt)
        if self.echo or not isinstance(prompt, str):
            raise Refusal("suffix needs a prompt that is text, and no echo", param="suffix")
        return partial(model.infill, prompt, self.suffix)

    def choice(self, exchange: Exchange, index: int) -> Json:
        reply, (text, logprobs) = exchange.replies[index], self._echoed(exchange, index)
        logprobs += [*reply.logprobs, *self._ending(reply)]
        return {"text": text + reply.text, "logprobs": _logprobs(logprobs, 0)}

    async def changes(self, exchange: Exchange, index: int) -> AsyncIterator[Json]:
        offset, is_due = 0, self.echo

        def change(text: str, logprobs: list[Logprob | bytes]) -> Json:
            nonlocal offset
            fields = {"text": text, "logprobs": _logprobs(logprobs, offset)}
            offset += sum(map(_characters, logprobs))
            return fields

        async for delta in exchange.deltas(exchange.replies[index]):
            if is_due:
                yield change(*self._echoed(exchange, index))
            is_due = False
            yield change(delta.text, [delta.logprob] if delta.logprob else [])
        text, logprobs = self._echoed(exchange, index) if is_due else ("", [])
        yield change(text, logprobs + self._ending(exchange.replies[index]))

    def _ending(self, reply: Reply) -> list[Logprob | bytes]:
        """lm-eval takes the last entry for the generated token's, whatever that token is."""
        return [reply.end_logprob] if self.echo and reply.end_logprob else []

    def _echoed(self, exchange: Exchange, index: int) -> tuple[str, list[Logprob | bytes]]:
        """The prompt, whose first token has only a piece, since nothing predicts it."""
        if not self.echo:
            return "", []
        model, reply = exchange.served.model, exchange.replies[index]
        prompt = self.prompts[index // self.n]
        text = prompt if isinstance(prompt, str) else model.detokenize(reply.prompt, special=True)
        if self.logprob_count() is None:
            return text, []
        first = model.piece(reply.prompt[0])
        # A BOS token that the text does not spell takes no room in it.
        is_added = isinstance(prompt, str) and not model.detokenize(reply.prompt[:1])
        is_added = is_added and not text.encode().startswith(first)
        return text, [b"" if is_added else first, *reply.prompt_logprobs]


def _logprobs(logprobs: Sequence[Logprob | bytes], offset: int) -> Json | None:
    if not logprobs:
        return None
    scored = [own if isinstance(own, Logprob) else None for own in logprobs]
    return {
        "tokens": [spelling(_piece(own)) for own in logprobs],
        "token_logprobs": [own and own.value for own in scored],
        "top_logprobs": [own and _by_spelling(own.likeliest) for own in scored],
        "text_offset": list(accumulate(map(_characters, logprobs[:-1]), initial=offset)),
    }


def _by_spelling(likeliest: Sequence[Logprob]) -> dict[str, float]:
    found: dict[str, float] = {}
    for own in likeliest:
        found.setdefault(spelling(own.piece), own.value)
    return found


def _piece(logprob: Logprob | bytes) -> bytes:
    return logprob if isinstance(logprob, bytes) else logprob.piece


def _characters(logprob: Logprob | bytes) -> int:
    """The number of characters that start in the token."""
    return sum(byte & 0xC0 != 0x80 for byte in _piece(logprob))
