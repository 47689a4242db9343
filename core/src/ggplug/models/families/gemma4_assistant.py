"""Gemma 4's prediction head, in a file of its own: narrow layers that read the model's caches."""

from dataclasses import dataclass, replace
from typing import Any

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.graph import Activation, Tensor, ops
from ggplug.models.families import gemma4
from ggplug.models.kit import (
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Head,
    Layer,
    Shape,
    Source,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    attention_inputs,
    count,
    final_hidden,
    glu,
    local_rotary,
    project_pair,
    read_tensor,
    rotary,
    tiny_shape,
    unembed,
)
from ggplug.models.kit.step import OUTPUT_ROWS, ROPE_POSITIONS, TOKENS

_PROJECTIONS = ("pre_projection", "post_projection")


def assistant(model: Checkpoint, head: Checkpoint, g: Step) -> None:
    g.outputs["hidden"], h = final_hidden(model, g), g.branch("head")
    token = h(ops.Scale(h(ops.Lookup(model.embedding, TOKENS)), model.width**0.5))
    narrowing = head.weight("nextn.pre_projection.weight", head.width, 2 * model.width)
    x = project_pair(h, token, h.input("hidden", model.width), narrowing)
    for layer in (Layer(head, h, index, False) for index in range(head.layers)):
        y = layer.project(_attention(layer, x, g), "attn_output")
        x = h(ops.Add(x, layer.norm(y, "post_attention_norm")))
        y = layer.project(glu(layer, x, activation=Activation.GELU), "ffn_down")
        x = h(ops.Add(x, layer.norm(y, "post_ffw_norm")))
        x = h(ops.Scale(x, layer.vector("layer_output_scale.weight", 1).floats().item()))
    h.output_logits(unembed(head, h, x), candidates=1)
    widening = head.weight("nextn.post_projection.weight", model.width, head.width)
    h.outputs["hidden"] = h(ops.Matmul(h(ops.Gather(final_hidden(head, h), OUTPUT_ROWS)), widening))


def _attention(layer: Layer, x: Tensor, decoder: Step) -> Tensor:
    """Over the model's last cache of the same kind, with or without a window."""
    head, slides = layer.model, layer.slides(period=6)
    size = head.size("attention.key_length_swa") if slides else head.key_size
    heads, kv_heads = layer.head_counts()
    cache = {bool(cache.window): cache for cache in decoder.caches}.get(slides)
    if not cache or (cache.heads, cache.key_size) != (kv_heads, size):
        raise ModelError(f"the head's layer {layer.index} does not fit the model's caches")
    (q,) = attention_inputs(layer, x, attn_q=heads * size)
    rope = local_rotary(head, size) if slides else rotary(head, layer.g)
    cache = cache.ahead(layer.g)
    q = cache.queries(layer.norm(q, "attn_q_norm", size), rope, ROPE_POSITIONS)
    return cache.attend(q, scale=1.0)


@dataclass(frozen=True)
class Assistant(gemma4.Gemma4):
    """`Shape.extra`. `backbone` is the width of the model that it serves."""

    backbone: int = 1


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    (model,) = gemma4.ggplug_architectures()
    conversion = model.conversion
    assert conversion

    def keys(shape: Shape) -> dict[str, Any]:
        own = {"embedding_length_out": shape.extra.backbone, "nextn_predict_layers": shape.layers}
        return {**model.keys(shape), **own}

    def model_tensors(shape: Shape) -> TensorShapes:
        narrow, wide = shape.width, shape.extra.backbone
        return model.model_tensors(shape) | {
            "nextn.pre_projection.weight": (narrow, 2 * wide),
            "nextn.post_projection.weight": (wide, narrow),
        }

    def sizes(config: Config) -> dict[str, Any]:
        found = conversion.sizes(config)
        own = vars(found["extra"]) | {"shared_layers": count(config, "num_hidden_layers")}
        return {**found, "extra": Assistant(**own, backbone=count(config, "backbone_hidden_size"))}

    def read(tensors: Tensors, wanted: Wanted) -> Source:
        name = wanted.name.removeprefix("model.") if wanted.module == "nextn" else wanted.name
        return read_tensor(tensors, replace(wanted, name=name))

    defaults = {**conversion.classes["Gemma4"].defaults, "hidden_size_per_layer_input": 0}
    names = {f"nextn.{name}.weight": f"{name}.weight" for name in _PROJECTIONS}
    tiny = tiny_shape("gemma4-assistant", width=128, tied_output=True, window=40, period=2)
    return [
        replace(
            model,
            graph=None,
            head=Head(of=model.name, graph=assistant),
            models="Gemma 4's assistants",
            features="Only a [prediction head](speculation.md#prediction-heads)",
            tiny=replace(tiny, extra=Assistant(1, 128, True, 2, backbone=model.tiny.width)),
            keys=keys,
            model_tensors=model_tensors,
            optional_sizes=(),
            conversion=replace(
                conversion,
                classes={"Gemma4Assistant": ConfigRules(defaults, has_window=True)},
                sizes=sizes,
                names={**conversion.names, **names},
                read=read,
                # It only saves scoring the unlikely tokens, and llama.cpp leaves it out too.
                is_unread=lambda shape, name: name.startswith("masked_embedding."),
            ),
        )
    ]
