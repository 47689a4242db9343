"""A chat's prompt, which may end inside its last message, and what its reply may hold."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.chat.images import Pictures
from ggplug.chat.lazy import LazyText
from ggplug.chat.markup import Markup, effort_variables, reply_markup
from ggplug.chat.messages import Json, allowed_calls, ending, for_template, joined_text
from ggplug.chat.template import ChatTemplate, check_message
from ggplug.errors import InputError

REASONING_FORMATS = ("auto", "deepseek", "deepseek-legacy", "none")
_END_TOKENS = 64  # Enough for any mark of reasoning


def chat_prompt(
    text: LazyText,
    context: int,
    messages: Sequence[Json],
    pictures: Pictures | None = None,
    *,
    tools: Sequence[Json] | None = None,
    tool_choice: str | Json = "auto",
    parallel_tool_calls: bool = True,
    reasoning_effort: str | None = None,
    reasoning_budget: int | None = None,
    reasoning_budget_message: str = "",
    reasoning_format: str = "auto",
    continue_final_message: bool | None = None,
    add_generation_prompt: bool | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Json | None = None,
) -> tuple[list[int], Markup]:
    calls = allowed_calls(tools, tool_choice, parallel_tool_calls)
    template = text.usable_template(chat_template, for_tools=bool(calls))
    messages, key = ending(for_template(messages), continue_final_message, add_generation_prompt)
    if reasoning_format not in REASONING_FORMATS:
        formats = ", ".join(REASONING_FORMATS)
        raise InputError(f"reasoning_format must be one of {formats}, not {reasoning_format!r:.60}")
    if not (reasoning_budget is None or type(reasoning_budget) is int):
        raise InputError(f"reasoning_budget must be a whole number, not {reasoning_budget!r:.60}")
    if "none" in (
        effort := "none" if reasoning_budget == 0 else reasoning_effort,
        reasoning_effort,
    ):
        reasoning_budget = 0  # Many templates have no switch for it.
    variables = chat_template_kwargs or {}
    if isinstance(variables, Mapping):  # The template refuses anything else.
        own: dict[str, Any] = {"tools": tools} if calls else {}
        if key or add_generation_prompt is not None:
            own["add_generation_prompt"] = bool(add_generation_prompt)
        variables = {**variables, **own, **effort_variables(template.source, effort)}
    prompt = _encode(template, messages, variables, context, key, pictures)
    prompt_end = text.tokenizer.decode(
        [token for token in prompt[-_END_TOKENS:] if token >= 0], special=True
    )
    markup = reply_markup(template, prompt_end, calls, messages[-1] if key else None)
    return prompt, markup._replace(
        continues=key,
        reasoning_format=reasoning_format,
        budget=reasoning_budget if (reasoning_budget or 0) >= 0 else None,
        budget_message=reasoning_budget_message,
    )


def _encode(
    template: ChatTemplate,
    messages: Sequence[Json],
    variables: Json,
    context: int,
    continues: str | None,
    pictures: Pictures | None,
) -> list[int]:
    """`continues` is the key of the last message's text, if the reply goes on from that."""
    if not continues or messages[-1]["role"] != "assistant":
        return template.encode(messages, variables, context, continues, pictures)
    thinking, text = template.turns.thinking, messages[-1][continues]
    new_turn = messages[:-1], {**variables, "add_generation_prompt": True}, context
    if continues == "content":
        check_message(messages[-1], len(messages))
        text = joined_text(text)
        if not (thinking and (text.lstrip().startswith(thinking.start) or thinking.end in text)):
            return template.encode(messages, variables, context, continues, pictures)
        begun = text.lstrip().removeprefix(thinking.start)
    elif template.traits.reasoning_key or not isinstance(text, str):
        return template.encode(messages, variables, context, continues, pictures)
    elif not thinking:
        return template.encode(*new_turn, None, pictures)
    else:
        begun = f"\n{text}"
    return template.encode_with_reasoning(*new_turn, thinking, begun, pictures)
