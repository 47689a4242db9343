"""What a `transformers` config.json means in GGUF. A setting that would be lost is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggplug.errors import InputError, ModelError
from ggplug.formats.safetensors_reader import read_json
from ggplug.graph import Array
from ggplug.models.kit import Architecture, Config, ConfigRules, Conversion, Shape
from ggplug.models.kit.config import count, number, section
from ggplug.models.kit.rope_config import rope_parameters, rope_type, rotated_values
from ggplug.models.layout import architecture_of
from ggplug.models.registry import all_architectures

_FULL = "full_attention"
WRITERS, CLASSIFIER = ("ForCausalLM", "ForConditionalGeneration"), "ForSequenceClassification"
TASKS = (*WRITERS, CLASSIFIER, "Model", "ForMaskedLM", "ForPreTraining")

# These hold for every class whose `ConfigRules` do not say otherwise.
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "sliding_window": 4096,
}
FIXED: Mapping[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "attn_logit_softcapping": (),
    "attn_output_gate": (True,),
    "decoder_sparse_step": (1,),
    "dual_chunk_attention_config": (),
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "mlp_only_layers": ([],),
    "quantization": (),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False, "vision"),
}


@dataclass(frozen=True)
class Recipe:
    """How to convert one model.

    `settings` are further metadata keys, less the architecture. `factors` are tensors, less
    `.weight`, that the checkpoint does not hold.
    """

    conversion: Conversion
    shape: Shape
    settings: Mapping[str, Any]
    factors: Mapping[str, Array]
    task: str
    """The ending of its class's name."""


def read_recipe(path: Path) -> Recipe:
    """Reads the config.json at `path`. A multimodal model gives its text model."""
    config = read_json(path)
    try:
        return _recipe(config)
    except (InputError, ModelError) as error:
        raise ModelError(f"{path}: {error}") from None


def _recipe(whole: Config) -> Recipe:
    architecture, conversion, rules, task = _find_class(whole)
    config = {**DEFAULTS, **rules.defaults, **whole, **section(whole, "text_config")}
    config |= conversion.respell(config)
    if whole.get("tie_word_embeddings"):
        config["tie_word_embeddings"] = True
    if section(config, "quantization_config").get("quant_method") == "mxfp4":
        del config["quantization_config"]  # Such experts are copied as they are.
    for key, values in {**FIXED, **rules.fixed}.items():
        if config.get(key) is not None and config[key] not in values:
            raise ModelError(f"{key} = {config[key]!r:.60} is not supported")

    rope = rope_parameters(config)
    shape = _shape(architecture, rules, config, rope, conversion.sizes(config))
    architecture_of(shape)
    _check_layers(shape, config)
    if rope_type(rope) not in conversion.rope_scalings:
        raise ModelError(
            f"the RoPE scaling {rope_type(rope)!r} is not supported for this architecture"
        )
    scaling, factors = conversion.rope_scalings[rope_type(rope)](rope, shape)
    settings = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    return Recipe(conversion, shape, {**settings, **conversion.keys(shape, config)}, factors, task)


def _find_class(whole: Config) -> tuple[Architecture, Conversion, ConfigRules, str]:
    names, config = whole.get("architectures"), {**whole, **section(whole, "text_config")}
    classes = [
        (name, architecture, conversion, rules)
        for architecture in all_architectures().values()
        if (conversion := architecture.conversion)
        for name, rules in conversion.classes.items()
    ]
    found = re.fullmatch(rf"\['(\w+)({'|'.join(TASKS)})'\]", repr(names))
    for name, architecture, conversion, rules in reversed(classes):
        if found and found[1] == name and conversion.is_for(config):
            return architecture, conversion, rules, found[2]
    known = dict.fromkeys(
        name + ("Model" if architecture.is_encoder else "ForCausalLM")
        for name, architecture, *_ in classes
    )
    raise ModelError(f"unknown architectures {names!r}; the known are {', '.join(known)}")


def _shape(
    architecture: Architecture,
    rules: ConfigRules,
    config: Config,
    rope: Config,
    own_sizes: Mapping[str, Any],
) -> Shape:
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    head_size = count(config, "head_dim", width // heads)
    rotated = rotated_values(rope, head_size)
    if rotated is not None and "rotated" not in architecture.optional_sizes:
        raise ModelError(f"a partial_rotary_factor is not supported in {architecture.name}")
    windowed = rules.has_window and config["sliding_window"] is not None
    sizes: dict[str, Any] = {
        "layers": count(config, "num_hidden_layers"),
        "width": width,
        "feed_forward": own_sizes.get("feed_forward") or count(config, "intermediate_size"),
        "heads": heads,
        "kv_heads": count(config, "num_key_value_heads", heads),
        "head_size": head_size,
        "vocabulary": count(config, "vocab_size"),
        "tied_output": bool(config.get("tie_word_embeddings")),
        "context": count(config, "max_position_embeddings"),
        "rope_base": number(rope, "rope_theta"),
        "norm_epsilon": number(config, "rms_norm_eps"),
        "rotated": rotated,
        "window": count(config, "sliding_window") if windowed else None,
        "period": _period(rules, config),
    }
    return Shape(architecture.name, **{**sizes, **own_sizes})


def _period(rules: ConfigRules, config: Config) -> int | None:
    """The distance between the layers that attend to all positions, where some do not."""
    for key in rules.defaults.keys() & {"sliding_window_pattern", "full_attention_interval"}:
        if isinstance(types := config.get("layer_types"), list):
            return [*types, _FULL].index(_FULL) + 1
        return count(config, key)
    return None


def _check_layers(shape: Shape, config: Config) -> None:
    other = "sliding_attention" if shape.window else "linear_attention"
    types = [_FULL if shape.is_full(layer) else other for layer in range(shape.layers)]
    if config.get("layer_types") not in (None, types):
        raise ModelError(f"these layer_types are not supported; {shape.architecture} has {types}")
    # Qwen's window starts at the layer `max_window_layers`, which is often past the last.
    first_windowed = config.get("max_window_layers")
    unused = type(first_windowed) is int and first_windowed >= shape.layers and not shape.experts
    if (
        config.get("use_sliding_window")
        and config["sliding_window"]
        and not (shape.window or unused)
    ):
        raise ModelError("use_sliding_window = True is not supported")
