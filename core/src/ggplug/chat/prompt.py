"""The ids of a chat's prompt, which may end inside its last message."""

from collections.abc import Sequence

from ggplug.chat.markup import thinking_marks
from ggplug.chat.messages import Json
from ggplug.chat.template import ChatTemplate, check_message, joined_text


def encode_prompt(
    template: ChatTemplate,
    messages: Sequence[Json],
    variables: Json,
    context: int,
    continues: str | None,
) -> list[int]:
    """`continues` is the key of the last message's text, if the reply goes on from that."""
    if not continues or messages[-1]["role"] != "assistant":
        return template.encode(messages, variables, context, continues)
    thinking, text = thinking_marks(template), messages[-1][continues]
    new_turn = messages[:-1], {**variables, "add_generation_prompt": True}, context
    if continues == "content":
        check_message(messages[-1], len(messages))
        text = joined_text(text)
        if not (thinking and (text.lstrip().startswith(thinking.start) or thinking.end in text)):
            return template.encode(messages, variables, context, continues)
        begun = text.lstrip().removeprefix(thinking.start)
    elif template.traits.reasoning_key or not isinstance(text, str):
        return template.encode(messages, variables, context, continues)
    elif not thinking:
        return template.encode(*new_turn)
    else:
        begun = f"\n{text}"
    return template.encode_with_reasoning(*new_turn, (thinking.start, thinking.end), begun)
