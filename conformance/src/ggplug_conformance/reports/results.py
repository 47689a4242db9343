"""The results of a run, and their JSON form."""

import json
import platform
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from ggplug.errors import InputError

FORMAT = "ggplug-conformance"
VERSION = 1


class Outcome(StrEnum):
    """From the best to the worst."""

    PASSED = "passed"
    UNSUPPORTED = "unsupported"
    WRONG = "wrong"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"

    @property
    def failed(self) -> bool:
        return self not in (Outcome.PASSED, Outcome.UNSUPPORTED)


@dataclass(frozen=True)
class Result:
    """`error` is the largest share of a tolerance used. `command` repeats a failure."""

    id: str
    outcome: Outcome
    detail: str = ""
    command: str = ""
    precision: str = ""
    error: float | None = None
    microseconds: float | None = None
    gb_per_s: float | None = None
    gflop_per_s: float | None = None

    @property
    def figures(self) -> str:
        error = [] if self.error is None else [f"{self.error:.0%} of the tolerance"]
        speeds = {"µs": self.microseconds, "GB/s": self.gb_per_s, "GFLOP/s": self.gflop_per_s}
        return ", ".join(
            error + [f"{speed:,.1f} {unit}" for unit, speed in speeds.items() if speed]
        )

    def to_json(self) -> str:
        return json.dumps(
            {name: value for name, value in vars(self).items() if value not in ("", None)}
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**_known(cls, {**data, "outcome": Outcome(data["outcome"])}))


def _this_machine() -> str:
    return f"{platform.system()} {platform.machine()}"


@dataclass(frozen=True)
class Subject:
    """What was tested. Reports on one subject share a column."""

    device: str
    hardware: str
    plugin: str
    flags: str = ""
    machine: str = field(default_factory=_this_machine)
    note: str = ""

    @property
    def title(self) -> str:
        return f"{self.device} {self.flags}".strip()


@dataclass(frozen=True)
class Report:
    """A `partial` report is of a run that did not reach its end, and is never a pass."""

    subject: Subject
    suite: str
    date: str
    tier: str
    seed: int
    results: tuple[Result, ...]
    partial: bool = False
    reach: str = ""
    """Which models the device's claims cover, and what it lacks for more."""

    def to_json(self, lines: Iterable[str] | None = None) -> str:
        """With one case on each line, so that two reports can be compared with diff. `lines` are
        the results, if they are in JSON already."""
        head = {"format": FORMAT, "version": VERSION, **asdict(replace(self, results=()))}
        head["results"] = head.pop("results")  # Last.
        results = ",\n".join(map(Result.to_json, self.results) if lines is None else lines)
        return json.dumps(head, indent=1).removesuffix("]\n}") + f"\n{results}\n]}}\n"


def read_report(path: str | Path) -> Report:
    try:
        data = json.loads(Path(path).read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] != VERSION:
            raise ValueError(f"it has version {data['version']!r}, and this suite reads {VERSION}")
        data["subject"] = Subject(**_known(Subject, data["subject"]))
        data["results"] = tuple(map(Result.from_json, data["results"]))
        return Report(**_known(Report, data))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not a usable report ({cause}); write one with `ggplug conformance --json`"
        ) from None


def _known(kind: type, data: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that are fields of `kind`, since a version may gain keys."""
    present = [field for field in fields(kind) if field.name in data]
    in_json: dict[Any, Any] = {str: str, int: int, bool: bool, float | None: float | int | None}
    for key in present:
        if not isinstance(data[key.name], in_json.get(key.type, object)):
            raise TypeError(f"its {key.name} is {data[key.name]!r:.40}")
    return {field.name: data[field.name] for field in present}


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in Outcome if counts[outcome])
