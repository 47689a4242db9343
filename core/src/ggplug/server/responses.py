"""Replies in the shapes of OpenAI's two endpoints, whole or as events."""

import json
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from ggplug.api.reply import Reply
from ggplug.chat.deltas import Delta, Logprob
from ggplug.errors import Error
from ggplug.server.errors import describe
from ggplug.server.requests import Body, ChatBody

Json = dict[str, Any]

log = logging.getLogger("ggplug")


@dataclass(frozen=True)
class Answer:
    """The response to one request. `on_start` is called at each reply's first delta."""

    model: str
    body: Body
    replies: Sequence[Reply]
    on_start: Callable[[], None]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    async def whole(self) -> Json:
        choices = []
        fields: Json
        for index, reply in enumerate(self.replies):
            async for _ in self._deltas(reply):
                pass
            if self._is_chat:
                fields = {"message": _message(reply), "logprobs": _chat_logprobs(reply.logprobs)}
            else:
                fields = {"text": reply.text, "logprobs": _text_logprobs(reply.logprobs, 0)}
            choices.append(_choice(index, fields, reply.finish_reason))
        return self._envelope(choices, self._usage())

    async def events(self) -> AsyncIterator[str]:
        try:
            for index, reply in enumerate(self.replies):
                async for fields in self._chat(reply) if self._is_chat else self._text(reply):
                    yield _event(self._envelope([_choice(index, fields)]))
                nothing: Json = {"delta": {}} if self._is_chat else {"text": ""}
                yield _event(self._envelope([_choice(index, nothing, reply.finish_reason)]))
        except Exception as error:
            # The HTTP status is already sent, but clients look for an error in each event.
            log.error("a request failed: %s", error, exc_info=not isinstance(error, Error))
            yield _event(describe(error)[1])
            return
        if self.body.stream_options.include_usage:
            yield _event(self._envelope([], self._usage()))
        yield "data: [DONE]\n\n"

    @property
    def _is_chat(self) -> bool:
        return isinstance(self.body, ChatBody)

    async def _deltas(self, reply: Reply) -> AsyncIterator[Delta]:
        is_first = True
        async for delta in reply.adeltas():
            if is_first:
                self.on_start()
            is_first = False
            yield delta

    async def _chat(self, reply: Reply) -> AsyncIterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}}
        async for delta in self._deltas(reply):
            texts = {"content": delta.text, "reasoning_content": delta.reasoning}
            change: Json = {name: text for name, text in texts.items() if text}
            if delta.tool or delta.arguments:
                call = {"function": {"arguments": delta.arguments}}
                call = reply.tool_calls[-1] if delta.tool else call
                change["tool_calls"] = [{"index": len(reply.tool_calls) - 1, **call}]
            logprobs = [delta.logprob] if delta.logprob else []
            yield {"delta": change, "logprobs": _chat_logprobs(logprobs)}

    async def _text(self, reply: Reply) -> AsyncIterator[Json]:
        offset = 0
        async for delta in self._deltas(reply):
            logprobs = [delta.logprob] if delta.logprob else []
            yield {"text": delta.text, "logprobs": _text_logprobs(logprobs, offset)}
            offset += sum(map(_characters, logprobs))

    def _envelope(self, choices: list[Json], usage: Json | None = None) -> Json:
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * self.body.stream
        header = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created}
        return {**header, "model": self.model, "choices": choices, "usage": usage}

    def _usage(self) -> Json:
        prompt = sum(reply.prompt_tokens for reply in self.replies)
        completion = sum(reply.completion_tokens for reply in self.replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(reply.cached_tokens for reply in self.replies)
            },
            "drafted_tokens": sum(reply.drafted_tokens for reply in self.replies),
            "accepted_tokens": sum(reply.accepted_tokens for reply in self.replies),
        }


def _event(data: Json) -> str:
    # In ASCII, no character of the reply can be taken for the end of a line.
    return f"data: {json.dumps(data)}\n\n"


def _choice(index: int, fields: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, "logprobs": None, **fields, "finish_reason": finish_reason}


def _message(reply: Reply) -> Json:
    content = None if reply.tool_calls and not reply.text else reply.text
    others = {"reasoning_content": reply.reasoning, "tool_calls": reply.tool_calls}
    return {"role": "assistant", "content": content} | {
        k: value for k, value in others.items() if value
    }


def _chat_logprobs(logprobs: Sequence[Logprob]) -> Json | None:
    def entry(logprob: Logprob) -> Json:
        return {"token": _spelling(logprob), "logprob": logprob.value, "bytes": list(logprob.piece)}

    entries = [
        entry(logprob) | {"top_logprobs": list(map(entry, logprob.likeliest))}
        for logprob in logprobs
    ]
    return {"content": entries} if entries else None


def _text_logprobs(logprobs: Sequence[Logprob], offset: int) -> Json | None:
    if not logprobs:
        return None
    return {
        "tokens": list(map(_spelling, logprobs)),
        "token_logprobs": [logprob.value for logprob in logprobs],
        "top_logprobs": [
            {_spelling(other): other.value for other in own.likeliest} for own in logprobs
        ],
        "text_offset": list(accumulate(map(_characters, logprobs[:-1]), initial=offset)),
    }


def _spelling(logprob: Logprob) -> str:
    return logprob.piece.decode(errors="backslashreplace")


def _characters(logprob: Logprob) -> int:
    """The number of characters that start in the token."""
    return sum(byte & 0xC0 != 0x80 for byte in logprob.piece)
