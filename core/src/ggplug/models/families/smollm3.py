"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from typing import Any

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.graph import Tensor
from ggplug.models.kit import (
    NO_ROPE,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Shape,
    Step,
    attention,
    count,
    embed,
    glu,
    layers,
    llama_tensors,
    read_with_paired_heads,
    rotary,
    tiny_shape,
    unembed,
)

# No key holds it.
PERIOD = 4


def smollm3(model: Checkpoint, g: Step) -> Tensor:
    rope = rotary(model, g, interleaved=True)
    x = embed(model, g)
    for layer in layers(model, g):
        own = rope if (layer.index + 1) % PERIOD else NO_ROPE
        x, heads = layer.wanted(x, attention(layer, x, own))
        x = layer.add_projection(x, heads, "attn_output")
        x = layer.add_projection(x, glu(layer, x), "ffn_down")
    return unembed(model, g, x)


def _checked_keys(shape: Shape, config: Config) -> dict[str, Any]:
    turns = [int((layer + 1) % PERIOD > 0) for layer in range(shape.layers)]
    given = config.get("no_rope_layers")
    if given != turns and (given or count(config, "no_rope_layer_interval", PERIOD) != PERIOD):
        raise ModelError(f"these no_rope_layers are not supported; smollm3 has {turns}")
    return {}


_DEFAULTS = {"rope_theta": 2e6, "tie_word_embeddings": True, "sliding_window": None}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"SmolLM3": ConfigRules(_DEFAULTS | {"num_key_value_heads": 4})},
        keys=_checked_keys,
        read=read_with_paired_heads,
    )
    return [
        Architecture(
            graph=smollm3,
            models="SmolLM3",
            features="Layers without RoPE",
            tiny=tiny_shape("smollm3", layers=PERIOD),
            layer_tensors=llama_tensors,
            conversion=conversion,
        )
    ]
