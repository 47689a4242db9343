"""Qwen3-VL: Qwen 3, whose RoPE follows an image's rows and columns.

Its first layers each get further features of the image, from inner layers of the vision tower.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ggplug.backend import hookimpl
from ggplug.graph import Weight
from ggplug.models.families import qwen
from ggplug.models.kit import (
    Architecture,
    Config,
    ConfigRules,
    Conversion,
    Shape,
    Source,
    Spelling,
    Tensors,
    Wanted,
    float_rows,
    read_experts,
    read_tensor,
    section,
    section_keys,
)


def _config_keys(shape: Shape, config: Config) -> dict[str, Any]:
    deep = section(config, "vision_config").get("deepstack_visual_indexes")
    return section_keys(shape, config) | {"n_deepstack_layers": len(deep) if deep else 0}


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    """The published mixtures store each expert as (inputs, outputs)."""
    if not (part := re.fullmatch(r"ffn_(\w+)_exps", wanted.module)):
        return read_tensor(tensors, wanted)
    assert wanted.model.experts
    count, size, width = wanted.shape[0], wanted.model.experts.feed_forward, wanted.model.width
    stored = {"gate_up_proj": (count, width, 2 * size), "down_proj": (count, size, width)}
    if any(tensors.shape(f"{wanted.name}.{name}") != own for name, own in stored.items()):
        return read_tensor(tensors, wanted)
    name = "down_proj" if part[1] == "down" else "gate_up_proj"
    weight = tensors.take(f"{wanted.name}.{name}", stored[name])
    experts = (rows.T for rows in float_rows(weight, weight.shape[1]))
    if name == "gate_up_proj":
        experts = (np.split(both, 2)[part[1] == "up"] for both in experts)
    return Source(weight.name, map(np.ascontiguousarray, experts))


def _mend_ollamas(keys: dict[str, Any], weights: dict[str, Weight]) -> None:
    if isinstance(deep := keys.get("vision.deepstack_visual_indexes"), np.ndarray):
        keys.setdefault("n_deepstack_layers", len(deep))


_OLLAMA = Spelling(
    lacks=("rope.dimension_sections",),
    keys=dict.fromkeys(("rope.mrope_section", "mrope_sections"), "rope.dimension_sections"),
    defaults={"rope.dimension_sections": np.array([24, 20, 20, 0], np.int32)},
    mend=_mend_ollamas,
)


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    _, qwen3, qwen3moe = qwen.ggplug_architectures()
    rules = ConfigRules({"head_dim": 128, "rope_theta": 5e5}, {"norm_topk_prob": (True,)})
    dense = replace(
        qwen3,
        models="Qwen3-VL",
        features="RoPE on three axes, and an image's features in several layers",
        tiny=replace(qwen3.tiny, architecture="qwen3vl"),
        keys=section_keys,
        spellings=(_OLLAMA,),
        conversion=Conversion(classes={"Qwen3VL": rules}, keys=_config_keys),
        image_token="<|image_pad|>",
    )
    sparse = replace(
        dense,
        graph=qwen3moe.graph,
        models="Qwen3-VL-30B-A3B and larger",
        features="The same, with experts",
        tiny=replace(qwen3moe.tiny, architecture="qwen3vlmoe"),
        conversion=Conversion(
            classes={"Qwen3VLMoe": rules},
            sizes=lambda config: {"experts": read_experts(config)},
            keys=_config_keys,
            read=_read,
            reorder=lambda model, module, a, b: (a, b),
        ),
    )
    return [dense, sparse]
