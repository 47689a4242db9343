"""A request's replies as they are read, and the pieces that several protocols make of them."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ggplug.api.reply import Reply
from ggplug.chat.deltas import Delta, Logprob
from ggplug.server.served import Served

Json = dict[str, Any]


@dataclass
class Block:
    """A run of one kind of delta. A call's text is its arguments."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    tool: str = ""
    call_id: str = ""
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass(frozen=True)
class Exchange:
    """`on_start` is called at each reply's first delta."""

    served: Served
    client: str
    replies: Sequence[Reply]
    choices: int
    """How many replies in a row have one prompt."""
    on_start: Callable[[], None]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    async def deltas(self, reply: Reply) -> AsyncIterator[Delta]:
        is_first = True
        async for delta in reply.adeltas():
            if is_first:
                self.on_start()
            is_first = False
            yield delta

    async def read(self) -> None:
        for reply in self.replies:
            async for _ in self.deltas(reply):
                pass

    async def blocks(self) -> AsyncIterator[tuple[Literal["start", "more", "end"], Block, str]]:
        """The first reply in blocks. "more" comes with the text that was added."""
        block = None
        async for delta in self.deltas(self.replies[0]):
            if not (text := delta.text or delta.reasoning or delta.arguments) and not delta.tool:
                if block and block.kind == "text" and delta.logprob:
                    block.logprobs.append(delta.logprob)
                continue
            kind: Any = "text" if delta.text else "reasoning" if delta.reasoning else "call"
            if not block or block.kind != kind or delta.tool:
                if block:
                    yield "end", block, ""
                block = Block(block.index + 1 if block else 0, kind, delta.tool, delta.call_id)
                yield "start", block, ""
            block.text += text
            block.logprobs += [delta.logprob] if delta.logprob else []
            if text:
                yield "more", block, text
        if block:
            yield "end", block, ""

    def usage(self) -> Json:
        """As OpenAI's completions have it. Choices of one prompt count that prompt once."""
        replies = self.replies
        firsts = replies[:: self.choices]
        prompt = sum(reply.prompt_tokens for reply in firsts)
        completion = sum(reply.completion_tokens for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(reply.reasoning_tokens for reply in replies)
            },
            "drafted_tokens": sum(reply.drafted_tokens for reply in replies),
            "accepted_tokens": sum(reply.accepted_tokens for reply in replies),
        }


def event(data: Json, named: bool = False) -> str:
    # In ASCII, no character of the reply can be taken for the end of a line.
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"


def timings(reply: Reply) -> Json:
    """llama-server's. The first token is the prompt's work, so the rate leaves it out."""
    read, generated = reply.prompt_tokens - reply.cached_tokens, reply.completion_tokens
    parts = {
        "prompt": (read, read, reply.prompt_seconds),
        "predicted": (generated, max(generated - 1, 0), reply.generation_seconds),
    }
    found: Json = {"cache_n": reply.cached_tokens}
    for name, (count, timed, seconds) in parts.items():
        found |= {f"{name}_n": count, f"{name}_ms": 1e3 * seconds}
        found[f"{name}_per_token_ms"] = 1e3 * seconds / timed if timed else 0.0
        found[f"{name}_per_second"] = timed / seconds if seconds else 0.0
    return found | {"draft_n": reply.drafted_tokens, "draft_n_accepted": reply.accepted_tokens}


def spelling(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def logprob_entries(logprobs: Sequence[Logprob], with_ids: bool = False) -> list[Json]:
    def entry(own: Logprob) -> Json:
        fields = {"token": spelling(own.piece), "logprob": own.value, "bytes": list(own.piece)}
        return {"id": own.token, **fields} if with_ids else fields

    return [entry(own) | {"top_logprobs": list(map(entry, own.likeliest))} for own in logprobs]
