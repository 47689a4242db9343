"""Writes ggplug_ops.h from the op definitions: `python scripts/op_header.py`."""

import inspect
import textwrap

from ggplug.backend import INCLUDE_FOLDER
from ggplug.backend._c_structs import members
from ggplug.graph import Activation, Extent, Op, ops

INTRODUCTION = """\
/* Each op's arguments. Written by `python scripts/op_header.py`, from the ops' definitions.
 *
 * docs/ops.md has each op's whole meaning. An argument that is not set has its default, which
 * for None is NULL or 0. A release only adds ops, and arguments at the end of a struct.
 */
// clang-format off
#ifndef GGPLUG_OPS_H
#define GGPLUG_OPS_H"""


def header() -> str:
    enums = [
        f"enum {{ {', '.join(f'GGPLUG_{each.name}' for each in kind)} }};"
        for kind in (Extent, Activation)
    ]
    classes = sorted((getattr(ops, name) for name in ops.__all__), key=lambda op: op.name)
    return "\n\n".join([INTRODUCTION, "\n".join(enums), *map(struct, classes), "#endif\n"])


def struct(op: type[Op]) -> str:
    formula = str(inspect.getdoc(op)).partition("\n\n")[0]
    comment = "\n * ".join(textwrap.wrap(formula, 94))
    lines = "".join(f"    {member.spelling}{member.name};\n" for member in members(op))
    lines = f"    uint32_t struct_size;\n{lines}"
    return f"/* {comment} */\ntypedef struct {{\n{lines}}} ggplug_{op.name};"


if __name__ == "__main__":
    (INCLUDE_FOLDER / "ggplug_ops.h").write_bytes(header().encode())
