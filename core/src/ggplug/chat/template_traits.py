"""What a chat template does with each part of a message, found by rendering samples."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from ggplug.errors import TemplateError

Message = Mapping[str, Any]

# Where templates look for a turn's reasoning. The last is a part of its content.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "content")
TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"

_THOUGHT, _ANSWER = "AProbingThought", "AProbingAnswer"


def with_reasoning(message: Message, key: str, reasoning: str) -> dict[str, Any]:
    if key != "content":
        return {**message, key: reasoning}
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**message, "content": [{"type": "thinking", "thinking": reasoning}, *parts]}


class Traits:
    """`render` gives the prompt for the template's variables."""

    def __init__(self, render: Callable[[Mapping[str, Any]], str]) -> None:
        self._render = render

    @cached_property
    def reads_parts(self) -> bool:
        """Most templates want a string, and given a list of parts fail, drop it or print it."""
        prompt = self._tried(_user([{"type": "text", "text": "probe", "whole": "list"}])) or ""
        return "probe" in prompt and not re.search(r"whole\W+list", prompt)

    @cached_property
    def drops_user(self) -> bool:
        return self._ignores(lambda text: [_user(text)])

    @cached_property
    def drops_system(self) -> bool:
        return self._ignores(lambda text: [{"role": "system", "content": text}, _user("Hello")])

    @cached_property
    def reasoning_key(self) -> str | None:
        return self._reasoned[0]

    @cached_property
    def reasoning_marks(self) -> tuple[str, str] | None:
        """What opens a turn's reasoning, and all that stands between it and the answer."""
        pattern = rf"(.*({TAG}))\s*{_THOUGHT}\s*(\S.*?)\s*{_ANSWER}"
        if not (found := re.match(pattern, self._reasoned[1], re.DOTALL)):
            return None
        before, tag, end = found.groups()
        prompt = (self._tried(_user("Hello"), generating=True) or "").rstrip()
        if prompt and before.startswith(prompt) and before != prompt:
            return before.removeprefix(prompt).strip(), end
        # The generation prompt may open the reasoning itself, and say more after the tag.
        _, opened, rest = prompt.rpartition("Hello")[2].rpartition(tag)
        return (tag + rest if opened and end not in rest else tag), end

    @cached_property
    def _reasoned(self) -> tuple[str | None, str]:
        answer = {"role": "assistant", "content": _ANSWER}
        for key in REASONING_KEYS:
            prompt = self._tried(_user("Hello"), with_reasoning(answer, key, _THOUGHT)) or ""
            if re.search(f"(?<!['\"]){_THOUGHT}", prompt):  # If quoted, it is in a printed list.
                return key, prompt
        return None, ""

    def _ignores(self, messages: Callable[[str], Sequence[Message]]) -> bool:
        first, second = (self._tried(*messages(text)) for text in ("One", "Another text"))
        return first is not None and first == second

    def _tried(self, *messages: Message, generating: bool = False) -> str | None:
        try:
            return self._render({"messages": messages, "add_generation_prompt": generating})
        except TemplateError:
            return None


def _user(content: Any) -> Message:
    return {"role": "user", "content": content}
