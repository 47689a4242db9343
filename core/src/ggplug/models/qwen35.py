"""Qwen 3.5: three layers in four are Gated DeltaNets, and the fourth is gated attention."""

from collections.abc import Callable

from ggplug.errors import ModelError
from ggplug.graph import Activation, Tensor, ops
from ggplug.models.blocks import attention_inputs, embed, experts, glu, head_norms, unembed
from ggplug.models.cache import LayerCache, Rotary
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.layer import Layer, layers
from ggplug.models.rope import rotary
from ggplug.models.step import POSITIONS, SEQUENCES, SLOT_TABLE, Step

L2_EPS = 1e-6  # Fixed in the model's own code, whatever its other norms use.


def qwen35(model: Checkpoint, g: Step) -> Tensor:
    return _decoder(model, g, _dense)


def qwen35moe(model: Checkpoint, g: Step) -> Tensor:
    return _decoder(model, g, _sparse)


def _decoder(model: Checkpoint, g: Step, feed_forward: Callable[[Layer, Tensor], Tensor]) -> Tensor:
    rope = rotary(model, g)  # For text, all sections of its multimodal RoPE have one position.
    period = model.size("full_attention_interval", 4)
    x = embed(model, g)
    for layer in layers(model, g):
        if layer.size("attention.recurrent_layers", (layer.index + 1) % period, least=0):
            heads, output = _delta_net(layer, x), "ssm_out"
        else:
            heads, output = _attention(layer, x, rope), "attn_output"
        x, heads = layer.wanted(x, heads)
        x = feed_forward(layer, layer.add_projection(x, heads, output))
    return unembed(model, g, x)


def _delta_net(layer: Layer, x: Tensor) -> Tensor:
    g, eps, taps = layer.g, layer.model.eps, layer.size("ssm.conv_kernel", least=2)
    key_heads, heads = layer.size("ssm.group_count"), layer.size("ssm.time_step_rank")
    size, values = layer.size("ssm.state_size"), layer.size("ssm.inner_size")
    if heads % key_heads or values != heads * size:
        raise ModelError(
            f"{values} values are not {heads} heads of {size} on {key_heads} key heads"
        )
    channels = 2 * key_heads * size + values
    weights = layer.siblings("attn_qkv_gate", attn_qkv=channels, attn_gate=values)
    weights += layer.siblings("ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    norm = layer.weight("attn_norm", x.width)
    qkv, gate, beta, alpha = g.add(ops.NormProject(x, norm, eps, weights))

    slots = POSITIONS, SEQUENCES, SLOT_TABLE
    kernel = layer.vector("ssm_conv1d.weight", channels, taps)
    qkv = g(ops.CausalConv(g.state("conv", (taps - 1) * channels), qkv, kernel, *slots))
    state = g.state("delta", size * values)
    rate, bias = layer.vector("ssm_a", heads), layer.vector("ssm_dt.bias", heads)
    y = g(ops.GatedDelta(state, qkv, alpha, beta, rate, bias, key_heads, size, L2_EPS, *slots))
    return g(ops.Glu(gate, layer.norm(y, "ssm_norm", size)))


def _attention(layer: Layer, x: Tensor, rope: Rotary) -> Tensor:
    g, size, (heads, kv_heads) = layer.g, layer.model.key_size, layer.head_counts()
    both, k, v = attention_inputs(
        layer, x, attn_q=2 * heads * size, attn_k=kv_heads * size, attn_v=kv_heads * size
    )
    q, gate = (g(ops.Slice(both, 2 * size, start, size)) for start in (0, size))
    cache = LayerCache(g, kv_heads, size, size)
    y = cache.attend(cache.write(q, k, v, rope, head_norms(layer, size)), size**-0.5)
    return g(ops.Glu(gate, y, Activation.SIGMOID))


def _dense(layer: Layer, x: Tensor) -> Tensor:
    return layer.add_projection(x, glu(layer, x, "post_attention_norm"), "ffn_down")


def _sparse(layer: Layer, x: Tensor) -> Tensor:
    """Routed experts, and a shared one that each token weighs with a gate of its own."""
    g, size = layer.g, layer.size("expert_shared_feed_forward_length", 0, least=0)
    size = size or layer.size("feed_forward_length")
    norm = layer.weight("post_attention_norm", x.width)
    gate, up = (layer.weight(f"ffn_{it}_shexp", size, x.width) for it in ("gate", "up"))
    hidden = g(ops.NormGlu(x, norm, layer.model.eps, gate, up))
    normalized = layer.norm(x, "post_attention_norm")
    share = layer.project(normalized, "ffn_gate_inp_shexp", 1)
    hidden = g(ops.Glu(share, hidden, Activation.SIGMOID))
    x = layer.add_projection(x, hidden, "ffn_down_shexp")
    return g(ops.Add(x, experts(layer, normalized)))
