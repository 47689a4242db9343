"""Shows a reply as it comes, and then its timings."""

import sys
from collections.abc import Iterator

from ggplug.api.reply import Reply
from ggplug.terminal import note, printable, stream


def show(reply: Reply, max_tokens: int | None) -> None:
    """Streams the reply to stdout, then its timings to stderr."""
    with reply:
        try:
            stream(_answer(reply))
        finally:
            print(flush=True)
    if reply.finish_reason == "length" and reply.completion_tokens != max_tokens:
        note("note: the reply ends here because the context (-c) is full")
    computed, drafted = reply.prompt_tokens - reply.cached_tokens, reply.drafted_tokens
    note(
        f"prompt: {reply.prompt_tokens:,} tokens ({reply.cached_tokens:,} cached)"
        f"{_rate(computed, reply.prompt_seconds)}; reply: {reply.completion_tokens:,} tokens"
        f"{_rate(reply.completion_tokens - 1, reply.generation_seconds)}"
        + (f"; drafts: {reply.accepted_tokens:,} of {drafted:,} right" if drafted else "")
    )


def _answer(reply: Reply) -> Iterator[str]:
    """The reply's text. Its reasoning is no result, so it goes to stderr."""
    is_thinking = False
    try:
        for delta in reply.deltas():
            aside = printable(delta.reasoning) or "\n\n" * is_thinking
            if aside:
                print(aside, end="", file=sys.stderr, flush=True)
            is_thinking = bool(delta.reasoning)
            yield delta.text
    finally:
        if is_thinking:
            note("")


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:,.1f} tokens/s" if seconds else ""
