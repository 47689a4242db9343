"""Finds the GGUF file for `-m` or `-hf`, and downloads or converts it the first time.

What is cached is found with a few file checks: no network, and none of the heavy imports.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from ggplug.errors import HubError, InputError, ModelError
from ggplug.formats.gguf_reader import CutShort, GgufFile, read_gguf
from ggplug.formats.shards import shard_names
from ggplug.hub.names import HubName, parse_name
from ggplug.hub.repository_files import gguf_models, may_be_draft
from ggplug.hub.stored import Stored

if TYPE_CHECKING:
    from ggplug.hub.repository import Repository

# Raise this whenever the cache's layout changes, and migrate the entries.
_CACHE_VERSION = "v1"
# A machine that is offline should not wait for the hub at every load, for a head that is optional.
_RETRY_SECONDS = 24 * 3600


def locate_model(
    path: str | os.PathLike[str] | None = None, hf: str | None = None, *, progress: bool = False
) -> Path:
    """The GGUF file for a `path` (a file or a safetensors folder) or for a name on the hub."""
    if hf is not None and path is None:
        return _from_hub(parse_name(hf), progress)
    if path is None or hf is not None:
        raise InputError("give one model: a path (-m) or a hub repository (-hf)")
    with _naming_file_errors():
        local = Path(path).absolute()
        if not local.exists():
            raise ModelError(f"{path}: no such file or folder; for a model on the hub, use -hf")
        return _from_folder(local, progress) if local.is_dir() else local


def read_model(
    path: str | os.PathLike[str] | None = None, hf: str | None = None, *, progress: bool = False
) -> GgufFile:
    """The header of that file. A damaged conversion is made again, and a short download too."""
    located = locate_model(path, hf, progress=progress)
    try:
        return read_gguf(located)
    except ModelError as error:
        is_named = path is not None and not Path(path).is_dir()
        if located.is_relative_to(cache_folder()) and not is_named:
            with _naming_file_errors():
                located.unlink(missing_ok=True)
            again = locate_model(path, hf, progress=progress)
        elif hf is not None and isinstance(error, CutShort):
            again = _from_hub(parse_name(hf), progress, afresh=True)
        else:
            raise
    return read_gguf(again)


def read_head(hf: str, model: GgufFile, *, insist: bool, progress: bool = False) -> GgufFile | None:
    """The prediction head that the repository keeps in a file of its own, if it does.

    Unless the user will `insist` on a head, no failure here keeps the model from loading.
    """

    def fetch(repository: "Repository", entry: Path) -> Path | None:
        from ggplug.hub.fetch import fetch_head

        return fetch_head(repository, model.paths[0].name, progress)

    return _optional("a prediction head", insist, lambda: _beside(hf, "head", fetch, insist))


def read_projector(
    path: str | os.PathLike[str] | None, hf: str | None, *, progress: bool = False
) -> GgufFile | None:
    """The projector for images of a repository or a safetensors folder, if it has one."""

    def fetch(repository: "Repository", entry: Path) -> Path | None:
        from ggplug.hub.fetch import fetch_projector

        return fetch_projector(repository, parse_name(str(hf)).quant, entry, progress)

    def locate() -> Path | None:
        if hf:
            return _beside(hf, "mmproj", fetch, insist=False)
        if isinstance(path, Stored) and path.projector:
            return path.projector
        return _projector_of(Path(path).absolute(), progress) if path else None

    return _optional("images", False, locate)


def _optional(purpose: str, insist: bool, locate: Callable[[], Path | None]) -> GgufFile | None:
    try:
        with _naming_file_errors():
            path = locate()
        return read_gguf(path) if path else None
    except ModelError as error:
        if insist:
            raise
        logging.getLogger("ggplug").warning("going on without %s: %s", purpose, error)
        return None


def _beside(
    source: str, kind: str, fetch: Callable[["Repository", Path], Path | None], insist: bool
) -> Path | None:
    """A file that goes with a repository's model. An empty record says that it has none."""
    name = parse_name(source)
    record, failure = _record(name, kind), _record(name, f"{kind}-failed")
    if path := _recorded_model(record):
        return path
    has_none = record.exists() and not record.stat().st_size
    has_failed = failure.exists() and time.time() - failure.stat().st_mtime < _RETRY_SECONDS
    if not insist and (has_none or has_failed or not os.access(record.parent, os.W_OK)):
        return None
    with _locked(record.parent):
        try:
            path = fetch(_listed(name), record.parent)
        except HubError:
            cached = (fetch(own, _entry_of(own, record.parent)) for own in _snapshots(name))
            if path := next(filter(None, cached), None):
                return path
            failure.touch()
            raise
        _write_record(record, path or "")
    return path


def _projector_of(folder: Path, progress: bool) -> Path | None:
    if not folder.is_dir():
        return None
    if not (converted := _from_folder(folder, progress).with_suffix(".mmproj.gguf")).exists():
        from ggplug.convert.projector import convert_projector, has_tower
        from ggplug.formats.safetensors_reader import read_json

        if not has_tower(read_json(folder / "config.json")):
            return None
        with _locked(converted.parent):
            convert_projector(folder, converted, progress=progress)
    return converted


def fetch_safetensors(repo: str, *, progress: bool = False) -> Path:
    """Downloads what `convert` needs of a repository, and gives the folder."""
    from ggplug.hub.fetch import fetch_folder

    return fetch_folder(_listed(parse_name(repo)), progress)


def cache_folder() -> Path:
    """Where conversions, and the paths of downloads, are kept."""
    import platformdirs

    return platformdirs.user_cache_path("ggplug", appauthor=False) / _CACHE_VERSION


def _from_folder(folder: Path, progress: bool) -> Path:
    files = sorted(file for file in folder.iterdir() if file.is_file())
    if not (folder / "config.json").exists():
        found = "".join(f"\n  {file}" for file in files if file.suffix == ".gguf")
        remedy = f"; give one of its GGUF files:{found}" if found else ""
        raise ModelError(f"{folder} has no config.json, so it is not a safetensors folder{remedy}")
    if (folder / "modules.json").exists():  # Its pooling is in the folders that this lists.
        files += sorted(folder.glob("[0-9]*_*/*"))
    kinds = (".jinja", ".json", ".safetensors")
    stats = [(f.name, f.stat()) for f in files if f.suffix in kinds]
    # A copy can keep a file's size and modification time, but not its change time.
    version = _digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])
    converted = cache_folder() / "folders" / _digest(folder.resolve()) / f"{version}.gguf"
    if not converted.exists():
        from ggplug.convert.convert import convert

        with _locked(converted.parent):
            if not converted.exists():
                convert(folder, converted, progress=progress)
                for outdated in set(converted.parent.glob("*.gguf")) - {converted}:
                    outdated.unlink()
    return converted


def _from_hub(name: HubName, progress: bool, afresh: bool = False) -> Path:
    quant, entry = name.quant, (record := _record(name, "path")).parent
    with _naming_file_errors():
        cached = None if afresh else _recorded_model(record)
        # An earlier release could choose a draft, and only the repository's list can tell.
        in_doubt = cached and may_be_draft(f"{cached.parent.name}/{cached.name}")
        if cached and (quant.endswith(".gguf") or not in_doubt):
            return cached
        from ggplug.hub.fetch import fetch_model

        try:
            repository = _listed(name)
        except HubError as failure:
            if afresh:
                raise
            if not cached:
                return _from_snapshots(name, entry, progress, failure)
            notice = "the hub cannot be asked whether %s is only a draft, so it is used"
            logging.getLogger("ggplug").warning(notice, cached.name)
            return cached
        with _locked(entry):
            model = fetch_model(repository, quant, entry, progress, afresh)
            _write_record(record, model)
    return model


def _from_snapshots(name: HubName, entry: Path, progress: bool, failure: HubError) -> Path:
    """The choice is not recorded, since the hub's whole list may have a better one."""
    from ggplug.hub.fetch import fetch_model
    from ggplug.hub.snapshots import without_companions

    others: set[str] = set()
    for snapshot in _snapshots(name):
        own = without_companions(snapshot, name.quant)
        try:
            with _locked(entry):
                model = fetch_model(own, name.quant, _entry_of(own, entry), progress, afresh=False)
        except (HubError, InputError):
            others.update(gguf_models(own.files))
        else:
            notice = "the hub cannot be asked for %s, so the cached %s of commit %.7s is used"
            logging.getLogger("ggplug").warning(notice, name, model.name, own.commit)
            return model
    if not others:
        raise failure
    listed = "".join(f"\n  {file}" for file in sorted(others))
    raise HubError(f"{failure}; after the colon, name one of these cached files:{listed}")


def _listed(name: HubName) -> "Repository":
    """Notes a revision's commit, so that its files are never taken for the main branch's."""
    from ggplug.hub.repository import list_repository

    repository = list_repository(name)
    if name.revision and repository.commit:
        with _naming_file_errors():
            (entry := _record(name, "path").parent).mkdir(parents=True, exist_ok=True)
            (entry / f"{quote(repository.commit, safe='')}.commit").touch()
    return repository


def _entry_of(snapshot: "Repository", entry: Path) -> Path:
    """What is converted from a snapshot stays apart from what the hub's present files give."""
    (folder := entry / str(snapshot.commit)).mkdir(exist_ok=True)
    return folder


def _snapshots(name: HubName) -> list["Repository"]:
    """Ours are fetched by their commit, so only our records tell those of other revisions."""
    from ggplug.hub.snapshots import snapshots

    entry = _record(name, "path").parent
    records = () if name.revision else entry.parent.glob(f"{entry.name}@*/*.commit")
    return snapshots(name, {record.stem for record in records})


def _record(name: HubName, kind: str) -> Path:
    """The file that holds the path of what was fetched for that name."""
    revision = f"@{quote(name.revision, safe='')}" if name.revision else ""
    entry = cache_folder() / "hub" / (name.repository.replace("/", "--") + revision)
    return entry / f"{quote(name.quant.upper(), safe='') or 'default'}.{kind}"


def _write_record(record: Path, path: Path | str) -> None:
    partial = record.with_suffix(".partial")
    partial.write_bytes(os.fsencode(path))
    partial.replace(record)


def _recorded_model(record: Path) -> Path | None:
    """The model whose path is in `record`, unless someone has since removed a part of it."""
    if not record.exists():
        return None
    model = Path(os.fsdecode(record.read_bytes()))
    whole = all((model.parent / name).is_file() for name in shard_names(model.name))
    return model if whole else None


def _digest(value: object) -> str:
    import hashlib

    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """Makes one process at a time fill a cache entry, and clears what a killed one left there."""
    from filelock import FileLock

    entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry / "lock"):
        for partial in entry.glob("*.partial"):
            partial.unlink()
        yield


@contextmanager
def _naming_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot use {error.filename or 'the cache'}: {error.strerror}") from error
