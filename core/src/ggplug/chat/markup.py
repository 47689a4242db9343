"""What one reply may hold, and the marks that set its parts apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ggplug.chat.messages import Calls, Json, Tool
from ggplug.errors import InputError

if TYPE_CHECKING:
    from ggplug.chat.probes import Thinking
    from ggplug.chat.template import ChatTemplate
    from ggplug.chat.tool_formats.description import CallFormat


class Markup(NamedTuple):
    """Any reasoning; then text, calls, or text and calls."""

    thinking: Thinking | None = None
    is_thinking: bool = False
    """Whether the prompt has opened the reasoning."""
    text_starts: tuple[str, ...] = ()
    """If there are any, one of them opens the text. An answer's comes first."""
    text_end: str = ""
    """What may close the turn before its last token."""
    calls: Calls | None = None
    format: CallFormat | None = None
    continues: str | None = None
    """The key of the last message's text, if the reply goes on from that."""
    reasoning_format: str = "auto"
    budget: int | None = None
    """The most tokens of reasoning, after which `budget_message` and the end are written for it."""
    budget_message: str = ""

    @property
    def markers(self) -> list[str]:
        own = [*(self.thinking or ()), *self.text_starts, self.text_end]
        return own + (self.format.markers if self.format else [])

    @property
    def tools(self) -> tuple[Tool, ...]:
        """Those that may be called."""
        return self.calls.tools if self.calls else ()

    def triggers(self, follows_text: bool) -> list[str]:
        names = self.calls.offered if self.calls else ()
        return self.format.triggers(names, follows_text) if self.format else []


def reply_markup(
    template: ChatTemplate, prompt_end: str, calls: Calls | None, begun: Json | None = None
) -> Markup:
    """`begun` is the message that the reply continues, if it does."""
    turns, prompt_end = template.turns, prompt_end.rstrip()
    format_ = template.call_format if calls else None
    if calls and calls.tools and not format_:
        raise InputError(
            "this chat template has no way of calling tools that could be read; leave the tools "
            "out, or use another template (--chat-template-file)"
        )
    starts: tuple[str, ...] = (turns.answer_start,) if turns.answer_start else ()
    starts += format_.text_starts if format_ and calls and calls.tools else ()
    thinking, is_thinking = turns.thinking, False
    if begun:
        text = str(begun["content"])
        if thinking:
            is_thinking = not text or text.rfind(thinking.start) > text.rfind(thinking.end)
        thinking, starts = (thinking, starts) if is_thinking else (None, ())
    elif thinking and prompt_end.endswith(thinking.end) and not starts:
        thinking = None  # The template has turned it off.
    elif thinking:
        is_thinking = prompt_end.endswith(thinking.start)
    return Markup(
        thinking, is_thinking, starts, turns.answer_tail, calls if format_ else None, format_
    )


def effort_variables(source: str, effort: str | None) -> Json:
    """OpenAI's `reasoning_effort`, as the variables that this template reads."""
    if effort is None:
        return {}
    if not (isinstance(effort, str) and effort.isalpha()):
        raise InputError(f"reasoning_effort must be a word such as low, not {effort!r:.60}")
    switches = {"enable_thinking": effort != "none"} if "enable_thinking" in source else {}
    if not switches and "thinking is defined" in source:  # DeepSeek's name for it
        switches = {"thinking": effort != "none"}
    return switches | ({} if effort == "none" else {"reasoning_effort": effort})
