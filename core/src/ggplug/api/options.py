"""The keyword arguments of `chat` and `complete`, and the errors for those of other libraries."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ggplug.engine.sampling import LogitsProcessor
from ggplug.errors import InputError

Json = Mapping[str, Any]
Scales = Mapping[int, float]


class ReplyOptions(TypedDict, total=False):
    """What ends or shapes a reply, then the fields of `Sampling`."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    json_schema: Json | None
    grammar: str | None
    regex: str | None
    ignore_eos: bool
    prompt_logprobs: bool
    cache_salt: str | None
    cache_prompt: bool
    lora: Scales | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    top_n_sigma: float
    xtc_probability: float
    xtc_threshold: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    samplers: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    logits_processors: Sequence[LogitsProcessor] | None
    seed: int | None
    logprobs: int | None


class PromptOptions(TypedDict, total=False):
    """What shapes a chat's prompt."""

    tools: Sequence[Json] | None
    tool_choice: str | Json
    parallel_tool_calls: bool
    reasoning_effort: str | None
    reasoning_budget: int | None
    reasoning_budget_message: str
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"]
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    chat_template: str | None
    chat_template_kwargs: Json | None


class ChatOptions(ReplyOptions, PromptOptions, total=False):
    pass


# Arguments of llama-cpp-python, OpenAI's client and transformers, with what to do here.
_ADVICE = {
    "stream": "every reply streams: iterate over it, or call its read()",
    "n": "call it once for each reply; they share the prompt's pages",
    "echo": "use prompt_logprobs",
    "suffix": "use infill",
    "response_format": "use json_schema",
    "top_logprobs": "use logprobs, which takes the number",
    "logits_processor": "use logits_processors",
    "repetition_penalty": "use repeat_penalty",
    "do_sample": "use temperature=0 for greedy decoding",
    "functions": "use tools",
    "model": "a model has only itself to ask; leave it out",
    "n_ctx": "use context",
    "n_gpu_layers": "use gpu_layers",
    "n_threads": "use threads",
    "n_seq_max": "use sequences",
    "type_k": "use cache_type_k",
    "type_v": "use cache_type_v",
    "model_path": "use path",
    "repo_id": "use hf",
    "main_gpu": "use device",
    "verbose": "use progress",
    "draft_model": "use draft",
    "lora_path": "use lora",
    "embedding": "an embedding model needs no switch; for another, use pooling",
    "pooling_type": "use pooling",
    "chat_format": "give chat_template to chat",
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens", "n_predict"), "use max_tokens"),
    **dict.fromkeys(("n_batch", "n_ubatch"), "use micro_batch"),
    **dict.fromkeys(("use_mmap", "use_mlock"), "use load_mode"),
    **dict.fromkeys(("flash_attn", "logits_all"), "leave it out"),
}


def require_known(function: str, given: Collection[str], known: Collection[str]) -> None:
    if not (unknown := [name for name in given if name not in known]):
        return
    from difflib import get_close_matches

    def advice(name: str) -> str:
        close = get_close_matches(name, known, 1, cutoff=0.75)
        fallback = f"use {close[0]}" if close else f"it takes {', '.join(known)}"
        return _ADVICE.get(name, fallback)

    raise InputError(
        ". ".join(f"{function} has no argument {name!r:.60}; {advice(name)}" for name in unknown)
    )
