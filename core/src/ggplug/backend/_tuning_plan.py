"""What `ggplug tune` found on one kind of device, on disk."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ggplug.backend._compile_cache import write_whole
from ggplug.errors import DeviceError

FORMAT_VERSION = 1

log = logging.getLogger("ggplug")


@dataclass(frozen=True)
class TuningPlan:
    """A file that maps a backend's names for its work to the fastest of its `variants`.

    `gpu` describes the device to a reader, and `kernels` changes when the timings go stale.
    """

    path: Path
    gpu: str
    kernels: str
    variants: Collection[str]

    def read(self) -> dict[str, str]:
        """The stored choices, or none if the plan is missing or cannot be read."""
        remedy, problem = "run `ggplug tune` again", "is damaged"
        try:
            plan = json.loads(self.path.read_bytes())
            if plan["version"] != FORMAT_VERSION:
                problem = "has an unknown version"
            elif set(plan["choices"].values()) <= set(self.variants):
                if plan["kernels"] != self.kernels:  # Its choices still work, but may be slower.
                    log.warning(
                        "the tuning plan %s was timed on other kernels; %s", self.path, remedy
                    )
                return dict(plan["choices"])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        log.warning("the tuning plan %s %s, and is ignored; %s", self.path, problem, remedy)
        return {}

    def write(self, choices: Mapping[str, str]) -> Path:
        header = {"version": FORMAT_VERSION, "gpu": self.gpu, "kernels": self.kernels}
        try:
            write_whole(self.path, json.dumps(header | {"choices": choices}, indent=1).encode())
        except OSError as error:
            raise DeviceError(
                f"cannot write {self.path}: {error.strerror}; make it writable"
            ) from error
        return self.path
