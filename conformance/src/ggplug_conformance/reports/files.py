"""The flags that name report files, and the writing of those files."""

import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

from ggplug.errors import InputError
from ggplug.formats.atomic import replacing
from ggplug_conformance.reports.html import html_page
from ggplug_conformance.reports.markdown import markdown_page
from ggplug_conformance.reports.results import Report, Result

_WRITERS = {
    "json": lambda reports: reports[0].to_json(),
    "html": html_page,
    "markdown": markdown_page,
}


def outputs(args: Namespace, inputs: Iterable[str] = ()) -> dict[str, Path]:
    """The files that were asked for, by kind. A bad name is found before any work is done."""
    paths = {kind: Path(name) for kind in _WRITERS if (name := vars(args).get(kind)) is not None}
    taken = [Path(path).resolve() for path in inputs]
    for kind, path in paths.items():
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"--{kind} needs a writable file in an existing folder, not {path}")
        if path.resolve() in taken:
            raise InputError(f"--{kind} would overwrite {path}, which is in use; give another name")
        taken.append(path.resolve())
    return paths


def write(paths: dict[str, Path], reports: Sequence[Report]) -> None:
    for kind, path in paths.items():
        _write_text(path, _WRITERS[kind](reports))


class Journal:
    """Saves the JSON report after each case, so that an interrupted run loses no result."""

    def __init__(self, paths: dict[str, Path], empty: Report) -> None:
        path = paths.get("json")
        # A pipe or a terminal gets the report once, at the end.
        self._path = path if path and _is_replaceable(path) else None
        self._empty, self._lines = empty, list[str]()
        self._save()

    def add(self, result: Result) -> None:
        self._lines.append(result.to_json())
        self._save()

    def _save(self) -> None:
        if self._path:
            _write_text(self._path, self._empty.to_json(self._lines))


def _is_replaceable(path: Path) -> bool:
    is_file = path.is_file() and not path.is_relative_to("/dev")
    return (is_file or not path.exists()) and os.access(path.resolve().parent, os.W_OK)


def _write_text(path: Path, text: str) -> None:
    with replacing(path.resolve()) if _is_replaceable(path) else nullcontext(path) as target:
        target.write_text(text, encoding="utf-8", errors="backslashreplace")
