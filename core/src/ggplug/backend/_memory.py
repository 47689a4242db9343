"""How much memory a device has."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Linux's control groups: those of this process, and where each version keeps their limits.
OWN_GROUPS = "/proc/self/cgroup"
LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Threads reserve addresses for stacks and heaps that they never fill, and ulimit counts those.
THREAD_ADDRESS_BYTES = 1 << 30


@dataclass(frozen=True)
class Memory:
    """A device's bytes. `free` is what ggplug may take, with any driver reserve left out.

    `is_host` says that they are this machine's RAM, which all such devices share.
    """

    total: int
    free: int
    is_host: bool = False


def host_memory() -> Memory:
    """This machine's RAM, within the process's limits. A twentieth stays with the system."""
    import psutil

    system, process = psutil.virtual_memory(), psutil.Process()
    total = min([system.total, *_group_limits()])
    # The pages of mapped files count as shared, and give way to any other use.
    used = process.memory_info()
    rooms = [
        system.available,
        total - used.rss + getattr(used, "shared", 0),
        *_address_rooms(process),
    ]
    free = max(min(rooms), 0)
    return Memory(total, free - free // 20, is_host=True)


def resident_bytes() -> int:
    import psutil

    return psutil.Process().memory_info().rss


def _group_limits() -> Iterator[int]:
    """A container's, and those of every group above the process, such as a systemd unit."""
    groups = {Path()}
    with suppress(OSError):
        for line in Path(OWN_GROUPS).read_text().splitlines():
            own = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {own, *own.parents}
    for file in map(Path, LIMIT_FILES):
        for group in groups:
            with suppress(OSError, ValueError):
                yield int((file.parent / group / file.name).read_bytes())


def _address_rooms(process: Any) -> list[int]:
    """What `ulimit -v` and `ulimit -d` leave."""
    import psutil

    rooms: list[int] = []
    if sys.platform == "linux":
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(max(limit - taken - THREAD_ADDRESS_BYTES, (limit - taken) // 2))
    return rooms
