"""The tensors of the usual blocks in a GGUF file, in llama.cpp's conventions."""

from ggplug.models.kit.shape import Shape

TensorShapes = dict[str, tuple[int, ...]]


def norm_tensors(shape: Shape, *modules: str) -> TensorShapes:
    return {f"{module}.weight": (shape.width,) for module in modules}


def attention_tensors(
    shape: Shape,
    rows: dict[str, int] | None = None,
    *,
    biases: bool = False,
    normalized_heads: bool = False,
) -> TensorShapes:
    """`rows` names the input matrices, with their sizes, if they are not the usual three."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    rows = rows or {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    tensors: TensorShapes = {f"{name}.weight": (size, shape.width) for name, size in rows.items()}
    if biases:
        tensors |= {f"{name}.bias": (size,) for name, size in rows.items()}
    if normalized_heads:
        tensors |= {f"{name}_norm.weight": (shape.head_size,) for name in rows if name != "attn_v"}
    return tensors | {"attn_output.weight": (shape.width, queries)}


def glu_tensors(shape: Shape, size: int | None = None, suffix: str = "") -> TensorShapes:
    size, width = size or shape.feed_forward, shape.width
    matrices = {"gate": (size, width), "up": (size, width), "down": (width, size)}
    return {f"ffn_{name}{suffix}.weight": matrix for name, matrix in matrices.items()}


def expert_tensors(shape: Shape, *, biases: bool = False) -> TensorShapes:
    """The router and the experts, if the shape has any."""
    if not (experts := shape.experts):
        return {}
    matrices = glu_tensors(shape, experts.feed_forward, "_exps")
    tensors: TensorShapes = {"ffn_gate_inp.weight": (experts.count, shape.width)}
    tensors |= {name: (experts.count, *size) for name, size in matrices.items()}
    if biases:
        tensors |= {name.replace(".weight", ".bias"): size[:-1] for name, size in tensors.items()}
    if experts.router and experts.router.biased:
        tensors["exp_probs_b.bias"] = (experts.count,)
    if experts.shared:
        tensors |= glu_tensors(shape, experts.shared * experts.feed_forward, "_shexp")
    return tensors


def mixture_tensors(shape: Shape, layer: int) -> TensorShapes:
    """Those that `add_mixture` reads, but for its norm."""
    is_dense = not shape.experts or layer < (shape.experts.dense_layers or 0)
    return glu_tensors(shape) if is_dense else expert_tensors(shape)


def llama_tensors(shape: Shape, layer: int) -> TensorShapes:
    """All of a layer like Llama's."""
    mixer = norm_tensors(shape, "attn_norm") | attention_tensors(shape)
    return mixer | norm_tensors(shape, "ffn_norm") | glu_tensors(shape)
