"""Joins a kernel's WGSL files and constants, and reads its bindings and parameters off them.

kernels/common.wgsl has the rules that they follow.
"""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from ggplug_wgpu._native import Access, View
from ggplug_wgpu._settings import Feature, Settings

_BINDING = re.compile(r"@binding\((\d+)\) var<([^>]+)> (\w+)")
_ACCESSES = {
    "uniform": Access.UNIFORM,
    "storage, read": Access.READ,
    "storage, read_write": Access.WRITE,
}
_DEFINITION = re.compile(r"^(?:fn|const|alias) (\w+)", re.MULTILINE)
_FIELD = re.compile(r"^ +(\w+): (\w+),", re.MULTILINE)
_FORMATS = {"u32": "I", "f32": "f", "vec2u": "II", "vec4u": "IIII"}
# The analysis cannot tell that a subgroup's index is the same in all its threads.
MATRIX_DIRECTIVE = "diagnostic(off, chromium.subgroup_matrix_uniformity);"


@dataclass(frozen=True)
class Kernel:
    """One pipeline. A constant that is a string names a type.

    `second_files` are added with `second_` before each name that they define.
    """

    files: tuple[str, ...]
    constants: tuple[tuple[str, int | str], ...]
    second_files: tuple[str, ...] = ()

    @property
    def uses_matrices(self) -> bool:
        return "matrices" in self.files

    def source(self) -> str:
        lines = ["enable f16;"] * ("f16" in dict(self.constants).values())
        lines += [MATRIX_DIRECTIVE] * self.uses_matrices
        for name, value in self.constants:
            literal = str(value).lower() if isinstance(value, bool) else f"{value}u"
            kind = f"alias {name} = {value};" if isinstance(value, str) else None
            lines.append(kind or f"const {name} = {literal};")
        lines += map(read_file, self.files)
        if second := "\n".join(map(read_file, self.second_files)):
            names = "|".join(_DEFINITION.findall(second))
            lines.append(re.sub(rf"\b({names})\b", r"second_\1", second))
        return "\n".join(lines)


def kernel(names: str, settings: Settings, **constants: int | str) -> Kernel:
    """The kernel in these files. THREADS is the size of its workgroups."""
    entry, listed = "no_subgroups", names.split()
    if "matrices" in listed or ("teams" in listed and Feature.SUBGROUPS in settings.features):
        entry, constants["SUBGROUP"] = "subgroups", settings.subgroup_size or 0
    return Kernel((*listed, entry, "common"), tuple(constants.items()))


@cache
def read_file(name: str) -> str:
    return (files(__package__) / "kernels" / f"{name}.wgsl").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Joined:
    """Weights from different buffers, which a kernel reads end to end through one binding."""

    views: tuple[View, ...]


@dataclass(frozen=True)
class Launch:
    """A kernel over a 1-D grid of workgroups. `work` estimates its time, in multiply-adds.

    `arguments` has the kernel's bindings and parameters by name. Those left out are empty or zero.
    A type stands for its codebook, and a `Joined` for a copy of its views.
    """

    kernel: Kernel
    groups: int
    work: int
    arguments: Mapping[str, Any]


class Record:
    """A struct of a kernel's source. It is empty if the kernel has none of that name."""

    def __init__(self, source: str, name: str) -> None:
        body = "".join(re.findall(rf"struct {name} \{{(.*?)\}}", source, re.DOTALL))
        self.fields = {field: _FORMATS[kind] for field, kind in _FIELD.findall(body)}
        # Wider fields come first, so only the end needs padding.
        codes, widest = (
            "".join(self.fields.values()),
            max(map(len, self.fields.values()), default=1),
        )
        self._struct = struct.Struct(f"<{codes}{-len(codes) % widest * 4}x")
        self.nbytes = self._struct.size

    def pack(self, arguments: Mapping[str, Any]) -> bytes:
        values: list[float] = []
        for name, codes in self.fields.items():
            given = arguments.get(name) or 0
            listed = given if isinstance(given, tuple | list) else (given,)
            values += (*listed, 0, 0, 0, 0)[: len(codes)]
        return self._struct.pack(*values)


class Signature:
    """A kernel's bindings and parameters, parsed from its source."""

    def __init__(self, source: str) -> None:
        found = _BINDING.findall(source)
        self.bindings = {name: int(number) for number, _, name in found}
        self.accesses = {int(number): _ACCESSES[space] for number, space, _ in found}
        self.params, self.fixed = Record(source, "Params"), Record(source, "Fixed")
        self.names = {*self.bindings, *self.params.fields, *self.fixed.fields}
