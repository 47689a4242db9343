"""ggplug's own cache. A repository has an entry, with its conversions and a record for each name.

hub/OWNER--MODEL[@REVISION]/QUANT.path    the path of the name's model
                            QUANT.mmproj  that of its projector, or nothing if it has none
                            QUANT.head    the same for its prediction head
                            TYPE.gguf     a conversion, and in TYPE.source a digest of its source
                            SHA.commit    a commit that the revision has had
folders/DIGEST/                           the conversion of a local folder
fetched/OWNER--MODEL.json                 see ledger.py
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

from ggplug.errors import ModelError
from ggplug.formats.atomic import replacing
from ggplug.formats.shards import shard_names
from ggplug.hub.names import HubName

# Raise this whenever what an earlier release wrote would be misread, and migrate the entries.
_CACHE_VERSION = "v1"
RECORD_KINDS = ("path", "mmproj", "head")


def cache_folder() -> Path:
    """Where conversions, and the paths of downloads, are kept."""
    import platformdirs

    return platformdirs.user_cache_path("ggplug", appauthor=False) / _CACHE_VERSION


def entry_of(name: HubName) -> Path:
    revision = f"@{quote(name.revision, safe='')}" if name.revision else ""
    return cache_folder() / "hub" / (name.repository.replace("/", "--") + revision)


def entry_of_folder(folder: Path) -> Path:
    return cache_folder() / "folders" / digest(folder.resolve())


def record_of(name: HubName, kind: str) -> Path:
    """The file that holds the path of what was fetched for that name."""
    return entry_of(name) / f"{quote(name.quant.upper(), safe='') or 'default'}.{kind}"


def write_record(record: Path, path: Path | str) -> None:
    with replacing(record) as partial:
        partial.write_bytes(os.fsencode(path))


def recorded_files(record: Path) -> list[Path]:
    """All the shards of the file whose path is in `record`, whether or not they are still there."""
    data = record.read_bytes() if record.exists() else b""
    first = Path("" if b"\0" in data else os.fsdecode(data))  # A power cut can leave zeros.
    return [first.with_name(name) for name in shard_names(first.name)] if first.name else []


def recorded_model(record: Path) -> Path | None:
    """The model whose path is in `record`, unless someone has since removed a part of it."""
    files = recorded_files(record)
    return files[0] if files and all(map(os.path.isfile, files)) else None


def recorded_names() -> Iterator[HubName]:
    for record in sorted(cache_folder().glob("hub/*/*.path")):
        repository, _, revision = record.parent.name.partition("@")
        quant = "" if record.stem == "default" else unquote(record.stem)
        # A record's name is in capitals, and only its path has a file's own spelling.
        spellings = (file.as_posix()[-len(quant) :] for file in recorded_files(record))
        if quant.endswith(".GGUF"):
            quant = next((own for own in spellings if own.upper() == quant), quant)
        yield HubName(repository.replace("--", "/"), unquote(revision) or None, quant)


def commits_of_revisions(repository: str) -> set[str]:
    """Ours are fetched by their commit, so only this tells them from the main branch's."""
    entry = entry_of(HubName(repository))
    return {record.stem for record in entry.parent.glob(f"{entry.name}@*/*.commit")}


def digest(value: object) -> str:
    import hashlib

    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def digest_of_download(files: Iterable[Path]) -> str:
    """It stays the same over commits that leave these files alone, since they share their bytes."""
    stats = [(file.name, file.stat()) for file in files]
    return digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Makes one process at a time change a cache entry, and clears what a killed one left there."""
    from filelock import FileLock

    entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry / "lock"):
        for partial in entry.glob("*.partial"):
            partial.unlink()
        yield


@contextmanager
def naming_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot use {error.filename or 'the cache'}: {error.strerror}") from error
