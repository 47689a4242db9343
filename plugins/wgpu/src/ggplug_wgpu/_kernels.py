"""Joins a kernel's WGSL files and constants, and reads its bindings and parameters off them."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from ggplug_wgpu._settings import Feature, Settings

_BINDING = re.compile(r"@binding\((\d+)\) var<storage, (read|read_write)> (\w+)")
_PARAMS = re.compile(r"struct Params \{(.*?)\}", re.DOTALL)
_FIELD = re.compile(r"^ +(\w+): (\w+),", re.MULTILINE)
_FORMATS = {"u32": "I", "f32": "f", "vec2u": "II", "vec4u": "IIII"}


@dataclass(frozen=True)
class Kernel:
    """One pipeline. A constant that is a string names a type."""

    files: tuple[str, ...]
    constants: tuple[tuple[str, int | str], ...]

    def source(self) -> str:
        lines = ["enable f16;"] * ("f16" in dict(self.constants).values())
        for name, value in self.constants:
            literal = str(value).lower() if isinstance(value, bool) else f"{value}u"
            kind = f"alias {name} = {value};" if isinstance(value, str) else None
            lines.append(kind or f"const {name} = {literal};")
        return "\n".join([*lines, *map(read_file, self.files)])


def kernel(names: str, settings: Settings, **constants: int | str) -> Kernel:
    """The kernel in these files. THREADS is the size of its workgroups."""
    entry = "no_subgroups"
    if "teams" in names.split() and Feature.SUBGROUPS in settings.features:
        entry, constants["SUBGROUP"] = "subgroups", settings.subgroup_size or 0
    return Kernel((*names.split(), entry, "common"), tuple(constants.items()))


@cache
def read_file(name: str) -> str:
    return (files(__package__) / "kernels" / f"{name}.wgsl").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Launch:
    """A kernel over a 1-D grid of workgroups. `work` estimates its time, in multiply-adds.

    `arguments` has the kernel's bindings and parameters by name. Those left out are empty or zero.
    A type stands for its codebook.
    """

    kernel: Kernel
    groups: int
    work: int
    arguments: Mapping[str, Any]


class Signature:
    """A kernel's bindings and parameters, parsed from its source."""

    def __init__(self, source: str) -> None:
        found = _BINDING.findall(source)
        self.bindings = {name: int(number) for number, _, name in found}
        self.writable = {int(number): access != "read" for number, access, _ in found}
        (body,) = _PARAMS.findall(source)
        self._fields = {name: _FORMATS[kind] for name, kind in _FIELD.findall(body)}
        # Wider fields come first, so only the end needs padding.
        codes, widest = "".join(self._fields.values()), max(map(len, self._fields.values()))
        self._struct = struct.Struct(f"<{codes}{-len(codes) % widest * 4}x")
        self.immediate_bytes = self._struct.size
        self.names = {*self.bindings, *self._fields}

    def immediates(self, arguments: Mapping[str, Any]) -> bytes:
        values: list[float] = []
        for name, codes in self._fields.items():
            given = arguments.get(name) or 0
            listed = given if isinstance(given, tuple | list) else (given,)
            values += (*listed, 0, 0, 0, 0)[: len(codes)]
        return self._struct.pack(*values)
