"""Runs cases on a device in this process."""

import shlex
import traceback
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ggplug.backend import Device, Option
from ggplug.backend.discovery import Catalog, Plugin, discover
from ggplug_conformance.cases import all_cases
from ggplug_conformance.reach import reach
from ggplug_conformance.reports.results import Outcome, Result, Subject
from ggplug_conformance.scenario import Unsupported, Wrong
from ggplug_conformance.trial import Finding, Trial

REACH = "reach"
"""Asked like a case's id, so that the device stays in its worker. The answer is the detail."""


@dataclass(frozen=True)
class Request:
    """What to test, and how. It travels to a worker as JSON."""

    device: str
    options: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    perf: bool = False


class Session:
    """Keeps one device open, and reopens it after a failure, which may have corrupted it."""

    def __init__(self, request: Request, plugins: Sequence[Plugin] | None = None) -> None:
        plugins = discover() if plugins is None else plugins
        self._request = request
        self._choice = choice = Catalog(plugins, request.options).select(request.device)[0]
        self._device: Device | None = choice.open()
        plugin = next(
            (plugin.distribution for plugin in plugins if plugin.backend is choice.backend), ""
        )
        flags = (
            flag for option in choice.backend.options for flag in _flags(option, choice.options)
        )
        self.subject = Subject(choice.name, choice.info.description, plugin, shlex.join(flags))

    def run(self, id: str) -> Result:
        # A case's values depend on its id and the seed alone, never on the cases before it.
        rng = np.random.default_rng([self._request.seed, zlib.crc32(id.encode())])
        try:
            self._device = self._device or self._choice.open()
            if id == REACH:
                return Result(id, Outcome.PASSED, reach(self._device))
            trial = Trial(self._choice, self._device, rng, self._request.perf)
            return _passed(id, all_cases()[id].run(trial) or Finding())
        except Unsupported as reason:
            return Result(id, Outcome.UNSUPPORTED, str(reason))
        except Wrong as wrong:
            failure = Result(id, Outcome.WRONG, str(wrong))
        except (Exception, SystemExit):
            failure = Result(id, Outcome.CRASHED, traceback.format_exc(limit=-4).strip())
        with suppress(Exception):  # The first failure says more than one that follows from it.
            self.close()
        return with_rule(failure)

    def close(self) -> None:
        device, self._device = self._device, None
        if device is not None:
            device.close()


def with_rule(failure: Result) -> Result:
    rule = getattr(all_cases().get(failure.id), "rule", "")
    return replace(failure, detail=f"{failure.detail}\nthe rule: {rule}") if rule else failure


def _flags(option: Option, given: Mapping[str, Any]) -> list[str]:
    """The words that give the option its value on a command line."""
    if option.name not in given:
        return []
    flag = max(option.flags, key=len, default=f"--plugin-{option.name.replace('_', '-')}")
    if option.type is bool:
        return [flag if given[option.name] else f"--no-{flag.lstrip('-')}"]
    return [flag, str(given[option.name])]


def _passed(id: str, finding: Finding) -> Result:
    speed = asdict(finding.speed) if finding.speed else {}
    error = None if finding.error is None else round(finding.error, 2)
    figures: dict[str, Any] = {name: float(f"{figure:.4g}") for name, figure in speed.items()}
    return Result(id, Outcome.PASSED, precision=finding.precision or "", error=error, **figures)


def repeat_command(subject: Subject, request: Request, id: str) -> str:
    device = shlex.join(["ggplug", "conformance", "-dev", subject.device])
    rest = ["--seed", str(request.seed), *["--perf"] * request.perf, "-k", id]
    return " ".join(filter(None, (device, subject.flags, shlex.join(rest))))
