"""Sample turns that a template renders, and the marks that it puts around reasoning and answers."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from statistics import mode
from typing import Any, NamedTuple

from ggplug.chat.tool_formats import harmony

Json = Mapping[str, Any]
Render = Callable[[Json], str | None]
"""Gives the prompt for a template's variables, or None if the template fails."""

QUESTION, THOUGHT, ANSWER, RESULT = (
    f"AProbing{word}" for word in ("Question", "Thought", "Answer", "Result")
)
DESCRIPTION = "AProbingDescription"
NAMES, KEYS = ("probe_alpha", "probe_omega"), ("key_alpha", "key_omega")
IDS = ("idOfAlpha", "idOfOmega")  # Mistral's templates want nine characters.
TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
USER: Json = {"role": "user", "content": QUESTION}

_LONGEST_END = 60  # Of the marks that end a turn
_ATOM = re.compile(r'<[^<>\s"=\ue000-\ue002]*>?|\[[A-Z_/]+\]|\w+|.', re.DOTALL)
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key"} for key in KEYS},
    "required": [],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS},
    }
    for name in NAMES
]


class Thinking(NamedTuple):
    """A reply may open with `start`, reasoning and `end`."""

    start: str
    end: str


# Reasoning in channels, keyed by the marker that identifies a template that uses it.
_CHANNELS = {
    "<|channel>": Thinking("<|channel>thought", "<channel|>"),  # Gemma 4
    harmony.SIGN: Thinking("<|channel|>analysis<|message|>", harmony.NEW_MESSAGE),
}
# Tags that close reasoning, each with the way to spell the tag that opens it.
_WORD = r"[\w:]*(?i:think|thought|reasoning)[\w:]*"
_CLOSING_TAGS = {
    rf"</({_WORD})>": "<{}>",
    rf"\[/({_WORD})\]": "[{}]",
    rf"<\|END_({_WORD})\|>": "<|START_{}|>",
}


def atoms(text: str) -> list[str]:
    """Its tags, its words and its other characters. Differences are never cut inside one."""
    return _ATOM.findall(text)


def common_start(one: str, other: str) -> str:
    return "".join(_agreeing(atoms(one), atoms(other)))


def common_end(one: str, other: str) -> str:
    return "".join(_agreeing(atoms(one)[::-1], atoms(other)[::-1])[::-1])


def _agreeing(one: list[str], other: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [atom for atom, _ in pairs]


def calling(arguments: Sequence[Any], text: str | None = "", ids: Sequence[str] = IDS) -> Json:
    """An assistant's message with a call for each of the arguments."""
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": own}}
        for id_, name, own in zip(ids, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}


class Turns:
    """`until_stop` cuts a text where a reply would end."""

    def __init__(self, source: str, render: Render, until_stop: Callable[[str], str]) -> None:
        self._source, self._render, self.until_stop = source, render, until_stop

    def calls(self, arguments: Sequence[Json], text: str = "") -> str | None:
        turn = self._turn(calling(arguments, text), tools=TOOLS)
        return turn and turn.removesuffix(self._epilogue)

    @cached_property
    def thinking(self) -> Thinking | None:
        """Its `end` leaves out what opens an answer, since calls may follow instead."""
        if not (marks := self._marks):
            return None
        return Thinking(marks.start, marks.end.removesuffix(self.answer_start).strip() or marks.end)

    @cached_property
    def answer_start(self) -> str:
        """What the model writes before an answer's text."""
        lead, found, _ = self._answer.partition(ANSWER)
        return self.opened(lead) if found else ""

    @cached_property
    def answer_tail(self) -> str:
        """What the template writes after it, up to the end of the reply."""
        return self.until_stop(self._answer.partition(ANSWER)[2]).strip()

    def opened(self, lead: str) -> str:
        """The start of a turn, without what the prompt has written and without empty reasoning."""
        marks, prompt = self._marks or (), self._prompt
        for mark in reversed(marks):
            prompt = prompt.removesuffix(mark).rstrip()
        pieces = atoms(prompt or common_start(self._prompt, lead))
        ends = ("".join(pieces[first:]) for first in range(len(pieces)))
        if not (written := next((end for end in ends if end in lead), None)) and prompt:
            return ""
        lead = lead.partition(written)[2] if written else lead
        for mark in marks:
            lead = lead.rpartition(mark)[2]
        return lead.lstrip()

    def closed(self, tail: str) -> tuple[str, str]:
        """What ends a turn's calls, and what then ends any turn, unless the model stops first."""
        tail = self.until_stop(tail).strip()
        ending = common_end(tail, self.answer_tail)
        # An answer may end in a bracket of its own.
        return (tail.removesuffix(ending).rstrip(), ending) if "<" in ending else (tail, "")

    @cached_property
    def _marks(self) -> Thinking | None:
        """The marks that the template writes around reasoning, or else those that it looks for."""
        for sign, thinking in _CHANNELS.items():
            if sign in self._source:
                return thinking
        if written := self._written_marks():
            return written
        closings = [
            Thinking(opening.format(found[1]), found[0])
            for pattern, opening in _CLOSING_TAGS.items()
            for found in re.finditer(pattern, self._source)
        ]
        if closings:
            return mode(closings)
        # A template may only open the reasoning, and leave the rest to the model.
        opened = re.search(f"<({_WORD})>", self._source)
        return Thinking(opened[0], f"</{opened[1]}>") if opened else None

    def _written_marks(self) -> Thinking | None:
        turn = self._turn({"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT})
        pattern = rf"(.*({TAG}))\s*{THOUGHT}\s*(\S.*?)\s*{ANSWER}"
        if not (found := re.match(pattern, turn or "", re.DOTALL)):
            return None
        (before, tag, end), prompt = found.groups(), self._prompt
        if prompt and before.startswith(prompt) and before != prompt:
            return Thinking(before.removeprefix(prompt).strip(), end)
        # The generation prompt may open the reasoning itself, and say more after the tag.
        _, opened, rest = prompt.rpartition(tag)
        if end.endswith(tag) and "<" in before[: -len(tag)]:  # Such a tag ends any part's header.
            tag = before[before.rindex("<", 0, -len(tag)) :]
        return Thinking(tag + rest if opened and end not in rest else tag, end)

    @cached_property
    def _prompt(self) -> str:
        return (self._turn() or "").rstrip()

    @cached_property
    def _answer(self) -> str:
        turn = self._turn({"role": "assistant", "content": ANSWER}) or ""
        return turn.removesuffix(self._epilogue) if len(turn) > _LONGEST_END else turn

    @cached_property
    def _epilogue(self) -> str:
        """Cohere's templates add a turn to every conversation."""
        closed = self._render({"messages": [USER], "add_generation_prompt": False}) or ""
        pieces = atoms(closed.rpartition(QUESTION)[2])
        return "".join(pieces[1:]) if sum(map(len, pieces[1:])) > _LONGEST_END else ""

    def _turn(self, *reply: Json, **variables: Any) -> str | None:
        """All after the question. Without a reply, that is the generation prompt."""
        variables |= {"messages": [USER, *reply], "add_generation_prompt": not reply}
        prompt = self._render(variables)
        return prompt.rpartition(QUESTION)[2] if prompt and QUESTION in prompt else None
