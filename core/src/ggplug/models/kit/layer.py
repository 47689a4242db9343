"""One layer's sizes and weights, and the smallest steps that are made of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod

from ggplug.errors import ModelError
from ggplug.graph import Tensor, Weight, ops
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.step import OUTPUT_ROWS, Step


@dataclass(frozen=True)
class Layer:
    """Names are given without `blk.N.`, and a module's name without `.weight` or `.bias`."""

    model: Checkpoint
    g: Step
    index: int
    is_last_writer: bool

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        return self.model.size(key, default, least=least, layer=self.index)

    def head_counts(self) -> tuple[int, int]:
        """The query heads, and the key-value heads that they share."""
        heads = self.size("attention.head_count")
        kv_heads = self.size("attention.head_count_kv", heads)
        if heads % kv_heads:
            raise ModelError(f"{heads} heads cannot share {kv_heads} key-value heads")
        return heads, kv_heads

    def slides(self, period: int) -> bool:
        """Whether attention has a window here. By default, each `period`th layer has none."""
        key = "attention.sliding_window_pattern"
        pattern = self.size(key, period, least=0)
        if self.model.is_array(key):
            return bool(pattern)
        return pattern == 0 or (self.index + 1) % pattern > 0

    def name(self, tensor: str) -> str:
        return f"blk.{self.index}.{tensor}"

    def has(self, module: str) -> bool:
        return self.model.has(self.name(f"{module}.weight"))

    def weight(self, module: str, *shape: int) -> Weight:
        return self.model.weight(self.name(f"{module}.weight"), *shape)

    def vector(self, tensor: str, *shape: int) -> Weight:
        """A tensor of any shape as one run of values, which is how ops take taps and biases."""
        return replace(self.model.weight(self.name(tensor), *shape), shape=(prod(shape),))

    def optional(self, tensor: str, *shape: int) -> Weight | None:
        return self.vector(tensor, *shape) if self.model.has(self.name(tensor)) else None

    def split(self, module: str, *rows: int) -> tuple[Weight, ...]:
        """The matrices that one tensor holds, one below another."""
        whole = self.weight(module, sum(rows), self.model.width)
        edges = pairwise(accumulate(rows, initial=0))
        return tuple(
            whole.cut(f"{whole.name}[{start}:{stop}]", start, stop) for start, stop in edges
        )

    def siblings(self, fused: str, **rows: int) -> tuple[Weight, ...]:
        """Matrices with one input. A file holds them apart, or together as `fused`."""
        if self.has(fused):
            return self.split(fused, *rows.values())
        return tuple(self.weight(name, count, self.model.width) for name, count in rows.items())

    def norm(self, x: Tensor, module: str, size: int | None = None) -> Tensor:
        return self.g(ops.RmsNorm(x, self.weight(module, size or x.width), self.model.eps))

    def layer_norm(self, x: Tensor, module: str) -> Tensor:
        weight, bias = self.weight(module, x.width), self.vector(f"{module}.bias", x.width)
        return self.g(ops.LayerNorm(x, weight, bias, self.model.eps))

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None) -> Tensor:
        return self.g(ops.MatmulAdd(x, weight, bias) if bias else ops.Matmul(x, weight))

    def project(self, x: Tensor, module: str, outputs: int | None = None) -> Tensor:
        """To `outputs` values, or else to the model's width. It adds no bias."""
        return self.g(ops.Matmul(x, self.weight(module, outputs or self.model.width, x.width)))

    def add_projection(self, x: Tensor, y: Tensor, module: str) -> Tensor:
        """x + y · weightᵀ + bias"""
        x = self.g(ops.MatmulAdd(y, self.weight(module, x.width, y.width), x))
        bias = self.optional(f"{module}.bias", x.width)
        return self.g(ops.Add(x, bias)) if bias else x

    def wanted(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Once the last state is written, only the rows that give logits go on."""
        if not self.is_last_writer:
            return tensors
        return tuple(self.g(ops.Gather(tensor, OUTPUT_ROWS)) for tensor in tensors)


def layers(
    model: Checkpoint, g: Step, readers: int = 0, *, all_rows: bool = False
) -> Iterator[Layer]:
    """Each layer in turn. The nodes that are added meanwhile belong to it.

    The last `readers` layers write no state. With `all_rows`, `Layer.wanted` drops none.
    """
    all_rows = all_rows or g.pooling == "mean" or bool(g.pooling and readers)
    for index in range(model.layers):
        g.layer = index
        yield Layer(model, g, index, index == model.layers - readers - 1 and not all_rows)
    g.layer = None
