"""Gemma 4's format: an object with bare keys, whose strings stand between two tokens."""

from ggplug.chat.tool_formats.description import NAME, CallFormat, Opening, Syntax

SIGN = "<|tool_call>call:"

_START, _END = "<|tool_call>", "<tool_call|>"
FORMAT = CallFormat(
    (Opening(SIGN + NAME, _START, follows_text=True),),
    next=_END + SIGN + NAME,
    last=_END,
    # Its template writes null as None.
    syntax=Syntax(('<|"|>',), has_escapes=False, has_bare_keys=True, has_python_words=True),
)
