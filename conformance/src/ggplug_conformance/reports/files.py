"""The flags that name report files, and the writing of those files."""

import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

from ggplug.errors import InputError
from ggplug_conformance.reports.html import html_page
from ggplug_conformance.reports.markdown import markdown_page
from ggplug_conformance.reports.results import Report

_WRITERS = {
    "json": lambda reports: reports[0].to_json(),
    "html": html_page,
    "markdown": markdown_page,
}


def outputs(args: Namespace, inputs: Iterable[str] = ()) -> dict[str, Path]:
    """The files that were asked for, by kind. A bad name is found before any work is done."""
    paths = {kind: Path(name) for kind in _WRITERS if (name := vars(args).get(kind)) is not None}
    taken = [Path(it).resolve() for it in inputs]
    for kind, path in paths.items():
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"--{kind} needs a writable file in an existing folder, not {path}")
        if path.resolve() in taken:
            raise InputError(f"--{kind} would overwrite {path}, which is in use; give another name")
        taken.append(path.resolve())
    return paths


def write(paths: dict[str, Path], reports: Sequence[Report]) -> None:
    for kind, path in paths.items():
        path.write_text(_WRITERS[kind](reports), encoding="utf-8", errors="backslashreplace")
