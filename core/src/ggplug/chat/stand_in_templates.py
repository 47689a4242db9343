"""Fallback chat templates for a file that has none, chosen by the tokens in its vocabulary."""

from ggplug.errors import InputError
from ggplug.tokenizer.tokenizer import Tokenizer


def _turns(before: str, between: str, after: str, assistant: str = "assistant") -> str:
    role = f"('{assistant}' if message.role == 'assistant' else message.role)"
    return (
        "{% for message in messages %}"
        f"{{{{ '{before}' + {role} + '{between}' + message.content + '{after}' }}}}"
        "{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ '{before}{assistant}{between}' }}}}{{% endif %}}"
    )


CHATML = _turns("<|im_start|>", "\n", "<|im_end|>\n")
_BY_MARK = {
    "<|im_start|>": ("ChatML", CHATML),
    "<|start_header_id|>": (
        "Llama 3's turns",
        _turns("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"),
    ),
    "<|turn>": ("Gemma 4's turns", _turns("<|turn>", "\n", "<turn|>\n", "model")),
    "<start_of_turn>": (
        "Gemma's turns",
        _turns("<start_of_turn>", "\n", "<end_of_turn>\n", "model"),
    ),
}
_TRANSCRIPT = ("a plain transcript", _turns("", ":\n", "\n\n"))


def stand_in(tokenizer: Tokenizer) -> tuple[str, str]:
    """A description, and the source."""
    return next((found for mark, found in _BY_MARK.items() if tokenizer.knows(mark)), _TRANSCRIPT)


def named_template(given: str) -> str:
    """Jinja source as it is, or that of a name of llama.cpp's."""
    marks = {"chatml": "<|im_start|>", "llama3": "<|start_header_id|>", "gemma": "<start_of_turn>"}
    if given in marks:
        return _BY_MARK[marks[given]][1]
    if "{{" not in given:
        raise InputError(
            f"--chat-template takes Jinja source or one of {', '.join(marks)}, not {given!r:.60}; "
            "leave it out for the model's own, or use --chat-template-file"
        )
    return given
