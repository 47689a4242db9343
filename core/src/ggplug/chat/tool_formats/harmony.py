"""gpt-oss's format. The model writes calls in more ways than its template does."""

from ggplug.chat.tool_formats.description import NAME, CallFormat, Opening

SIGN = "<|channel|>final<|message|>"
NEW_MESSAGE = "<|end|><|start|>assistant"

_RECIPIENT = f"to=functions.{NAME}"
_ADDRESSES = {
    "to=": f"{_RECIPIENT}<|channel|>commentary",
    "<|channel|>commentary to=": f"<|channel|>commentary {_RECIPIENT}",
    "<|channel|>analysis to=": f"<|channel|>analysis {_RECIPIENT}",
}
_TYPES = ("", " json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json")


def _openings(trigger: str, address: str, kind: str) -> tuple[Opening, Opening]:
    text = f"{address}{kind}<|message|>"
    space = " " * text.startswith("to=")
    return Opening(text, trigger), Opening(NEW_MESSAGE + space + text, "<|end|>", True)


FORMAT = CallFormat(
    tuple(
        opening
        for trigger, address in _ADDRESSES.items()
        for kind in _TYPES
        for opening in _openings(trigger, address, kind)
    ),
    next=None,
    last="",
    text_starts=("<|channel|>commentary<|message|>",),
)
