"""How much memory a device has."""

from pathlib import Path

from ggplug._frozen import frozen

# Where a Linux container sees its own limit, with control groups of version 2 and of version 1.
LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@frozen
class Memory:
    """A device's bytes. `free` is what ggplug may take, with any driver reserve left out.

    `is_host` says that they are this machine's RAM, which all such devices share.
    """

    total: int
    free: int
    is_host: bool = False


def host_memory() -> Memory:
    """This machine's RAM, within its container's limit. A twentieth stays with the system."""
    import psutil

    system = psutil.virtual_memory()
    limits = (Path(it).read_bytes().strip() for it in LIMIT_FILES if Path(it).exists())
    total = min([system.total, *(int(it) for it in limits if it.isdigit())])
    free = max(min(system.available, total - psutil.Process().memory_info().rss), 0)
    return Memory(total, free - free // 20, is_host=True)
