"""Runs of ops that are worth one kernel. Models are written in these, so nothing is matched."""

from dataclasses import dataclass

from ggplug.graph._graph import Builder, Fused
from ggplug.graph._operands import KVCache, Tensor, Weight
from ggplug.graph.ops._attention import KVWrite, Rope, require_recent
from ggplug.graph.ops._elementwise import Activation, Add, Glu
from ggplug.graph.ops._experts import ExpertMatmul
from ggplug.graph.ops._linear import Hadamard, Matmul, RmsNorm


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
    activation: Activation = Activation.SILU

    def decompose(self, g: Builder) -> tuple[Tensor, ...]:
        gate, up = g.add(NormProject(self.x, self.norm, self.eps, (self.gate, self.up)))
        self.require(gate.width == up.width, "gate and up must have one shape")
        return g.add(Glu(gate, up, self.activation))


@dataclass(frozen=True)
class ExpertGlu(Fused):
    """y = glu(expert_matmul(x, gate), expert_matmul(x, up))"""

    x: Tensor
    gate: Weight
    up: Weight
    ids: Tensor
    activation: Activation = Activation.SILU
    gate_bias: Weight | None = None
    up_bias: Weight | None = None

    def decompose(self, g: Builder) -> tuple[Tensor, ...]:
        self.require(self.gate.shape == self.up.shape, "gate and up must have one shape")
        gate = g(ExpertMatmul(self.x, self.gate, self.ids, self.gate_bias))
        up = g(ExpertMatmul(self.x, self.up, self.ids, self.up_bias))
        return g.add(Glu(gate, up, self.activation))


@dataclass(frozen=True)
class RopeKVWrite(Fused):
    """y = rope(q), and writes rope(k) and v to the cache

    Where `q_norm` or `k_norm` is set, each head of q or k passes through rms_norm first. With
    `key_hadamard`, q and k pass through a hadamard of that size after rope, and with
    `value_hadamard`, v does. With `recent`, k and v are written there too.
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
    magnitude: float = 1.0
    key_hadamard: int | None = None
    value_hadamard: int | None = None
    recent: KVCache | None = None
    recent_table: Tensor | None = None

    def decompose(self, g: Builder) -> tuple[Tensor, ...]:
        cache, head_size = self.cache, self.cache.key_size
        require_recent(self, cache, self.page_table, self.recent, self.recent_table)

        def mixed(x: Tensor, head: int, size: int | None) -> Tensor:
            self.require(not size or head % size == 0, "a hadamard must tile a head")
            return x if size is None else g(Hadamard(x, size))

        def rotated(x: Tensor, norm: Weight | None) -> Tensor:
            if norm:
                self.require(norm.shape == (head_size,), "a head norm must be as long as a head")
                self.require(self.eps is not None, "a head norm needs eps")
                x = g(RmsNorm(x, norm, self.eps or 0.0))
            rope = (self.frequencies, head_size, self.interleaved, self.magnitude)
            return mixed(g(Rope(x, self.positions, *rope)), head_size, self.key_hadamard)

        q, k = rotated(self.q, self.q_norm), rotated(self.k, self.k_norm)
        v = mixed(self.v, cache.value_size, self.value_hadamard)
        g.add(KVWrite(cache, k, v, self.positions, self.sequences, self.page_table))
        if self.recent and self.recent_table:
            g.add(KVWrite(self.recent, k, v, self.positions, self.sequences, self.recent_table))
        return (q,)
