"""What a chat template does with each part of a message, found by rendering samples."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ggplug.chat.probes import (
    ANSWER,
    DESCRIPTION,
    IDS,
    KEYS,
    NAMES,
    THOUGHT,
    TOOLS,
    USER,
    Json,
    Render,
    calling,
)

# Where templates look for a turn's reasoning. The last is a part of its content.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "content")

_ARGUMENTS = {KEYS[0]: "text"}
_ANSWER: Json = {"role": "assistant", "content": ANSWER}


class CallForm(NamedTuple):
    """The form in which a template takes a message's calls."""

    has_json_text: bool
    """Whether the arguments are a string of JSON, rather than a mapping."""
    no_text: str | None
    """The content of a message that has only calls."""
    is_named_by_id: bool
    """Whether it writes only the id, which is then to be `functions.NAME:NUMBER`, as Kimi's."""
    wants_short_ids: bool
    takes_several: bool


def with_reasoning(message: Json, key: str, reasoning: str) -> dict[str, Any]:
    if key != "content":
        return {**message, key: reasoning}
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**message, "content": [{"type": "thinking", "thinking": reasoning}, *parts]}


def with_parts(message: Json) -> dict[str, Any]:
    if not isinstance(text := message.get("content"), str):
        return dict(message)
    return {**message, "content": [{"type": "text", "text": text}]}


class Traits:
    def __init__(self, render: Render) -> None:
        self._render = render

    @cached_property
    def reads_parts(self) -> bool:
        """Most templates want a string, and given a list of parts fail, drop it or print it."""
        prompt = self._tried(_user([{"type": "text", "text": "probe", "whole": "list"}]))
        return "probe" in prompt and not re.search(r"whole\W+list", prompt)

    @cached_property
    def needs_parts(self) -> bool:
        """SmolVLM's reads a string as a list of parts, and so drops it."""

        def shows(message: Json) -> bool:
            return USER["content"] in (self._render(_chat([message])) or "")

        return not shows(USER) and shows(with_parts(USER))

    @cached_property
    def drops_user(self) -> bool:
        return self._ignores(lambda text: [_user(text)])

    @cached_property
    def drops_system(self) -> bool:
        return self._ignores(lambda text: [_system(text), USER])

    @cached_property
    def takes_later_system(self) -> bool:
        prompt = self._tried(_system("AFirstRule"), USER, _ANSWER, _system("ALaterRule"), USER)
        return "AFirstRule" in prompt and "ALaterRule" in prompt

    @cached_property
    def wants_turns(self) -> bool:
        """Whether it refuses a user's message unless the assistant has answered the last."""
        return bool(self._tried(USER)) and not self._tried(USER, USER)

    @cached_property
    def reasoning_key(self) -> str | None:
        for key in REASONING_KEYS:
            prompt = self._tried(USER, with_reasoning(_ANSWER, key, THOUGHT))
            if re.search(f"(?<!['\"]){THOUGHT}", prompt):  # If quoted, it is in a printed list.
                return key
        return None

    @cached_property
    def needs_reasoning(self) -> bool:
        """Whether it refuses an assistant's message that has none."""
        return bool(self.reasoning_key) and not self._tried(USER, _ANSWER)

    @cached_property
    def shows_tools(self) -> bool:
        return DESCRIPTION in self._tried(USER, tools=TOOLS)

    @cached_property
    def needs_whole_tools(self) -> bool:
        """Whether it fails on a tool without a description or parameters."""
        return not self._tried(USER, tools=[{"type": "function", "function": {"name": NAMES[0]}}])

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if it leaves calls out."""
        for no_text in ("", None):
            for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS)):
                turn = self._called(calling([arguments], no_text))
                # A template that wants a string prints a mapping as Python does.
                if KEYS[0] not in turn or str(_ARGUMENTS) in turn:
                    continue
                return CallForm(
                    isinstance(arguments, str),
                    no_text,
                    IDS[0] in turn and NAMES[0] not in turn,
                    not self._called(calling([arguments], no_text, ["a_longer_id_than_nine"])),
                    self._called(calling([arguments] * 2, no_text)).count(KEYS[0]) > 1,
                )
        return None

    def _called(self, message: Json) -> str:
        message = {**message, "reasoning_content": ""} if self.needs_reasoning else message
        return self._tried(USER, message, tools=TOOLS).rpartition(USER["content"])[2]

    def _ignores(self, messages: Callable[[str], Sequence[Json]]) -> bool:
        first, second = (self._rendered(messages(text)) for text in ("One", "Another text"))
        return first is not None and first == second

    def _tried(self, *messages: Json, **variables: Any) -> str:
        return self._rendered(messages, **variables) or ""

    def _rendered(self, messages: Sequence[Json], **variables: Any) -> str | None:
        own = [*map(with_parts, messages)] if self.needs_parts else messages
        return self._render(_chat(own) | variables)


def _chat(messages: Sequence[Json]) -> dict[str, Any]:
    return {"messages": list(messages), "add_generation_prompt": False}


def _user(content: Any) -> Json:
    return {"role": "user", "content": content}


def _system(content: str) -> Json:
    return {"role": "system", "content": content}
