"""Ops that treat each value on its own."""

from dataclasses import dataclass
from enum import StrEnum
from math import erfc, inf

import numpy as np

from ggplug.graph._graph import Primitive
from ggplug.graph._operands import Array, Tensor, Weight
from ggplug.graph.ops._rules import has_rank, is_floats


class Activation(StrEnum):
    """How `Glu` gates. More may appear, so a device accepts them from a list."""

    SILU = "silu"
    GELU = "gelu"
    SIGMOID = "sigmoid"
    CLAMPED_SILU = "clamped_silu"


def sigmoid(x: Array) -> Array:
    y: Array = np.exp(-np.logaddexp(0, -x))
    return y


def _match(x: Tensor, other: Tensor | Weight) -> bool:
    if isinstance(other, Weight):
        return is_floats(x) and has_rank(other, 1) and other.shape == x.row_shape
    return is_floats(x) and is_floats(other, x.rows, x.width)


@dataclass(frozen=True)
class Add(Primitive):
    """y = x + addend, where the addend is a tensor like x, or a vector that is added to each row"""

    x: Tensor
    addend: Tensor | Weight

    def results(self) -> tuple[Tensor, ...]:
        self.require(_match(self.x, self.addend), "the addend must match x or one row of it")
        return (self.x,)

    @staticmethod
    def reference(x: Array, addend: Array) -> Array:
        y: Array = x + addend
        return y


@dataclass(frozen=True)
class Mul(Primitive):
    """y = x × factor, where the factor is a tensor like x, or a vector that multiplies each row"""

    x: Tensor
    factor: Tensor | Weight

    def results(self) -> tuple[Tensor, ...]:
        self.require(_match(self.x, self.factor), "the factor must match x or one row of it")
        return (self.x,)

    @staticmethod
    def reference(x: Array, factor: Array) -> Array:
        y: Array = x * factor
        return y


@dataclass(frozen=True)
class Scale(Primitive):
    """y = factor × x, or with a `cap`, cap × tanh(factor × x / cap)"""

    x: Tensor
    factor: float
    cap: float | None = None

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x), "x must be an F32 matrix")
        self.require(self.cap is None or self.cap > 0, "a cap must be positive")
        return (self.x,)

    @staticmethod
    def reference(x: Array, factor: float, cap: float | None = None) -> Array:
        y: Array = cap * np.tanh(factor * x / cap) if cap else factor * x
        return y


@dataclass(frozen=True)
class Glu(Primitive):
    """y = gate × σ(gate) × up, where σ(x) = 1 / (1 + exp(−x))

    That is the activation `silu`. The others are:

    - `gelu`: gate × σ(sqrt(8 / π) × (gate + 0.044715 gate³)) × up, which is GELU's tanh form.
    - `sigmoid`: σ(gate) × up. Here alone, the gate may be one value for a whole row.
    - `clamped_silu`: g × σ(1.702 g) × (clamp(up, −7, 7) + 1), where g = min(gate, 7).
    """

    gate: Tensor
    up: Tensor
    activation: Activation = Activation.SILU

    def results(self) -> tuple[Tensor, ...]:
        gate, up = self.gate, self.up
        width = 1 if self.activation is Activation.SIGMOID and gate.width == 1 else up.width
        self.require(is_floats(up) and is_floats(gate, up.rows, width), "shapes must match")
        return (up,)

    @staticmethod
    def reference(gate: Array, up: Array, activation: Activation = Activation.SILU) -> Array:
        y: Array
        match activation:
            case Activation.SILU:
                y = gate * sigmoid(gate) * up
            case Activation.GELU:
                y = gate * sigmoid((8 / np.pi) ** 0.5 * (gate + 0.044715 * gate * gate * gate)) * up
            case Activation.SIGMOID:
                y = sigmoid(gate) * up
            case Activation.CLAMPED_SILU:
                gate = np.minimum(gate, 7)
                y = gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)
        return y


@dataclass(frozen=True)
class Gelu(Primitive):
    """y = x × σ(sqrt(8 / π) × (x + 0.044715 x³)), or if `exact`, x × (1 + erf(x / √2)) / 2"""

    x: Tensor
    exact: bool

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x), "x must be an F32 matrix")
        return (self.x,)

    @staticmethod
    def reference(x: Array, exact: bool) -> Array:
        if not exact:
            return Glu.reference(x, np.ones(1, x.dtype), Activation.GELU)
        y: Array = x * np.frompyfunc(erfc, 1, 1)(x * -(0.5**0.5)).astype(x.dtype) / 2
        return y


@dataclass(frozen=True)
class Clamp(Primitive):
    """y = min(max(x, low), high)"""

    x: Tensor
    low: float
    high: float

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x), "x must be an F32 matrix")
        self.require(-inf < self.low <= self.high < inf, "the bounds must be finite and in order")
        return (self.x,)

    @staticmethod
    def reference(x: Array, low: float, high: float) -> Array:
        y: Array = np.clip(x, low, high)
        return y
