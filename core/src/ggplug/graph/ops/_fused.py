"""Runs of ops that are worth one kernel. Models are written in these, so nothing is matched."""

from dataclasses import dataclass

from ggplug.graph._graph import Builder, Fused
from ggplug.graph._operands import KVCache, Tensor, Weight
from ggplug.graph.ops._attention import KVWrite, Rope
from ggplug.graph.ops._linear import Add, Glu, Matmul, RmsNorm


@dataclass(frozen=True)
class MatmulAdd(Fused):
    """y = x · weightᵀ + addend, where the addend is a residual or a bias"""

    x: Tensor
    weight: Weight
    addend: Tensor | Weight

    def decompose(self, g: Builder) -> tuple[Tensor, ...]:
        return g.add(Add(g(Matmul(self.x, self.weight)), self.addend))


@dataclass(frozen=True)
class NormProject(Fused):
    """y[i] = rms_norm(x) · weights[i]ᵀ + biases[i], for sibling weights whose types may differ

    `biases` is empty, or has one entry, which may be None, for each weight.
    """

    x: Tensor
    norm: Weight
    eps: float
    weights: tuple[Weight, ...]
    biases: tuple[Weight | None, ...] = ()

    def decompose(self, g: Builder) -> tuple[Tensor, ...]:
        biases = self.biases or (None,) * len(self.weights)
        self.require(0 < len(self.weights) == len(biases), "needs weights, and as many biases")
        x = g(RmsNorm(self.x, self.norm, self.eps))
        return tuple(
            g(MatmulAdd(x, weight, bias) if bias else Matmul(x, weight))
            for weight, bias in zip(self.weights, biases, strict=True)
        )


@dataclass(frozen=True)
class NormGlu(Fused):
    """y = glu(rms_norm(x) · gateᵀ, rms_norm(x) · upᵀ)"""

    x: Tensor
    norm: Weight
    eps: float
    gate: Weight
    up: Weight

    def decompose(self, g: Builder) -> tuple[Tensor, ...]:
        gate, up = g.add(NormProject(self.x, self.norm, self.eps, (self.gate, self.up)))
        return g.add(Glu(gate, up))


@dataclass(frozen=True)
class RopeKVWrite(Fused):
    """y = rope(q), and writes rope(k) and v to the cache

    Where `q_norm` or `k_norm` is set, each head of q or k passes through rms_norm first.
    """

    cache: KVCache
    q: Tensor
    k: Tensor
    v: Tensor
    positions: Tensor
    sequences: Tensor
    page_table: Tensor
    frequencies: Weight
    interleaved: bool
    q_norm: Weight | None = None
    k_norm: Weight | None = None
    eps: float | None = None

    def decompose(self, g: Builder) -> tuple[Tensor, ...]:
        head_size = self.cache.key_size

        def rotated(x: Tensor, norm: Weight | None) -> Tensor:
            if norm:
                self.require(norm.shape == (head_size,), "a head norm must be as long as a head")
                self.require(self.eps is not None, "a head norm needs eps")
                x = g(RmsNorm(x, norm, self.eps or 0.0))
            return g(Rope(x, self.positions, self.frequencies, head_size, self.interleaved))

        q, k = rotated(self.q, self.q_norm), rotated(self.k, self.k_norm)
        g.add(KVWrite(self.cache, k, self.v, self.positions, self.sequences, self.page_table))
        return (q,)
