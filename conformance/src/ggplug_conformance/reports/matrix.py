"""Merges reports into one table: a row for each op and type, and a column for each subject."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ggplug_conformance.reports.results import Outcome, Report, Result, Subject, tally

Row = tuple[str, str]


@dataclass(frozen=True)
class Cell:
    results: Sequence[Result] = ()

    @property
    def status(self) -> str:
        outcomes = {result.outcome for result in self.results}
        if any(outcome.failed for outcome in outcomes):
            return "failed"
        return "partial" if len(outcomes) > 1 else str(next(iter(outcomes), "absent"))

    @property
    def label(self) -> str:
        passed = sum(result.outcome is Outcome.PASSED for result in self.results)
        marks = {"passed": "✓", "partial": "◐", "unsupported": "○", "failed": "✗"}
        return f"{marks[self.status]} {passed}/{len(self.results)}" if self.results else "not run"

    @property
    def precisions(self) -> str:
        return ", ".join(sorted({result.precision for result in self.results} - {""}))


@dataclass(frozen=True)
class Column:
    subject: Subject
    runs: str
    results: Sequence[Result]
    cells: dict[Row, Cell]
    partial: bool

    @property
    def verdict(self) -> str:
        return "PARTIAL, not a pass: " * self.partial + (tally(self.results) or "no case ran")

    @property
    def status(self) -> str:
        status = Cell(self.results).status
        return "partial" if self.partial and status != "failed" else status


LEGEND = (
    "Each cell counts the cases that passed, of those that ran: ✓ all passed, ◐ the others are "
    "unsupported, ○ all are unsupported, ✗ some failed. Beside it is the precision that the device "
    "declared and was held to."
)


def merge(reports: Sequence[Report]) -> tuple[list[Row], list[Column]]:
    """If several reports on one subject have the same case, its worst outcome is kept."""
    columns = [
        _column(subject, [report for report in reports if report.subject == subject])
        for subject in dict.fromkeys(report.subject for report in reports)
    ]
    rows = dict.fromkeys(row for column in columns for row in column.cells)
    return sorted(rows, key=lambda row: (row[0] in ("contract", "model"), row[0])), columns


def cells_of(results: Iterable[Result], depth: int = 2) -> dict[Row, Cell]:
    """The results by op and type, or with a `depth` of one by op alone."""
    groups: dict[Row, list[Result]] = {}
    for result in results:
        op, kind, *_ = *result.id.split("/")[:depth], ""
        groups.setdefault((op, kind), []).append(result)
    return {row: Cell(group) for row, group in groups.items()}


def _column(subject: Subject, reports: Sequence[Report]) -> Column:
    worst: dict[str, Result] = {}
    for result in (result for report in reports for result in report.results):
        rivals = (result, worst.get(result.id, result))
        worst[result.id] = max(rivals, key=lambda result: list(Outcome).index(result.outcome))
    runs = (
        f"{report.tier} tier of suite {report.suite}, seed {report.seed}, {report.date}"
        for report in reports
    )
    results = list(worst.values())
    partial = any(report.partial for report in reports)
    return Column(subject, "; ".join(dict.fromkeys(runs)), results, cells_of(results), partial)
