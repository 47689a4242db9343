"""Finds each GGUF tensor in a `transformers` checkpoint."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggplug.errors import ModelError
from ggplug.graph import Array, DType, Weight
from ggplug.models.kit.shape import Shape

# A module's or a tensor's name in GGUF -> in transformers.
_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_exps": "mlp.experts",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
}
SHARED_EXPERTS = {
    f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")
}
"""DeepSeek's names for them, for `Conversion.names`."""
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_HEAD = "mtp."
_TEXT_PART = r"(?:language|text)_model\."
_CHUNK_ROWS = 512


@dataclass(frozen=True)
class Source:
    """A tensor's rows, in runs that are read on demand: floats, or blocks of the type `stored`."""

    name: str
    chunks: Iterator[Array]
    stored: DType | None = None


@dataclass(frozen=True)
class Wanted:
    """A tensor of the GGUF file. `name` is the checkpoint's for it, or for all of its experts."""

    model: Shape
    module: str
    """As in GGUF, such as `attn_q`."""
    name: str
    shape: tuple[int, ...]


def wanted_tensor(
    model: Shape, tensor: str, shape: tuple[int, ...], own_names: Mapping[str, str]
) -> Wanted:
    module, name = checkpoint_name(tensor, own_names)
    if not name:
        raise ModelError(f"the names in {model.architecture}'s Conversion lack {module}")
    return Wanted(model, module, name, shape)


def checkpoint_name(tensor: str, own_names: Mapping[str, str]) -> tuple[str, str | None]:
    """A GGUF tensor's module, and its name in transformers if that is known."""
    layer = re.match(r"blk\.(\d+)\.", tensor)
    prefix = f"model.layers.{layer[1]}." if layer else "model."
    tensor, names = tensor.removeprefix(layer[0] if layer else ""), {**_NAMES, **own_names}
    module, _, kind = tensor.partition(".")
    if module == "output":
        return module, _OUTPUT
    if tensor in names:
        return module, prefix + names[tensor]
    if module.endswith("_exps"):
        return module, prefix + names["ffn_exps"]
    return module, f"{prefix}{names[module]}.{kind}" if module in names else None


class Tensors:
    """The text model in a folder. Each tensor is checked as it is taken."""

    def __init__(self, folder: Path, rename: Callable[[str], str] = str) -> None:
        from ggplug.formats.safetensors_reader import read_safetensors

        self._folder = folder
        stored = read_safetensors(folder)
        self._weights = _text_model({rename(name): weight for name, weight in stored.items()})
        self._taken: set[str] = set()

    def has_own_output(self) -> bool:
        """Some tied models store the output matrix too. If it differs, it is what they use."""
        output, embedding = self._weights.get(_OUTPUT), self._weights.get(_EMBEDDING)
        if not (output and embedding):
            return False
        if output.shape != embedding.shape or not output.shape:
            return True
        pair = (float_rows(self.take(name, output.shape)) for name in (_OUTPUT, _EMBEDDING))
        return not all(map(np.array_equal, *pair))

    def has(self, name: str) -> bool:
        return name in self._weights

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty for a tensor that it lacks."""
        return self._weights[name].shape if self.has(name) else ()

    def untaken(self) -> list[str]:
        """Less RoPE's frequencies, which the settings give, and a head, which changes no text."""
        names = (name for name in self._weights.keys() - self._taken if not name.startswith(_HEAD))
        return sorted(name for name in names if not name.endswith("rotary_emb.inv_freq"))

    def take(self, name: str, size: tuple[int, ...], *, packed: bool = False) -> Weight:
        """A tensor of that size, which holds floats, or bytes if `packed`."""
        from ggplug.formats.safetensors_reader import BYTES

        if name not in self._weights:
            raise ModelError(f"{self._folder} lacks the tensor {name}")
        weight = self._weights[name]
        if (weight.dtype is BYTES) != packed:
            wanted = "bytes" if packed else "floats"
            raise ModelError(f"{self._folder}: the tensor {weight.name} must hold {wanted}")
        if weight.shape != size:
            raise ModelError(
                f"{self._folder}: the tensor {weight.name} has the shape {weight.shape}, "
                f"but config.json implies {size}"
            )
        self._taken.add(name)
        return weight


def read_tensor(tensors: Tensors, wanted: Wanted) -> Source:
    """The tensor as the checkpoint has it."""
    expert = re.fullmatch(r"ffn_(\w+)_exps", wanted.module)
    if expert and len(wanted.shape) == 3:
        return _experts(tensors, f"{wanted.name}.", expert[1], wanted.shape)
    weight = tensors.take(wanted.name, wanted.shape)
    return Source(weight.name, float_rows(weight))


def read_with_norms_from_zero(tensors: Tensors, wanted: Wanted) -> Source:
    """For models to whose norms transformers adds 1 as it runs them. GGUF stores the sum."""
    source = read_tensor(tensors, wanted)
    if wanted.name.endswith("norm.weight"):
        return Source(source.name, (rows + 1 for rows in source.chunks))
    return source


def read_with_paired_heads(tensors: Tensors, wanted: Wanted) -> Source:
    """For files whose RoPE is `interleaved`: the rows of Q and K are reordered, as in Llama's."""
    if wanted.module not in ("attn_q", "attn_k"):
        return read_tensor(tensors, wanted)
    weight = tensors.take(wanted.name, wanted.shape)
    return Source(weight.name, map(paired, float_rows(weight, wanted.model.head_size)))


def is_head_layer(shape: Shape, name: str) -> bool:
    """For `Conversion.is_unread`, where a prediction head is stored as layers after the last."""
    layer = re.match(r"model\.layers\.([0-9]{1,9})\.", name)
    return bool(layer and int(layer[1]) >= shape.layers)


def paired(head: Array) -> Array:
    """GGUF's llama rotates neighbouring values, where transformers pairs a head's two halves."""
    return head.reshape(2, len(head) // 2, -1).swapaxes(0, 1).reshape(head.shape)


def _experts(tensors: Tensors, prefix: str, part: str, size: tuple[int, ...]) -> Source:
    """Stored one by one, or stacked, with each expert's gate above its up."""
    count, rows, inputs = size
    if not tensors.has(f"{prefix}down_proj"):
        each = [tensors.take(f"{prefix}{i}.{part}_proj.weight", size[1:]) for i in range(count)]
        return Source(f"{prefix}*.{part}_proj.weight", (expert.floats() for expert in each))
    if part == "down":
        weight = tensors.take(f"{prefix}down_proj", size)
        return Source(weight.name, float_rows(weight))
    weight = tensors.take(f"{prefix}gate_up_proj", (count, 2 * rows, inputs))
    return Source(
        weight.name, (np.split(both, 2)[part == "up"] for both in float_rows(weight, 2 * rows))
    )


def _text_model(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Under the names of a text-only model, without other senses."""
    if not any(re.search(r"(^|\.)model\.|language_model\.", name) for name in weights):
        return {f"model.{name}": weight for name, weight in weights.items()}  # It has no head.
    multimodal = any(re.search(_TEXT_PART, name) for name in weights)
    return {
        text_name(name): weight
        for name, weight in weights.items()
        if not multimodal or name == _OUTPUT or re.search(rf"{_TEXT_PART}|^(model\.)?mtp\.", name)
    }


def text_name(name: str) -> str:
    return re.sub(rf"^{_TEXT_PART}|(?<=^model\.){_TEXT_PART}|^model\.(?=mtp\.)", "", name)


def float_rows(weight: Weight, step: int = _CHUNK_ROWS) -> Iterator[Array]:
    """Runs of `step` rows, each read when it is asked for."""
    for start in range(0, weight.row_count, step):
        yield weight.cut(weight.name, start, start + step).floats()
