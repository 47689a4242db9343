"""Checks a model's head and its draft model, and what the devices can do for them."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggplug.engine.fitting import step_graph
from ggplug.engine.settings import Settings
from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.graph import ops
from ggplug.models import Checkpoint, StepGraph, open_checkpoint
from ggplug.models.kit.step import PAGE_SIZE
from ggplug.scheduler.machine import Machine
from ggplug.tokenizer.vocabulary import TokenType, per_token

_TOKENS = "tokenizer.ggml.tokens"

log = logging.getLogger("ggplug")


class Drafters(NamedTuple):
    """The files that a model drafts with. `head` may be its own."""

    head: GgufFile | None = None
    draft: GgufFile | None = None
    is_head_required: bool = False


def with_head(file: GgufFile, drafters: Drafters, settings: Settings) -> Checkpoint:
    """A head that nobody asked for is never the reason that a model is refused."""
    model = open_checkpoint(file)
    if not drafters.head:
        return model
    try:
        headed = open_checkpoint(file, drafters.head)
        if drafters.head is not file:
            require_same_vocabulary(file, drafters.head)
        step_graph(headed, settings, PAGE_SIZE)
    except (ModelError, InputError) as error:
        step_graph(model, settings, PAGE_SIZE)  # Raises if the fault is the model's own.
        cause = f"the prediction head in {drafters.head.paths[0].name} cannot be used: {error}"
        if drafters.is_head_required:
            raise ModelError(cause) from None
        log.warning("%s", cause)
        return model
    return headed


def draft_settings(settings: Settings) -> Settings:
    """The placement that the user gave is the model's, and says nothing of the draft's."""
    return replace(
        settings,
        device=settings.draft_device or settings.device,
        gpu_layers=settings.draft_gpu_layers,
        tensor_split=None,
        override_tensor=None,
        cpu_moe=False,
        n_cpu_moe=None,
        stream_from=0,
    )


def cannot_go_back(step: StepGraph, machine: Machine) -> str | None:
    """Why the model's recurrent state would have to leave a device if it drafted, if it would."""
    for node in step.graph.nodes:
        if not isinstance(node.op, ops.CausalConv | ops.GatedDelta | ops.SelectiveScan):
            continue
        plain = replace(node, op=replace(node.op, token_slots=None))
        for name, device in machine.devices(()).items():
            if (refusal := device.offer(node).refusal) and device.offer(plain):
                return f"{name} cannot undo a draft, since {refusal}"
    return None


def require_same_vocabulary(model: GgufFile, draft: GgufFile) -> None:
    """Sizes may differ by padding, and control tokens by the model's version."""
    ours, theirs = (_ordinary_tokens(file) for file in (model, draft))
    names = f"the draft {draft.paths[0].name} and the model {model.paths[0].name}"
    if ours is None or theirs is None:
        sizes = [file.weights.get("token_embd.weight") for file in (draft, model)]
        rows = [size.row_count for size in sizes if size]
        if len(set(rows)) > 1:
            raise ModelError(f"{names} have vocabularies of {rows[0]:,} and {rows[1]:,} tokens")
    elif ours != theirs:
        token = min(id for id, _ in ours.items() ^ theirs.items())
        raise ModelError(
            f"{names} have different vocabularies: token {token:,} is {theirs.get(token)!r:.40} in "
            f"one and {ours.get(token)!r:.40} in the other; choose a draft of the model's family"
        )


def _ordinary_tokens(file: GgufFile) -> dict[int, str] | None:
    if _TOKENS not in file.metadata:
        return None
    tokens = file.metadata.strings(_TOKENS)
    types = per_token(file.metadata, "token_type", len(tokens), TokenType.NORMAL)
    return {id: tokens[id] for id in np.flatnonzero(types == TokenType.NORMAL).tolist()}
