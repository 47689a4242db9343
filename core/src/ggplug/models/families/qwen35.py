"""Qwen 3.5: three layers in four are Gated DeltaNets, and the fourth is gated attention."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggplug.backend import hookimpl
from ggplug.errors import InputError, ModelError
from ggplug.graph import Activation, Array, Tensor, Weight, ops
from ggplug.models.kit import (
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Head,
    Layer,
    LayerCache,
    Rotary,
    Shape,
    Sizes,
    Source,
    Spelling,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    attention_inputs,
    attention_tensors,
    count,
    embed,
    expert_tensors,
    experts,
    final_hidden,
    glu,
    glu_tensors,
    head_norms,
    layers,
    norm_tensors,
    project_pair,
    read_experts,
    read_tensor,
    read_with_norms_from_zero,
    rotary,
    section_keys,
    tiny_shape,
    unembed,
)
from ggplug.models.kit.step import OUTPUT_ROWS, TOKENS

L2_EPS = 1e-6  # Fixed in the model's own code, whatever its other norms use.
Block = Callable[[Layer, Tensor], Tensor]


def qwen35(model: Checkpoint, g: Step) -> Tensor:
    return decoder(model, g, _delta_net, _dense)


def qwen35moe(model: Checkpoint, g: Step) -> Tensor:
    return decoder(model, g, _delta_net, sparse)


def decoder(model: Checkpoint, g: Step, delta_net: Block, feed_forward: Block) -> Tensor:
    rope = rotary(model, g)
    period = model.size("full_attention_interval", 4)
    x = embed(model, g)
    for layer in layers(model, g, all_rows=bool(model.head)):
        if layer.size("attention.recurrent_layers", (layer.index + 1) % period, least=0):
            heads, output = delta_net(layer, x), "ssm_out"
        else:
            heads, output = _attention(layer, x, rope), "attn_output"
        x, heads = layer.wanted(x, heads)
        x = feed_forward(layer, layer.add_projection(x, heads, output))
    return unembed(model, g, x)


def _delta_net(layer: Layer, x: Tensor) -> Tensor:
    net, norm = net_of(layer), layer.weight("attn_norm", x.width)
    weights = layer.siblings("attn_qkv_gate", attn_qkv=net.channels, attn_gate=net.values)
    weights += layer.siblings("ssm_beta_alpha", ssm_beta=net.value_heads, ssm_alpha=net.value_heads)
    return delta_rule(layer, net, *layer.g.add(ops.NormProject(x, norm, layer.model.eps, weights)))


def delta_rule(layer: Layer, net: "DeltaNet", *inputs: Tensor, grouped: bool = False) -> Tensor:
    """From the projections (qkv, gate, beta and alpha) up to the output matrix."""
    g, (qkv, gate, beta, alpha), slots = layer.g, inputs, layer.g.slot_addresses
    kernel = layer.vector("ssm_conv1d.weight", net.channels, net.taps)
    qkv = g(ops.CausalConv(g.state("conv", (net.taps - 1) * net.channels), qkv, kernel, *slots))
    state, heads, size = g.state("delta", net.head_size * net.values), net.key_heads, net.head_size
    rate, bias = (layer.vector(name, net.value_heads) for name in ("ssm_a", "ssm_dt.bias"))
    y = g(ops.GatedDelta(state, qkv, alpha, beta, rate, bias, heads, size, L2_EPS, *slots, grouped))
    return g(ops.Glu(gate, layer.norm(y, "ssm_norm", size)))


def net_of(sizes: Layer | Checkpoint) -> "DeltaNet":
    key_heads, heads = sizes.size("ssm.group_count"), sizes.size("ssm.time_step_rank")
    size, values = sizes.size("ssm.state_size"), sizes.size("ssm.inner_size")
    if heads % key_heads or values != heads * size:
        raise ModelError(
            f"{values} values are not {heads} heads of {size} on {key_heads} key heads"
        )
    try:
        return DeltaNet(key_heads, heads, size, sizes.size("ssm.conv_kernel", least=2))
    except InputError as error:
        raise ModelError(f"in the recurrent layers, {error}") from None


def _attention(layer: Layer, x: Tensor, rope: Rotary, cache: LayerCache | None = None) -> Tensor:
    cache = cache or _cache(layer)
    q, gate = _write(layer, x, rope, cache)
    return layer.g(ops.Glu(gate, cache.attend(q, cache.key_size**-0.5), Activation.SIGMOID))


def _cache(layer: Layer) -> LayerCache:
    return LayerCache(layer.g, layer.head_counts()[1], layer.model.key_size, layer.model.key_size)


def _write(layer: Layer, x: Tensor, rope: Rotary, cache: LayerCache) -> tuple[Tensor, Tensor]:
    """Stores the keys and values, and gives the queries and their gates."""
    g, size, (heads, kv_heads) = layer.g, layer.model.key_size, layer.head_counts()
    both, k, v = attention_inputs(
        layer, x, attn_q=2 * heads * size, attn_k=kv_heads * size, attn_v=kv_heads * size
    )
    q, gate = (g(ops.Slice(both, 2 * size, start, size)) for start in (0, size))
    return cache.write(q, k, v, rope, head_norms(layer, size)), gate


def _dense(layer: Layer, x: Tensor) -> Tensor:
    return layer.add_projection(x, glu(layer, x, "post_attention_norm"), "ffn_down")


def sparse(layer: Layer, x: Tensor) -> Tensor:
    """Routed experts, and a shared one that each token weighs with a gate of its own."""
    g, size = layer.g, layer.size("expert_shared_feed_forward_length", 0, least=0)
    size = size or layer.size("feed_forward_length")
    norm = layer.weight("post_attention_norm", x.width)
    gate, up = (layer.weight(f"ffn_{name}_shexp", size, x.width) for name in ("gate", "up"))
    hidden = g(ops.NormGlu(x, norm, layer.model.eps, gate, up))
    normalized = layer.norm(x, "post_attention_norm")
    share = layer.project(normalized, "ffn_gate_inp_shexp", 1)
    hidden = g(ops.Glu(share, hidden, Activation.SIGMOID))
    x = layer.add_projection(x, hidden, "ffn_down_shexp")
    return g(ops.Add(x, experts(layer, normalized)))


def _head(model: Checkpoint, head: Checkpoint, g: Step) -> None:
    """One more block with attention. A row's input is its token and the hidden state before it."""
    layer, rope = Layer(head, g, head.layers, False), rotary(model, g)
    table = (model.vocabulary, model.width)
    embedding = head.optional(layer.name("nextn.embed_tokens.weight"), *table) or model.embedding

    def block_input(layer: Layer, hidden: Tensor) -> Tensor:
        token = layer.norm(layer.g(ops.Lookup(embedding, TOKENS)), "nextn.enorm")
        both = layer.weight("nextn.eh_proj", model.width, 2 * model.width)
        return project_pair(layer.g, token, layer.norm(hidden, "nextn.hnorm"), both)

    # The model's own steps fill the head's cache, so that every cached page has its part.
    hidden, cache = final_hidden(model, g), _cache(layer)
    g.outputs["hidden"] = g(ops.Gather(hidden, OUTPUT_ROWS))
    taps = Weight.from_floats("head.delay", np.tile([1, 0], model.width))
    state = g.state("hidden", model.width)
    earlier = g(ops.CausalConv(state, hidden, taps, *g.slot_addresses, silu=False))
    _write(layer, block_input(layer, earlier), rope, cache)

    h = g.branch("head")
    layer = replace(layer, g=h)
    x = block_input(layer, h.input("hidden", model.width))
    x = layer.add_projection(x, _attention(layer, x, rope, cache.in_branch(h)), "attn_output")
    x = (sparse if layer.has("ffn_gate_inp") else _dense)(layer, x)
    norm = layer.optional("nextn.shared_head_norm.weight", x.width)
    norm = norm or model.weight("output_norm.weight", x.width)
    x = h.outputs["hidden"] = h(ops.RmsNorm(h(ops.Gather(x, OUTPUT_ROWS)), norm, model.eps))
    output = head.optional(layer.name("nextn.shared_head_head.weight"), *table) or model.output
    h.output_logits(h(ops.Matmul(x, output)), candidates=1)


@dataclass(frozen=True)
class DeltaNet(Sizes):
    """The recurrent layers, as `Shape.extra`. With experts, `feed_forward` is the shared one's."""

    key_heads: int
    value_heads: int
    head_size: int
    taps: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_heads % self.key_heads:
            raise InputError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads"
            )

    @property
    def values(self) -> int:
        return self.value_heads * self.head_size

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.key_heads * self.head_size + self.values


def _keys(shape: Shape) -> dict[str, Any]:
    net = shape.extra
    return section_keys(shape) | {
        "expert_shared_feed_forward_length": shape.experts and shape.feed_forward,
        "full_attention_interval": shape.period,
        "ssm.conv_kernel": net.taps,
        "ssm.state_size": net.head_size,
        "ssm.group_count": net.key_heads,
        "ssm.time_step_rank": net.value_heads,
        "ssm.inner_size": net.value_heads * net.head_size,
    }


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    tensors = norm_tensors(shape, "attn_norm")
    if shape.is_full(layer) or layer == shape.layers:
        # Each head's gate follows its query.
        queries, keys = 2 * shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        rows = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        tensors |= attention_tensors(shape, rows, normalized_heads=True)
    else:
        tensors |= _delta_net_tensors(shape.extra, shape.width)
    tensors |= norm_tensors(shape, "post_attention_norm")
    if not shape.experts:
        return tensors | glu_tensors(shape)
    tensors |= expert_tensors(shape) | {"ffn_gate_inp_shexp.weight": (shape.width,)}
    return tensors | glu_tensors(shape, suffix="_shexp")


def _head_tensors(shape: Shape) -> TensorShapes:
    tensors = {"nextn.eh_proj.weight": (shape.width, 2 * shape.width)} | norm_tensors(
        shape, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"
    )
    tensors |= _layer_tensors(shape, shape.layers)
    return {f"blk.{shape.layers}.{name}": size for name, size in tensors.items()}


def _delta_net_tensors(net: DeltaNet, width: int) -> TensorShapes:
    values, channels = net.values, net.channels
    return {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (values, width),
        "ssm_beta.weight": (net.value_heads, width),
        "ssm_alpha.weight": (net.value_heads, width),
        "ssm_conv1d.weight": (channels, net.taps),
        "ssm_a": (net.value_heads,),
        "ssm_dt.bias": (net.value_heads,),
        "ssm_norm.weight": (net.head_size,),
        "ssm_out.weight": (width, values),
    }


def _dense_sizes(config: Config) -> dict[str, Any]:
    size = count(config, "linear_key_head_dim")
    if count(config, "linear_value_head_dim") != size:
        raise ModelError("linear_value_head_dim must equal linear_key_head_dim")
    heads = count(config, "linear_num_key_heads"), count(config, "linear_num_value_heads")
    return {"extra": DeltaNet(*heads, size, count(config, "linear_conv_kernel_dim"))}


def _sparse_sizes(config: Config) -> dict[str, Any]:
    shared = count(config, "shared_expert_intermediate_size")
    return _dense_sizes(config) | {"experts": read_experts(config), "feed_forward": shared}


def read(tensors: Tensors, wanted: Wanted) -> Source:
    module, shape = wanted.module, wanted.shape
    own = wanted.name.removeprefix(f"model.layers.{wanted.model.layers}.")
    if own != wanted.name:  # The head's.
        wanted = replace(wanted, name=f"mtp.{own}" if module == "nextn" else f"mtp.layers.0.{own}")
    if own.startswith("pre_fc_norm"):
        source = read_tensor(tensors, wanted)
        return Source(source.name, (rows + 1 for rows in source.chunks))
    if module == "ffn_gate_inp_shexp":
        return read_tensor(tensors, replace(wanted, shape=(1, *shape)))
    if module == "ssm_norm":
        return read_tensor(tensors, wanted)
    if ".linear_attn." not in wanted.name:
        return read_with_norms_from_zero(tensors, wanted)
    stored = (shape[0], 1, shape[-1]) if module == "ssm_conv1d" else shape
    weight = tensors.take(wanted.name, stored)
    return Source(weight.name, _interleaved_heads(weight, module, shape, wanted.model.extra))


def _interleaved_heads(
    weight: Weight, module: str, size: tuple[int, ...], net: DeltaNet
) -> Iterator[Array]:
    values = weight.floats().reshape(size)
    axis = 1 if module == "ssm_out" else 0
    values = values.take(_head_order(module, size[axis], net), axis)
    yield -np.exp(values) if module == "ssm_a" else values


def _head_order(module: str, length: int, net: DeltaNet) -> Array:
    """In transformers, neighbouring value heads share a key head. In GGUF, they take turns."""
    first = 2 * net.key_heads * net.head_size if module in ("attn_qkv", "ssm_conv1d") else 0
    heads = np.arange(first, length).reshape(net.key_heads, net.value_heads // net.key_heads, -1)
    return np.append(np.arange(first), heads.swapaxes(0, 1))


def _reorder(model: Checkpoint, module: str, a: Array, b: Array) -> tuple[Array, Array]:
    if not _NAMES.get(module, "").startswith("linear_attn."):
        return a, b
    net = net_of(model)
    if module == "ssm_out":
        return a[:, _head_order(module, a.shape[1], net)], b
    return a, b[_head_order(module, len(b), net)]


def _mend_ollamas(keys: dict[str, Any], weights: dict[str, Weight]) -> None:
    """It counts key-value heads by layer, with none in the recurrent ones and none for a head."""
    if isinstance(heads := keys.get("attention.head_count_kv"), np.ndarray) and not heads.all():
        keys.setdefault("attention.recurrent_layers", heads == 0)
        keys["attention.head_count_kv"] = heads.max().item()


OLLAMA = Spelling(
    keys=dict.fromkeys(("rope.mrope_section", "mrope_sections"), "rope.dimension_sections"),
    tensors={"ssm_dt": "ssm_dt.bias"},
    mend=_mend_ollamas,
)
_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "nextn.eh_proj.weight": "fc.weight",
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
}
RULES = ConfigRules({"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4})


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"Qwen3_5": RULES},
        sizes=_dense_sizes,
        keys=section_keys,
        names=_NAMES,
        read=read,
        reorder=_reorder,
    )
    head = Head(of="qwen35", graph=_head, tensors=_head_tensors, marker="mtp.fc.weight")
    dense = Architecture(
        graph=qwen35,
        models="Qwen 3.5",
        features="Gated delta rule and causal convolution, gated attention",
        tiny=tiny_shape("qwen35", rotated=16, period=2, extra=DeltaNet(2, 4, 64)),
        layer_tensors=_layer_tensors,
        keys=_keys,
        spellings=(OLLAMA,),
        optional_sizes=("rotated",),
        conversion=conversion,
        head=head,
        image_token="<|image_pad|>",
    )
    mixture = replace(
        dense,
        graph=qwen35moe,
        models="Qwen3.5-35B-A3B and larger",
        features="The same, with experts and a shared expert",
        tiny=replace(dense.tiny, architecture="qwen35moe", experts=TINY_EXPERTS),
        conversion=replace(conversion, classes={"Qwen3_5Moe": RULES}, sizes=_sparse_sizes),
        head=replace(head, of="qwen35moe"),
    )
    return [dense, mixture]
