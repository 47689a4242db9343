"""Which files in the Hugging Face cache ggplug made itself, and which of its names use which.

Other programs share that cache, so only this can tell what is safe to delete. A ledger that is
lost or damaged only means that files stay.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ggplug.errors import ModelError
from ggplug.formats.atomic import replacing
from ggplug.hub.cache import cache_folder
from ggplug.hub.names import HubName

_VERSION = 1
PARTIAL_SUFFIX = ".ggplug-incomplete"


@dataclass
class Ledger:
    """One repository's, over all its revisions."""

    uses: dict[str, set[Path]] = field(default_factory=dict)
    """By `HubName.key`: the name's files in snapshots, and its unfinished downloads."""
    made: dict[Path, list[int]] = field(default_factory=dict)
    """The size and time of each link and file, to tell it from a later one in its place."""

    def owns(self, path: Path) -> bool:
        return path.suffix == PARTIAL_SUFFIX or self.made.get(path, []) == _stamp(path)

    def owns_bytes_of(self, path: Path) -> bool:
        """A link of ggplug's may lead to another program's download."""
        if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1:
            return self.owns(path)
        return any(same_file(blob, path) and self.owns(blob) for blob in self.blobs)

    @property
    def blobs(self) -> list[Path]:
        """The files that hold the bytes, to which those in snapshots are links."""
        return [path for path in self.made if _is_blob(path)]


def read_ledger(repository: str) -> Ledger:
    path = _path(repository)
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] == _VERSION:
            uses = {name: {*map(Path, paths)} for name, paths in stored["uses"].items()}
            return Ledger(uses, {Path(own): stamp for own, stamp in stored["made"].items()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return Ledger()
    raise ModelError(f"{path} is from a later ggplug; upgrade this one")


@contextmanager
def editing(repository: str) -> Iterator[Ledger]:
    """One process at a time. What has changed is saved even if the block fails."""
    from filelock import FileLock

    (path := _path(repository)).parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        ledger = read_ledger(repository)
        try:
            yield ledger
        finally:
            uses = {name: sorted(map(str, paths)) for name, paths in ledger.uses.items() if paths}
            made = {str(own): stamp for own, stamp in ledger.made.items() if ledger.owns(own)}
            with replacing(path) as partial:
                partial.write_text(json.dumps({"version": _VERSION, "uses": uses, "made": made}))


def note(name: HubName, used: Iterable[Path] = (), made: Iterable[Path] = ()) -> None:
    """A cache of ggplug's that cannot be written does not keep a file from being fetched."""
    with suppress(OSError), editing(name.repository) as ledger:
        ledger.uses.setdefault(name.key, set()).update(used)
        ledger.made |= {path: stamp for path in made if (stamp := _stamp(path))}


def unfinished_downloads() -> Iterator[tuple[str, int]]:
    """Each name that has some, with their bytes."""
    for path in sorted(cache_folder().glob("fetched/*.json")):
        with suppress(ModelError, OSError):
            for name, files in read_ledger(path.stem).uses.items():
                partials = [own for own in files if own.suffix == PARTIAL_SUFFIX and own.exists()]
                if nbytes := sum(own.stat().st_size for own in partials):
                    yield name, nbytes


def same_file(one: Path, other: Path) -> bool:
    """By a link of either kind. False if one is missing."""
    try:
        return one.samefile(other)
    except OSError:
        return False


def _is_blob(path: Path) -> bool:
    return path.parent.name == "blobs" and path.parents[1].name.startswith("models--")


def _stamp(path: Path) -> list[int] | None:
    try:
        stat = path.lstat()
    except OSError:
        return None
    return [stat.st_size, stat.st_mtime_ns]


def _path(repository: str) -> Path:
    return cache_folder() / "fetched" / f"{repository.replace('/', '--')}.json"
