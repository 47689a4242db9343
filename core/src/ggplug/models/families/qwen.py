"""Qwen 2 and 3: Llama's decoder, with RoPE pairs half a head apart. Qwen3-VL also sees."""

from ggplug.backend import hookimpl
from ggplug.graph import Tensor, ops
from ggplug.models.kit import (
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    ConfigRules,
    Conversion,
    Shape,
    Step,
    TensorShapes,
    attention,
    attention_tensors,
    embed,
    expert_tensors,
    experts,
    glu,
    glu_tensors,
    layers,
    norm_tensors,
    read_experts,
    rotary,
    tiny_shape,
    unembed,
    with_image_level,
)


def qwen2(model: Checkpoint, g: Step) -> Tensor:
    """Has biases on Q, K and V, which `attention` applies wherever a file has them."""
    return _decoder(model, g)


def qwen3(model: Checkpoint, g: Step) -> Tensor:
    """Normalizes each head of Q and K before RoPE."""
    return _decoder(model, g, normalized_heads=True)


def qwen3moe(model: Checkpoint, g: Step) -> Tensor:
    """Qwen 3, with a mixture of experts for each feed-forward block."""
    return _decoder(model, g, normalized_heads=True, sparse=True)


def _decoder(
    model: Checkpoint, g: Step, *, normalized_heads: bool = False, sparse: bool = False
) -> Tensor:
    rope = rotary(model, g)
    x = embed(model, g)
    for layer in layers(model, g):
        x, heads = layer.wanted(x, attention(layer, x, rope, normalized_heads=normalized_heads))
        x = layer.add_projection(x, heads, "attn_output")
        if sparse:
            x = g(ops.Add(x, experts(layer, layer.norm(x, "ffn_norm"))))
        else:
            x = layer.add_projection(x, glu(layer, x), "ffn_down")
        x = with_image_level(g, x, layer.index + 1)  # Qwen3-VL's DeepStack
    return unembed(model, g, x)


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    is_qwen2 = shape.architecture == "qwen2"
    return (
        norm_tensors(shape, "attn_norm")
        | attention_tensors(shape, biases=is_qwen2, normalized_heads=not is_qwen2)
        | norm_tensors(shape, "ffn_norm")
        | (expert_tensors(shape) or glu_tensors(shape))
    )


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    normalized_shares = ConfigRules({"norm_topk_prob": False}, {"norm_topk_prob": (True,)})
    return [
        Architecture(
            graph=qwen2,
            models="Qwen 2, Qwen 2.5",
            features="Biases on Q, K and V",
            tiny=tiny_shape("qwen2"),
            layer_tensors=_layer_tensors,
            conversion=Conversion(classes={"Qwen2": ConfigRules()}),
        ),
        Architecture(
            graph=qwen3,
            models="Qwen 3, Qwen3-Embedding, Qwen3-Reranker",
            features="A norm on each head of Q and K",
            tiny=tiny_shape("qwen3"),
            layer_tensors=_layer_tensors,
            conversion=Conversion(classes={"Qwen3": ConfigRules({"head_dim": 128})}),
        ),
        Architecture(
            graph=qwen3moe,
            models="Qwen3-30B-A3B, Qwen3-235B-A22B",
            features="Experts",
            tiny=tiny_shape("qwen3moe", experts=TINY_EXPERTS),
            layer_tensors=_layer_tensors,
            conversion=Conversion(
                classes={"Qwen3Moe": normalized_shares},
                sizes=lambda config: {"experts": read_experts(config)},
            ),
        ),
    ]
