"""The ops that read a weight matrix. All but the lookup are products with one input."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from ggplug.graph import Counts, Tensor, Weight, ops
from ggplug_wgpu._kernels import Launch
from ggplug_wgpu._layout import VECTOR_BYTES, ceil_div
from ggplug_wgpu._settings import Settings
from ggplug_wgpu.lowering import gemm, matvec
from ggplug_wgpu.lowering.products import Product, geometry, unpacking
from ggplug_wgpu.lowering.rows import THREADS
from ggplug_wgpu.lowering.site import MOVE, Site

Linear = (
    ops.Matmul | ops.MatmulAdd | ops.NormProject | ops.NormGlu | ops.ExpertMatmul | ops.ExpertGlu
)


def lookup(op: ops.Lookup, y: Tensor, site: Site) -> list[Launch]:
    files, constants = unpacking(op.table.dtype)
    kernel = site.kernel(f"lookup {files}", THREADS=THREADS, **constants)
    values = site.rows(y) * y.width
    given = {"ids": op.ids, "y": y, "tokens": site.rows(y), **geometry(op.table)}
    size = ceil_div(values, THREADS), MOVE * values
    return [
        site.launch(kernel, *size, weights=shard.view, shard=shard.span, **given)
        for shard in site.shards[op.table]
    ]


def workspace(op: Linear, capacity: Counts, settings: Settings) -> list[int]:
    """The GEMM's staged inputs, and with experts its tiles and their order."""
    tokens = capacity[op.x.rows]
    matrices = [weight for weight in op.operands(Weight) if len(weight.shape) > 1]
    if tokens <= settings.tuning.matvec_tokens:
        return []
    width = matrices[0].shape[-1]
    row = max(gemm.staged_bytes(matrix, settings) for matrix in matrices)
    sizes = [tokens * op.x.width // width * row]
    if isinstance(op, ops.ExpertMatmul | ops.ExpertGlu):
        choices, experts = tokens * op.ids.width, matrices[0].shape[0]
        sizes += [VECTOR_BYTES * gemm.expert_tiles(choices, experts, settings), 4 * choices]
    return sizes


def multiply(op: Linear, ys: Sequence[Tensor], site: Site) -> list[Launch]:
    products, tokens = _products(op, ys), site.rows(op.x)
    width = products[0].weight.shape[-1]
    reading: dict[str, Any] = {"x": op.x, "width": width}
    if isinstance(op, ops.NormProject | ops.NormGlu):
        reading |= {"norm": op.norm, "has_norm": True, "eps": op.eps}
    ids, routing = None, {"tokens": tokens, "readers": 1, "experts": 0}
    if isinstance(op, ops.ExpertMatmul | ops.ExpertGlu):
        ids, experts = op.ids, products[0].weight.shape[0]
        readers = ids.width * width // op.x.width
        routing = {"tokens": tokens * ids.width, "readers": readers, "experts": experts}
    if tokens > site.settings.tuning.matvec_tokens:
        return list(gemm.launches(products, reading, routing, ids, site))
    return list(matvec.launches(products, reading | routing | {"ids": ids}, tokens, site))


def matvec_name(op: Linear, ys: Sequence[Tensor], settings: Settings) -> str:
    choices = op.ids.width if isinstance(op, ops.ExpertMatmul | ops.ExpertGlu) else 1
    return matvec.name_of(_products(op, ys), choices, settings)


def _products(op: Linear, ys: Sequence[Tensor]) -> list[Product]:
    match op:
        case ops.NormProject():
            return [Product(*parts) for parts in zip_longest(op.weights, ys, op.biases)]
        case ops.NormGlu():
            return [Product(op.gate, ys[0]), Product(op.up, ys[0], gate=op.activation)]
        case ops.ExpertGlu():
            up = Product(op.up, ys[0], op.up_bias, gate=op.activation)
            return [Product(op.gate, ys[0], op.gate_bias), up]
        case ops.ExpertMatmul():
            return [Product(op.weight, ys[0], op.bias)]
        case ops.MatmulAdd(addend=Weight() as bias):
            return [Product(op.weight, ys[0], bias)]
        case ops.MatmulAdd(addend=Tensor() as residual):
            return [Product(op.weight, ys[0], residual=residual)]
    return [Product(op.weight, ys[0])]
