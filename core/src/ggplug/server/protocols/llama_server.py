"""The routes that llama-server has in formats of its own."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from importlib.metadata import version
from operator import getitem
from typing import Any

from pydantic import Field

from ggplug.api.model import Model
from ggplug.api.reply import Reply
from ggplug.chat.deltas import Delta
from ggplug.server.errors import Refusal
from ggplug.server.protocols.exchange import Exchange, Json, event, logprob_entries, timings
from ggplug.server.protocols.openai_chat import ChatCompletion
from ggplug.server.protocols.openai_completions import Prompts, mixed_ids
from ggplug.server.protocols.request import AdapterScales, Body, Strict
from ggplug.server.served import Served


class Completion(Prompts):
    n_probs: int = 0
    return_tokens: bool = False
    n_indent: int = 0
    t_max_predict_ms: float = 0
    response_fields: list[str] = Field([], max_length=256, fail_fast=True)

    def logprob_count(self) -> int | None:
        return self.n_probs or None

    def options(self, served: Served, client: str) -> Json:
        """Editors ask for no tokens to have their prompt cached, which takes a step."""
        return super().options(served, client) | ({"max_tokens": 1} if self.max_tokens == 0 else {})

    async def whole(self, exchange: Exchange) -> Json | list[Json]:
        results = []
        for index, reply in enumerate(exchange.replies):
            text = "".join([delta.text async for delta in self._deltas(exchange, reply)])
            own = {"content": text, "tokens": reply.tokens if self.return_tokens else []}
            own |= self._probabilities(reply.logprobs)
            results.append(self._chosen(self._result(exchange, index) | own))
        return results if results[1:] else results[0]

    async def events(self, exchange: Exchange) -> AsyncIterator[str]:
        for index, reply in enumerate(exchange.replies):
            sent = 0
            async for delta in self._deltas(exchange, reply):
                tokens = reply.tokens[sent:]
                sent += len(tokens)
                fields = {"index": index, "content": delta.text, "tokens": tokens, "stop": False}
                yield event(fields | self._probabilities([delta.logprob] if delta.logprob else []))
            rest = {"content": "", "tokens": reply.tokens[sent:]}
            yield event(self._chosen(self._result(exchange, index) | rest))

    async def _deltas(self, exchange: Exchange, reply: Reply) -> AsyncIterator[Delta]:
        """They end before a line with too little indentation, or after one that ends too late."""
        outdent = re.compile(rf"\n[ \t]{{0,{min(max(self.n_indent - 1, 0), 999)}}}(?=\S)")
        async for delta in exchange.deltas(reply):
            start = len(reply.text) - len(delta.text)
            found = self.n_indent > 0 and outdent.search(reply.text, max(start - self.n_indent, 0))
            is_late = 0 < self.t_max_predict_ms < 1e3 * reply.generation_seconds
            if self.max_tokens != 0:
                yield replace(delta, text=reply.text[start : found.end()]) if found else delta
            if found or (is_late and "\n" in delta.text):
                reply.close()

    def _chosen(self, result: Json) -> Json:
        """`response_fields` are paths with slashes. Those that lead nowhere are left out."""
        chosen = {}
        for path in self.response_fields:
            with suppress(KeyError, TypeError):
                chosen[path] = reduce(getitem, path.split("/"), result)
        return chosen if self.response_fields else result

    def _probabilities(self, logprobs: Any) -> Json:
        entries = logprob_entries(logprobs, with_ids=True)
        return {"completion_probabilities": entries} if self.n_probs else {}

    def _result(self, exchange: Exchange, index: int) -> Json:
        served, reply = exchange.served, exchange.replies[index]
        is_cut = reply.finish_reason in ("length", None)
        length = reply.prompt_tokens + reply.completion_tokens
        settings = served.model.sampling | self.options(served, exchange.client)
        return {
            "index": index,
            "stop": True,
            "model": served.name,
            "prompt": served.model.detokenize(reply.prompt, special=True),
            "generation_settings": _settings(settings, served.model),
            "stop_type": "limit" if is_cut else "word" if reply.stop_string else "eos",
            "stopping_word": reply.stop_string or "",
            "truncated": is_cut and length >= served.model.context,
            "tokens_predicted": reply.completion_tokens,
            "tokens_evaluated": reply.prompt_tokens,
            "tokens_cached": reply.cached_tokens,
            "timings": timings(reply),
        }


class _File(Strict):
    text: str
    filename: str = "file"


class Infill(Completion):
    """Here `prompt` is the start of the middle."""

    prompt: str = ""
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[_File] = Field([], max_length=4096, fail_fast=True)

    def maker(self, model: Model, prompt: Any) -> Callable[..., Reply]:
        files: dict[str, str] = {}
        for chunk in self.input_extra:  # Editors send several pieces of one file.
            files[chunk.filename] = files.get(chunk.filename, "") + chunk.text
        texts = self.input_prefix, self.input_suffix
        return partial(model.infill, *texts, begun=prompt, files=files)


class Tokenize(Body):
    content: str | list[Any] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    tokens: list[int] = Field([], fail_fast=True)


def tokenize(body: Tokenize, served: Served, client: str) -> Json:
    parts = [body.content] if isinstance(body.content, str) else body.content
    ids = mixed_ids(served.model, parts, body.add_special, body.parse_special)
    if not all(type(token) is int for token in ids):
        raise Refusal("content must be a text, or a list of texts and ids", param="content")
    if not body.with_pieces:
        return {"tokens": ids}
    return {"tokens": [{"id": id_, "piece": _piece(served.model.piece(id_))} for id_ in ids]}


def detokenize(body: Detokenize, served: Served, client: str) -> Json:
    return {"content": served.model.detokenize(body.tokens, special=True)}


def apply_template(body: ChatCompletion, served: Served, client: str) -> Json:
    """Without the BOS token, which `/completion` adds."""
    ids, bos = body.prompt_ids(served, client), served.model.tokenize("")
    return {"prompt": served.model.detokenize(ids[len(bos) :], special=True)}


class _Adapters(Body):
    lora: AdapterScales = Field([])


def set_adapters(data: bytearray, served: Served, client: str) -> None:
    scales = {own.id: own.scale for own in _Adapters.parse(b'{"lora":' + data + b"}").lora}
    served.model.complete([0], max_tokens=0, lora=scales)  # It checks them.
    served.scales[client] = scales


def adapters(served: Served, client: str) -> list[Json]:
    own = served.scales.get(client)
    return [
        {"id": index, "path": name, "scale": scale if own is None else own.get(index, 0.0)}
        for index, (name, scale) in enumerate(served.model.adapters)
    ]


def props(served: Served) -> Json:
    model = served.model
    settings = _settings(model.sampling | dict(served.defaults), model)
    own_template = model.chat_template if "chat" in model.abilities else ""
    return {
        "default_generation_settings": {"n_ctx": model.context, "params": settings},
        "total_slots": served.slots,
        "model_alias": served.name,
        "model_path": served.name,  # Clients show it, and need not learn this machine's folders.
        "chat_template": served.chat_defaults.get("chat_template") or own_template,
        "modalities": {"vision": served.sees, "audio": False},
        "build_info": _build_info(),
        "is_sleeping": False,
    }


def router_props(most_loaded: int, autoload: bool) -> Json:
    """Those of a server of several models, when none is named."""
    return {
        "role": "router",
        "max_instances": most_loaded,
        "models_autoload": autoload,
        "default_generation_settings": {"n_ctx": 0, "params": {}},
        "build_info": _build_info(),
    }


def _build_info() -> str:
    return f"ggplug {version('ggplug-core')}"


def _settings(options: Json, model: Model) -> Json:
    limit, seed = options.get("max_tokens", -1), options.get("seed")
    shown = {name: options[name] for name in model.sampling} | {"stop": options.get("stop", [])}
    return shown | {"n_predict": limit, "max_tokens": limit, "seed": -1 if seed is None else seed}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
