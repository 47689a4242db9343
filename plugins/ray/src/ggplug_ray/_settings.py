"""The plugin's options, checked before Ray is imported."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ggplug.backend import InputError, Unavailable

# Each is a Python process, so a slip of the finger must not start thousands.
MAX_LOCAL_WORKERS = 64
LOCAL, AUTO = "local", "auto"


@dataclass(frozen=True)
class Settings:
    """`address` is `LOCAL`, `AUTO` or HOST:PORT. Only a local cluster has a count of `workers`."""

    address: str
    workers: int | None
    device: str
    copies: str | None
    threads: int | None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        if "ray" not in options:
            raise Unavailable(
                "no Ray cluster was named",
                "Join one with --ray HOST:PORT, or start N workers here with --ray local:N.",
            )
        for name in ("ray", "ray_device", "ray_copies"):
            if not isinstance(options.get(name, ""), str):
                raise InputError(f"{name} must be a string, not {options[name]!r}")
        return cls(
            *_parse_address(options["ray"]),
            options.get("ray_device", "auto"),
            options.get("ray_copies"),
            options.get("threads"),
        )


def _parse_address(text: str) -> tuple[str, int | None]:
    if text == AUTO:
        return AUTO, None
    if "://" in text:
        raise InputError(
            f"--ray takes the head's HOST:PORT, not a URL such as {text!r}; "
            "run ggplug on a node of the cluster"
        )
    match = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,9})", text)
    if not match:
        raise InputError(f"--ray takes HOST:PORT, auto or local:N, not {text!r}")
    is_local, number = match[1] == LOCAL, int(match[2])
    what, most = ("the number of workers", MAX_LOCAL_WORKERS) if is_local else ("the port", 65535)
    if not 1 <= number <= most:
        raise InputError(f"in --ray {text}, {what} must be from 1 to {most}")
    return (LOCAL, number) if is_local else (text, None)
