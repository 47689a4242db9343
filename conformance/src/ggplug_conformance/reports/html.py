"""One page that needs no other file and no script."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby

from ggplug.terminal import printable
from ggplug_conformance.reports.matrix import LEGEND, Cell, Column, merge
from ggplug_conformance.reports.results import Outcome, Report, Result


class _Markup(str):
    """HTML made by `_tag`. Other strings are escaped, so a plugin's text cannot become markup."""


def _tag(name: str, *content: str | Iterable[str], **attributes: str) -> _Markup:
    parts = (piece for part in content for piece in ([part] if isinstance(part, str) else part))
    inner = "".join(
        part if isinstance(part, _Markup) else escape(printable(part)) for part in parts
    )
    spelled = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    return _Markup(f"<{name}{spelled}>{inner}</{name}>")


def html_page(reports: Sequence[Report]) -> str:
    rows, columns = merge(reports)
    bodies = []
    for op, own in groupby(rows, key=lambda row: row[0]):
        lines = [
            [_tag("th", row[1]), *(_cell(column.cells.get(row, Cell())) for column in columns)]
            for row in own
        ]
        lines[0].insert(0, _tag("th", op, rowspan=str(len(lines))))
        bodies.append(_tag("tbody", (_tag("tr", line) for line in lines)))
    devices = _heading("Device", "Result", "Hardware", "Plugin", "Run")
    body = _tag(
        "body",
        _tag("h1", "ggplug conformance"),
        _tag("table", devices, _tag("tbody", map(_device, columns))),
        *(_failures(column) for column in columns),
        *(_reach(report) for report in reports if report.reach),
        _tag("p", LEGEND, " Open a cell for its cases."),
        _tag(
            "table", _heading("Op", "Type", *(column.subject.title for column in columns)), bodies
        ),
    )
    style = (files(__package__) / "page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>ggplug conformance</title><style>\n{style}</style></head>{body}</html>\n"
    )


def _failures(column: Column) -> list[_Markup]:
    failed = [own for cell in column.cells.values() for own in cell.results if own.command]
    heading = _tag("h2", f"Failures of {column.subject.title}")
    return [heading, _tag("ul", map(_case, failed))] if failed else []


def _reach(report: Report) -> list[_Markup]:
    heading = _tag("h2", f"What {report.subject.title} runs")
    return [heading, _tag("ul", (_tag("li", line) for line in report.reach.splitlines()))]


def _heading(*titles: str) -> _Markup:
    return _tag("thead", _tag("tr", (_tag("th", title) for title in titles)))


def _device(column: Column) -> _Markup:
    subject = column.subject
    return _tag(
        "tr",
        _tag("th", subject.title),
        _tag("td", column.verdict, class_=column.status),
        _tag("td", "; ".join(filter(None, (subject.hardware, subject.machine, subject.note)))),
        _tag("td", subject.plugin),
        _tag("td", column.runs),
    )


def _cell(cell: Cell) -> _Markup:
    if not cell.results:
        return _tag("td", cell.label, class_=cell.status)
    worst_first = sorted(cell.results, key=lambda result: -list(Outcome).index(result.outcome))
    summary = _tag("summary", cell.label, " ", _tag("small", cell.precisions))
    details = _tag("details", summary, _tag("ul", map(_case, worst_first)))
    return _tag("td", details, class_=cell.status)


def _case(result: Result) -> _Markup:
    return _tag(
        "li",
        _tag("b", result.outcome),
        " ",
        _tag("code", result.id),
        " ",
        _tag("small", result.figures),
        [_tag("pre", result.detail)] if result.detail else [],
        [_tag("pre", result.command, class_="command")] if result.command else [],
    )
