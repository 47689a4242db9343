"""Results as plain text."""

from collections import Counter
from collections.abc import Sequence
from textwrap import indent, shorten

from ggplug.terminal import one_line, print_columns, printable
from ggplug_conformance.reports.matrix import cells_of
from ggplug_conformance.reports.results import Outcome, Result, tally

MAX_REASONS = 3


def failure_text(result: Result) -> str:
    detail = indent(f"{result.detail}\nrepeat: {result.command}", "    ")
    return printable(f"{result.outcome.upper()} {result.id}\n{detail}")


def print_summary(results: Sequence[Result]) -> None:
    """A line for each op, with the device's commonest reasons for what it does not support."""
    rows = []
    for (op, _), cell in cells_of(results, depth=1).items():
        reasons = Counter(
            result.detail for result in cell.results if result.outcome is Outcome.UNSUPPORTED
        )
        shown = [
            shorten(one_line(reason), 90, placeholder=" …")
            for reason, _ in reasons.most_common(MAX_REASONS)
        ]
        more = [f"{len(reasons) - MAX_REASONS} more"] if len(reasons) > MAX_REASONS else []
        rows.append((op, tally(cell.results), cell.precisions, "; ".join(shown + more)))
    print_columns(rows)
