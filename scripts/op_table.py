"""Prints docs/ops.md from the op definitions: `python scripts/op_table.py > docs/ops.md`."""

import inspect
import re
import sys
from dataclasses import MISSING, Field, fields
from typing import Any

from ggplug.graph import Fused, Op, ops

INTRODUCTION = """\
# Ops

<!-- Written by `python scripts/op_table.py > docs/ops.md`. Edit the definitions, not this page. -->

A device lists the ops that it knows by these names, with the arguments that it understands. An
argument at its default is not passed. A primitive means what its NumPy reference computes
(`ops.Matmul.reference`). A fused op means its pieces, which a device that lacks it gets instead.

Activations are F32 matrices with one row per token, and heads lie side by side in a row. Indices
are I32, and core keeps them in range. A weight matrix is (outputs, inputs).
"""


def page() -> str:
    classes: list[type[Op]] = [getattr(ops, name) for name in ops.__all__]
    classes.sort(key=lambda op: (issubclass(op, Fused), op.name))
    table = ["| Op | Kind | Arguments |", "|---|---|---|"]
    table += [
        f"| [`{op.name}`](#{op.name}) | {'fused' if issubclass(op, Fused) else 'primitive'} | "
        f"{', '.join(field.name for field in fields(op))} |"
        for op in classes
    ]
    modules = map(inspect.getmodule, (ops.Attention, ops.GatedDelta, ops.SpanMean))
    addressing = [str(inspect.getdoc(module)).partition("\n\n")[2] for module in modules]
    blocks = [INTRODUCTION.strip(), *addressing, "\n".join(table), *map(section, classes)]
    return "\n\n".join(blocks) + "\n"


def section(op: type[Op]) -> str:
    formula, _, notes = str(inspect.getdoc(op)).partition("\n\n")
    signature = "".join(f"    {argument(field)},\n" for field in fields(op))
    heading = f"## {op.name}\n\n```text\nops.{op.__name__}(\n{signature})\n\n{formula}\n```"
    return f"{heading}\n\n{notes}".strip()


def argument(field: Field[Any]) -> str:
    kind = re.sub(r"(\w+\.)+(?=\w)", "", inspect.formatannotation(field.type))
    return f"{field.name}: {kind}" + ("" if field.default is MISSING else f" = {field.default}")


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
