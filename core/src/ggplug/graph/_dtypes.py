"""Element and block types, numbered as in GGUF."""

from enum import Enum
from typing import Self

from ggplug.errors import InputError


class DType(Enum):
    """A type that stores `block_size` values in `block_bytes` bytes. Its value is its GGUF id.

    The `gguf` package has most of this table, but importing it would slow every start.
    """

    block_size: int
    block_bytes: int

    def __new__(cls, gguf_id: int, block_size: int = 0, block_bytes: int = 0) -> Self:
        member = object.__new__(cls)
        member._value_ = gguf_id
        member.block_size = block_size
        member.block_bytes = block_bytes
        return member

    F32 = 0, 1, 4
    F16 = 1, 1, 2
    Q4_0 = 2, 32, 18
    Q4_1 = 3, 32, 20
    Q5_0 = 6, 32, 22
    Q5_1 = 7, 32, 24
    Q8_0 = 8, 32, 34
    Q2_K = 10, 256, 84
    Q3_K = 11, 256, 110
    Q4_K = 12, 256, 144
    Q5_K = 13, 256, 176
    Q6_K = 14, 256, 210
    IQ2_XXS = 16, 256, 66
    IQ2_XS = 17, 256, 74
    IQ3_XXS = 18, 256, 98
    IQ1_S = 19, 256, 50
    IQ4_NL = 20, 32, 18
    IQ3_S = 21, 256, 110
    IQ2_S = 22, 256, 82
    IQ4_XS = 23, 256, 136
    I8 = 24, 1, 1
    I16 = 25, 1, 2
    I32 = 26, 1, 4
    I64 = 27, 1, 8
    F64 = 28, 1, 8
    IQ1_M = 29, 256, 56
    BF16 = 30, 1, 2
    TQ1_0 = 34, 256, 54
    TQ2_0 = 35, 256, 66
    MXFP4 = 39, 32, 17
    NVFP4 = 40, 64, 36
    Q1_0 = 41, 128, 18
    Q2_0 = 42, 64, 18
    F8_E4M3 = 43, 1, 1

    @classmethod
    def parse(cls, name: str) -> "DType":
        """The type of that name, in any letter case."""
        try:
            return cls[name.upper()]
        except KeyError:
            known = ", ".join(cls.__members__)
            raise InputError(f"unknown type {name!r}; the known types are {known}") from None

    def nbytes(self, count: int) -> int:
        """The bytes that hold `count` values, a whole number of blocks."""
        return count // self.block_size * self.block_bytes

    def __repr__(self) -> str:
        return f"DType.{self.name}"
