"""The coverage page."""

import re
from collections.abc import Iterable, Sequence

from ggplug.terminal import one_line
from ggplug_conformance.reports.matrix import LEGEND, Cell, merge
from ggplug_conformance.reports.results import Report


def markdown_page(reports: Sequence[Report]) -> str:
    rows, columns = merge(reports)
    devices = [
        (
            subject.title,
            subject.hardware,
            subject.machine,
            subject.note,
            subject.plugin,
            column.runs,
            column.verdict,
        )
        for column in columns
        for subject in [column.subject]
    ]
    cells = [
        (*row, *(f"{cell.label} {cell.precisions}" for cell in found))
        for row in rows
        for found in [[column.cells.get(row, Cell()) for column in columns]]
    ]
    paragraphs = (
        "# Coverage",
        "What each device passed in the conformance suite, not what it claims. "
        "`ggplug conformance-report` writes this page from JSON reports.",
        "## Devices",
        _table(("Device", "Hardware", "Machine", "Note", "Plugin", "Run", "Result"), devices),
        "## Cases",
        LEGEND,
        _table(("Op", "Type", *(column.subject.title for column in columns)), cells),
    )
    return "\n\n".join(paragraphs) + "\n"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (head, ["---"] * len(head), *rows)
    return "\n".join(f"| {' | '.join(map(_text, line))} |" for line in lines)


def _text(text: str) -> str:
    """Escapes what could start markup or a link. An underscore inside a word cannot."""
    special = r"[\\`*\[\]<>|&~!$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", one_line(text.strip()))
