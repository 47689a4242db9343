"""Llama and Mistral: pre-norm blocks of grouped-query attention with RoPE, then SwiGLU.

Shapes: T tokens, O tokens whose logits are wanted, D the model's width.
"""

from dataclasses import dataclass

from ggplug.graph import Tensor, Weight, ops
from ggplug.models.cache import LayerCache, Rotary
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.rope import rope_frequencies
from ggplug.models.step import OUTPUT_ROWS, TOKENS, Step


@dataclass(frozen=True)
class Variant:
    """How the members of this family differ."""

    interleaved_rope: bool
    head_norms: bool = False
    window: int | None = None


def llama(model: Checkpoint, g: Step) -> Tensor:
    window = model.size("attention.sliding_window", 0, least=0) or None
    # GGUF stores the rows of Q and K in the order that makes each RoPE pair adjacent.
    return decoder(model, g, Variant(interleaved_rope=True, window=window))


def decoder(model: Checkpoint, g: Step, variant: Variant) -> Tensor:
    width = model.width
    frequencies = rope_frequencies(model)
    embedding = model.weight("token_embd.weight", model.vocabulary, width)
    x = g(ops.Lookup(embedding, TOKENS))  # (T, D)
    for layer in range(model.layers):
        g.layer, block = layer, f"blk.{layer}"
        heads = attention(model, g, variant, x, frequencies)  # (T, heads × value size)
        if layer == model.layers - 1:
            # The last cache is written, so from here on only the wanted rows matter.
            x, heads = g(ops.Gather(x, OUTPUT_ROWS)), g(ops.Gather(heads, OUTPUT_ROWS))
        x = g(
            ops.MatmulAdd(heads, model.weight(f"{block}.attn_output.weight", width, heads.width), x)
        )
        if bias := model.optional(f"{block}.attn_output.bias", width):
            x = g(ops.Add(x, bias))

        norm = model.weight(f"{block}.ffn_norm.weight", width)
        gate = model.weight(f"{block}.ffn_gate.weight", model.feed_forward, width)
        up = model.weight(f"{block}.ffn_up.weight", model.feed_forward, width)
        down = model.weight(f"{block}.ffn_down.weight", width, model.feed_forward)
        x = g(ops.MatmulAdd(g(ops.NormGlu(x, norm, model.eps, gate, up)), down, x))

    g.layer = None
    norm = model.weight("output_norm.weight", width)
    output = model.optional("output.weight", model.vocabulary, width) or embedding
    bias = model.optional("output.bias", model.vocabulary)
    return g(
        ops.NormProject(x, norm, model.eps, (output,), (bias,) if bias else ())
    )  # (O, vocabulary)


def attention(
    model: Checkpoint, g: Step, variant: Variant, x: Tensor, frequencies: Weight
) -> Tensor:
    block = f"blk.{g.layer}"
    widths = {
        f"{block}.attn_q": model.heads * model.key_size,
        f"{block}.attn_k": model.kv_heads * model.key_size,
        f"{block}.attn_v": model.kv_heads * model.value_size,
    }
    norm = model.weight(f"{block}.attn_norm.weight", model.width)
    weights = tuple(model.weight(f"{name}.weight", n, model.width) for name, n in widths.items())
    biases = tuple(model.optional(f"{name}.bias", n) for name, n in widths.items())
    q, k, v = g.add(ops.NormProject(x, norm, model.eps, weights, biases if any(biases) else ()))

    norms: tuple[Weight, Weight, float] | tuple[()] = ()
    if variant.head_norms:
        q_norm = model.weight(f"{block}.attn_q_norm.weight", model.key_size)
        norms = q_norm, model.weight(f"{block}.attn_k_norm.weight", model.key_size), model.eps
    cache = LayerCache(g, model.kv_heads, model.key_size, model.value_size, variant.window)
    q = cache.write(q, k, v, Rotary(frequencies, variant.interleaved_rope), norms)
    return cache.attend(q, model.key_size**-0.5)
