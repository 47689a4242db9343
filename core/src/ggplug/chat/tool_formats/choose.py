"""Finds the format of a template's calls."""

import json

from ggplug.chat.markup import Markup
from ggplug.chat.messages import Calls, Tool
from ggplug.chat.parser import ReplyParser
from ggplug.chat.probes import KEYS, NAMES, Turns
from ggplug.chat.tool_formats import gemma4, harmony, llama3
from ggplug.chat.tool_formats.derive import derive
from ggplug.chat.tool_formats.description import CallFormat

_SAMPLE = {KEYS[0]: "Two words", KEYS[1]: {"list": [1.5, "text"], "flag": True}}


def call_format(source: str, turns: Turns) -> CallFormat | None:
    for known in (harmony, gemma4):
        if known.SIGN in source:
            described: CallFormat = known.FORMAT
            return described
    if not ((format_ := derive(turns)) and _reads_back(format_, turns)):
        return None
    is_llama3 = format_.openings[0].text == llama3.WRITTEN
    return format_._replace(openings=llama3.OPENINGS) if is_llama3 else format_


def _reads_back(format_: CallFormat, turns: Turns) -> bool:
    """A template may be stranger than the samples that its format was derived from showed."""
    tool = Tool(
        NAMES[0], {"properties": {KEYS[0]: {"type": "string"}, KEYS[1]: {"type": "object"}}}
    )
    starts = (turns.answer_start,) if turns.answer_start else ()
    parser = ReplyParser(Markup(None, False, starts, "", Calls((tool,), NAMES[:1]), format_))
    lead, name, rest = (turns.calls([_SAMPLE]) or "").partition(NAMES[0])
    deltas = parser.push(turns.opened(lead) + name + rest, is_last=True)
    try:
        return bool(json.loads("".join(delta.arguments for delta in deltas)) == _SAMPLE)
    except ValueError:
        return False
