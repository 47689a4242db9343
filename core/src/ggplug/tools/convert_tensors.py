"""Finds each GGUF tensor in a `transformers` checkpoint, and puts it in llama.cpp's conventions."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ggplug._frozen import frozen
from ggplug.errors import ModelError
from ggplug.formats.safetensors_reader import BYTES, read_safetensors
from ggplug.formats.shape import DeltaNet, Shape
from ggplug.graph import Array, DType, Weight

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
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{it}": f"mlp.{it}_proj" for it in ("gate", "up", "down")},
    **{f"ffn_{it}_shexp": f"mlp.shared_expert.{it}_proj" for it in ("gate", "up", "down")},
}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_OWN_NAMES = {
    "qwen35": _DELTA_NET,
    "qwen35moe": _DELTA_NET,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA,
    "gpt-oss": {"ffn_gate_inp": "mlp.router"},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
# transformers adds 1 to these models' norms as it runs them.
_NORMS_FROM_ZERO = ("gemma3", "qwen35", "qwen35moe")
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_CHUNK_ROWS = 512


@frozen
class Source:
    """A tensor's rows, in runs that are read on demand: floats, or blocks of the type `stored`."""

    name: str
    chunks: Iterator[Array]
    stored: DType | None = None


class Tensors:
    """The text model in a folder. Each tensor is checked as it is taken."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._weights = _text_model(read_safetensors(folder))
        self._taken: set[str] = set()

    def has_own_output(self) -> bool:
        """Some tied models store the output matrix too. If it differs, it is what they use."""
        output, embedding = self._weights.get(_OUTPUT), self._weights.get(_EMBEDDING)
        if not (output and embedding):
            return False
        if output.shape != embedding.shape or not output.shape:
            return True
        pair = (_rows(self._take(it, output.shape)) for it in (_OUTPUT, _EMBEDDING))
        return not all(map(np.array_equal, *pair))

    def source(self, shape: Shape, tensor: str, size: tuple[int, ...]) -> Source:
        layer = re.match(r"blk\.(\d+)\.", tensor)
        prefix = f"model.layers.{layer[1]}." if layer else "model."
        tensor = tensor.removeprefix(layer[0] if layer else "")
        if expert := re.fullmatch(r"ffn_(\w+)_exps\.(weight|bias)", tensor):
            prefix += "experts." if shape.gemma4 else "mlp.experts."
            if shape.architecture == "gpt-oss":
                return self._interleaved_experts(prefix, expert[1], size)
            return self._experts(prefix, expert[1], size)

        names = _NAMES | _OWN_NAMES.get(shape.architecture, {})
        module, _, kind = tensor.partition(".")
        if module == "output":
            name = _OUTPUT
        else:
            name = prefix + (names.get(tensor) or f"{names[module]}.{kind}")
        extra_axis = {"ssm_conv1d": (size[0], 1, size[-1]), "ffn_gate_inp_shexp": (1, *size)}
        weight = self._take(name, extra_axis.get(module, size))

        if shape.architecture == "llama" and module in ("attn_q", "attn_k"):
            return Source(weight.name, map(_paired, _rows(weight, shape.head_size)))
        if shape.delta_net and module != "ssm_norm" and ".linear_attn." in name:
            return Source(weight.name, _delta_net(weight, module, size, shape.delta_net))
        if (
            shape.architecture in _NORMS_FROM_ZERO
            and name.endswith("norm.weight")
            and module != "ssm_norm"
        ):
            return Source(weight.name, (it + 1 for it in _rows(weight)))
        return Source(weight.name, _rows(weight))

    def require_all_taken(self, shape: Shape) -> None:
        for name in sorted(self._weights.keys() - self._taken):
            keys = re.match(r"model\.layers\.(\d{1,9})\.self_attn\.[kv]_", name)
            unread = keys and shape.shares_cache(int(keys[1]))
            if not (unread or name.endswith("rotary_emb.inv_freq")):
                raise ModelError(
                    f"{self._folder}: {shape.architecture} has no place for the tensor {name}"
                )

    def _experts(self, prefix: str, part: str, size: tuple[int, ...]) -> Source:
        """Stored one by one, or stacked, with each expert's gate above its up."""
        count, rows, inputs = size
        if f"{prefix}down_proj" not in self._weights:
            each = [self._take(f"{prefix}{i}.{part}_proj.weight", size[1:]) for i in range(count)]
            return Source(f"{prefix}*.{part}_proj.weight", (it.floats() for it in each))
        if part == "down":
            weight = self._take(f"{prefix}down_proj", size)
            return Source(weight.name, _rows(weight))
        weight = self._take(f"{prefix}gate_up_proj", (count, 2 * rows, inputs))
        return Source(
            weight.name, (np.split(it, 2)[part == "up"] for it in _rows(weight, 2 * rows))
        )

    def _interleaved_experts(self, prefix: str, part: str, size: tuple[int, ...]) -> Source:
        """gpt-oss alternates the outputs of gate and up, and transposes what is not in MXFP4."""
        step = 1 if part == "down" else 2
        name, own = (
            prefix + ("down_proj", "gate_up_proj")[step - 1],
            slice(part == "up", None, step),
        )
        count, rows = size[0], step * size[1]
        if len(size) == 2:
            biases = _rows(self._take(f"{name}_bias", (count, rows)))
            return Source(f"{name}_bias", (it[:, own] for it in biases))
        if f"{name}_blocks" not in self._weights:
            matrices = _rows(self._take(name, (count, size[2], rows)), size[2])
            return Source(name, (np.ascontiguousarray(it.T[own]) for it in matrices))
        blocks = -(-size[2] // DType.MXFP4.block_size)
        codes = self._take(f"{name}_blocks", (count, rows, blocks, 16), BYTES)
        scales = self._take(f"{name}_scales", (count, rows, blocks), BYTES)
        return Source(name, (_mxfp4(codes, scales, i)[own] for i in range(count)), DType.MXFP4)

    def _take(self, name: str, size: tuple[int, ...], packed: DType | None = None) -> Weight:
        if name not in self._weights:
            raise ModelError(f"{self._folder} lacks the tensor {name}")
        weight = self._weights[name]
        if (weight.dtype is BYTES) != bool(packed):
            wanted = "bytes" if packed else "floats"
            raise ModelError(f"{self._folder}: the tensor {weight.name} must hold {wanted}")
        if weight.shape != size:
            raise ModelError(
                f"{self._folder}: the tensor {weight.name} has the shape {weight.shape}, "
                f"but config.json implies {size}"
            )
        self._taken.add(name)
        return weight


def _text_model(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Under the names of a text-only model, without other senses and multi-token prediction."""
    multimodal = any("language_model." in name for name in weights)
    return {
        re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name): weight
        for name, weight in weights.items()
        if ("language_model." in name or name == _OUTPUT or not multimodal)
        and not name.startswith(("mtp.", "model.mtp."))
    }


def _rows(weight: Weight, step: int = _CHUNK_ROWS) -> Iterator[Array]:
    for start in range(0, weight.row_count, step):
        yield weight.cut(weight.name, start, start + step).floats()


def _paired(head: Array) -> Array:
    """GGUF's llama rotates neighbouring values, where transformers pairs a head's two halves."""
    return head.reshape(2, len(head) // 2, -1).swapaxes(0, 1).reshape(head.shape)


def _delta_net(
    weight: Weight, module: str, size: tuple[int, ...], net: DeltaNet
) -> Iterator[Array]:
    """In transformers, neighbouring value heads share a key head. In GGUF, they take turns."""
    values = weight.floats().reshape(size)
    axis = 1 if module == "ssm_out" else 0
    first = 2 * net.key_heads * net.head_size if module in ("attn_qkv", "ssm_conv1d") else 0
    heads = np.arange(first, size[axis]).reshape(
        net.key_heads, net.value_heads // net.key_heads, -1
    )
    values = values.take(np.append(np.arange(first), heads.swapaxes(0, 1)), axis)
    yield -np.exp(values) if module == "ssm_a" else values


def _mxfp4(codes: Weight, scales: Weight, expert: int) -> Array:
    """A byte holds values 2i and 2i + 1 in transformers, and i and i + 16 in GGUF."""
    _, rows, blocks = scales.shape
    pairs = codes.read(expert * rows * blocks, (expert + 1) * rows * blocks).reshape(
        rows, blocks, 16
    )
    values = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(rows, blocks, 2, 16)
    exponents = scales.read(expert * rows, (expert + 1) * rows)[..., None]
    return np.concatenate([exponents, values[:, :, 0] | values[:, :, 1] << 4], axis=-1)
