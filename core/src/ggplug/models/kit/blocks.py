"""The blocks that architectures are made of.

Shapes: T tokens, O tokens whose logits are wanted, D the model's width.
"""

import numpy as np

from ggplug.errors import ModelError
from ggplug.formats.columns import split_columns
from ggplug.graph import Activation, Extent, Tensor, Weight, ops
from ggplug.models.kit.cache import LayerCache, Rotary
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.layer import Layer
from ggplug.models.kit.pooling import pool
from ggplug.models.kit.step import IS_TOKEN, OUTPUT_ROWS, TOKENS, Step

# The values of `expert_gating_func`. Both softmaxes are one, once the shares are normalized.
SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN = 1, 2, 3


def embed(model: Checkpoint, g: Step, scale: float | None = None) -> Tensor:
    """`scale` multiplies the tokens' embeddings, and not those of images."""
    x = g(ops.Lookup(model.embedding, TOKENS))
    x = g(ops.Scale(x, scale)) if scale else x
    if model.image_levels:
        g.embeddings = g.input("embeddings", model.image_levels * model.width)
        x = with_image_level(g, g(ops.WeightedSum(x, IS_TOKEN)), 0)
    return x  # (T, D)


def with_image_level(g: Step, x: Tensor, level: int) -> Tensor:
    """Adds one of the vectors that an image gives each of its rows. Tokens' rows have zeros."""
    if not (rows := g.embeddings) or rows.width <= level * x.width:
        return x
    if rows.width > x.width:
        rows = g(ops.Slice(rows, rows.width, level * x.width, x.width))
    return g(ops.Add(x, rows if rows.rows is x.rows else g(ops.Gather(rows, OUTPUT_ROWS))))


def unembed(
    model: Checkpoint,
    g: Step,
    x: Tensor,
    cap: float = 0.0,
    scale: float = 1.0,
    *,
    norm: str = "output_norm",
) -> Tensor:
    """The logits, times `scale` and then capped, or in an encoder what `pool` gives."""
    g.residual = x
    if g.pooling:
        for unused in ("output.weight", "output.bias"):
            model.skip(unused)
        return pool(model, g, final_hidden(model, g, norm))
    if x.rows is Extent.TOKENS:
        x = g(ops.Gather(x, OUTPUT_ROWS))
    weight = model.weight(f"{norm}.weight", model.width)
    bias = model.optional("output.bias", model.vocabulary)
    logits = g(ops.NormProject(x, weight, model.eps, (model.output,), (bias,) if bias else ()))
    is_plain = scale == 1 and not cap
    return logits if is_plain else g(ops.Scale(logits, scale, cap or None))  # (O, vocabulary)


def final_hidden(model: Checkpoint, g: Step, norm: str = "output_norm") -> Tensor:
    """The rows that `unembed` was given, after the last norm. Prediction heads read these."""
    assert g.residual
    return g(ops.RmsNorm(g.residual, model.weight(f"{norm}.weight", model.width), model.eps))


def project_pair(g: Step, left: Tensor, right: Tensor, weight: Weight) -> Tensor:
    """The product of a matrix with two tensors side by side."""
    first, second = split_columns(weight, left.width)
    return g(ops.MatmulAdd(right, second, g(ops.Matmul(left, first))))


def attention_inputs(layer: Layer, x: Tensor, **widths: int) -> tuple[Tensor, ...]:
    """The projections of the normalized x that `widths` names, each with its bias if it has one."""
    norm = layer.weight("attn_norm", x.width)
    weights, biases = attention_matrices(layer, **widths)
    op = ops.NormProject(x, norm, layer.model.eps, weights, biases if any(biases) else ())
    return layer.g.add(op)


def attention_matrices(
    layer: Layer, **widths: int
) -> tuple[tuple[Weight, ...], tuple[Weight | None, ...]]:
    """The weights and the biases that `widths` names. A file holds them apart, or together."""
    biases = tuple(layer.optional(f"{name}.bias", width) for name, width in widths.items())
    if fused := layer.optional("attn_qkv.bias", sum(widths.values())):
        parts = np.split(fused.floats(), np.cumsum([*widths.values()])[:-1])
        biases = tuple(
            Weight.from_floats(f"{fused.name}[{i}]", part) for i, part in enumerate(parts)
        )
    return layer.siblings("attn_qkv", **widths), biases


def head_norms(layer: Layer, size: int) -> tuple[Weight, Weight, float]:
    return layer.weight("attn_q_norm", size), layer.weight("attn_k_norm", size), layer.model.eps


def attention(
    layer: Layer,
    x: Tensor,
    rope: Rotary,
    window: int | None = None,
    *,
    normalized_heads: bool = False,
    sinks: bool = False,
    scale: float | None = None,
    whole_images: bool = False,
    query_scales: Tensor | None = None,
) -> Tensor:
    """Grouped-query attention, from its norm up to its output matrix."""
    heads, kv_heads = layer.head_counts()
    keys, values = layer.model.key_size, layer.model.value_size
    q, k, v = attention_inputs(
        layer, x, attn_q=heads * keys, attn_k=kv_heads * keys, attn_v=kv_heads * values
    )
    q = layer.g(ops.WeightedSum(q, query_scales)) if query_scales else q
    cache = LayerCache(layer.g, kv_heads, keys, values, window)
    q = cache.write(q, k, v, rope, head_norms(layer, keys) if normalized_heads else ())
    sink_scores = layer.weight("attn_sinks", heads) if sinks else None
    return cache.attend(
        q, scale or keys**-0.5, sink_scores, whole_images=whole_images
    )  # (T, heads × value size)


def glu(
    layer: Layer, x: Tensor, norm: str = "ffn_norm", activation: Activation = Activation.SILU
) -> Tensor:
    """A gated feed-forward block, from its norm up to its output matrix."""
    shape = layer.size("feed_forward_length"), x.width
    gate, up = layer.weight("ffn_gate", *shape), layer.weight("ffn_up", *shape)
    biases = tuple(layer.optional(f"ffn_{name}.bias", shape[0]) for name in ("gate", "up"))
    if any(biases):
        both = ops.NormProject(x, layer.weight(norm, x.width), layer.model.eps, (gate, up), biases)
        gates, ups = layer.g.add(both)
        return layer.g(ops.Glu(gates, ups, activation))
    op = ops.NormGlu(x, layer.weight(norm, x.width), layer.model.eps, gate, up, activation)
    return layer.g(op)  # (T, feed-forward size)


def add_mixture(layer: Layer, x: Tensor, norm: str = "ffn_norm") -> Tensor:
    """x + a feed-forward block: dense in the leading layers, and then routed and shared experts."""
    g, is_leading = layer.g, layer.index < layer.size("leading_dense_block_count", 0, least=0)
    if is_leading or not layer.size("expert_count", 0, least=0):
        return layer.add_projection(x, glu(layer, x, norm), "ffn_down")
    y = g(ops.Add(x, experts(layer, layer.norm(x, norm))))
    shared = shared_glu(layer, x, norm)
    return layer.add_projection(y, shared, "ffn_down_shexp") if shared else y


def shared_glu(layer: Layer, x: Tensor, norm: str = "ffn_norm") -> Tensor | None:
    """As `glu`, for the experts that all tokens take, if the layer has any."""
    if not layer.has("ffn_up_shexp"):
        return None
    size = layer.model.shape(layer.name("ffn_up_shexp.weight"))[0]
    gate, up = (layer.weight(f"ffn_{name}_shexp", size, x.width) for name in ("gate", "up"))
    return layer.g(ops.NormGlu(x, layer.weight(norm, x.width), layer.model.eps, gate, up))


def route(layer: Layer, x: Tensor, scores: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each token's shares and experts, by `scores` or else by a router on x.

    The file's keys give the rules. Without any, the shares are the softmax of the best scores.
    """
    model, count, used = layer.model, layer.size("expert_count"), layer.size("expert_used_count")
    if used > count:
        raise ModelError(f"a token cannot use {used} of {count} experts")
    gating = layer.size("expert_gating_func", SOFTMAX, least=0)
    if gating > SOFTMAX_OF_CHOSEN:
        raise ModelError(f"ggplug has no router whose expert_gating_func is {gating}")
    groups = layer.size("expert_group_count", 1, least=0) or 1
    used_groups = layer.size("expert_group_used_count") if groups > 1 else 1
    if used_groups == groups:
        groups = used_groups = 1
    size, rest = divmod(count, groups)
    if groups > 1 and (rest or size < 2 or used_groups > groups or used > used_groups * size):
        raise ModelError(
            f"a token cannot use {used} of {count} experts from {used_groups} of {groups} groups"
        )

    if scores is None:
        router = layer.weight("ffn_gate_inp", count, x.width)
        scores = layer.linear(x, router, layer.optional("ffn_gate_inp.bias", count))
    scales = layer.optional("ffn_down_exps.scale", count)
    if (factor := model.number("expert_weights_scale", 1.0)) not in (0, 1):
        each = scales.floats() if scales else np.ones(count)
        scales = Weight.from_floats(layer.name("expert_scales"), factor * each)
    normalized = gating == SOFTMAX_OF_CHOSEN or model.flag("expert_weights_norm", True)
    rules = gating == SIGMOID, layer.optional("exp_probs_b.bias", count), normalized
    return layer.g.add(ops.Route(scores, used, scales, *rules, groups, used_groups))


def experts(
    layer: Layer,
    x: Tensor,
    activation: Activation = Activation.SILU,
    *,
    scores: Tensor | None = None,
    size: int = 0,
) -> Tensor:
    """The weighted sum of the experts that `route` gives each token."""
    g, count = layer.g, layer.size("expert_count")
    shares, ids = route(layer, x, scores)
    size = size or layer.size("expert_feed_forward_length", 0, least=0)
    size = size or layer.size("feed_forward_length") // ids.width

    if layer.has("ffn_gate_up_exps"):
        both = g(
            ops.ExpertMatmul(x, layer.weight("ffn_gate_up_exps", count, 2 * size, x.width), ids)
        )
        gates, ups = (g(ops.Slice(both, 2 * size, start, size)) for start in (0, size))
        hidden = g(ops.Glu(gates, ups, activation))
    else:
        modules = "ffn_gate_exps", "ffn_up_exps"
        gate, up = (layer.weight(module, count, size, x.width) for module in modules)
        biases = (layer.optional(f"{module}.bias", count, size) for module in modules)
        hidden = g(ops.ExpertGlu(x, gate, up, ids, activation, *biases))  # (T, used × size)
    down = layer.weight("ffn_down_exps", count, x.width, size)
    y = g(ops.ExpertMatmul(hidden, down, ids, layer.optional("ffn_down_exps.bias", count, x.width)))
    return g(ops.WeightedSum(y, shares))  # (T, D)
