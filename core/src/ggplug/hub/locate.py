"""Finds the GGUF file for `-m` or `-hf`, and downloads or converts it the first time.

What is cached is found with a few file checks: no network, and none of the heavy imports.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from ggplug.errors import HubError, InputError, ModelError
from ggplug.formats.gguf_reader import CutShort, GgufFile, read_gguf
from ggplug.hub.cache import (
    cache_folder,
    commits_of_revisions,
    digest,
    entry_of,
    entry_of_folder,
    locked,
    naming_file_errors,
    record_of,
    recorded_model,
    write_record,
)
from ggplug.hub.names import HubName, parse_name
from ggplug.hub.repository_files import gguf_models, may_be_draft
from ggplug.hub.stored import Stored

if TYPE_CHECKING:
    from ggplug.hub.repository import Repository

# A machine that is offline should not wait for the hub at every load, for a head that is optional.
_RETRY_SECONDS = 24 * 3600


def locate_model(
    path: str | os.PathLike[str] | None = None, hf: str | None = None, *, progress: bool = False
) -> Path:
    """The GGUF file for a `path` (a file, a folder or a listed name) or for a name on the hub."""
    if hf is not None and path is None:
        return _from_hub(parse_name(hf), progress)
    if path is None or hf is not None:
        raise InputError("give one model: a path (-m) or a hub repository (-hf)")
    with naming_file_errors():
        local = Path(by_name(path)).absolute()
        if not local.exists():
            raise ModelError(
                f"{os.fspath(path)}: no such file or folder, and no such name in `ggplug models`; "
                "for a model on the hub, use -hf"
            )
        return _from_folder(local, progress) if local.is_dir() else local


def by_name(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The model that `ggplug models` lists under that name, unless it is a file's or a folder's."""
    if not isinstance(path, str) or os.path.exists(path):  # noqa: PTH110, since it never raises
        return path
    from ggplug.hub.library import find_model

    with naming_file_errors():
        return find_model(path) or path


def read_model(
    path: str | os.PathLike[str] | None = None, hf: str | None = None, *, progress: bool = False
) -> GgufFile:
    """The header of that file. A damaged conversion is made again, and a short download too."""
    located = locate_model(path, hf, progress=progress)
    try:
        return read_gguf(located)
    except ModelError as error:
        is_named = path is not None and not Path(by_name(path)).is_dir()
        if located.is_relative_to(cache_folder()) and not is_named:
            with naming_file_errors():
                located.unlink(missing_ok=True)
            again = locate_model(path, hf, progress=progress)
        elif hf is not None and isinstance(error, CutShort):
            again = _from_hub(parse_name(hf), progress, afresh=True)
        else:
            raise
    return read_gguf(again)


def read_head(
    path: str | os.PathLike[str] | None,
    hf: str | None,
    model: GgufFile,
    *,
    insist: bool,
    progress: bool = False,
) -> GgufFile | None:
    """The prediction head that the repository keeps in a file of its own, if it does.

    Unless the user will `insist` on a head, no failure here keeps the model from loading.
    """

    def fetch(repository: "Repository", entry: Path) -> Path | None:
        from ggplug.hub.fetch import fetch_head

        return fetch_head(repository, model.paths[0].name, progress)

    def locate() -> Path | None:
        if hf:
            return _beside(hf, "head", fetch, insist)
        return named.head if isinstance(named := path and by_name(path), Stored) else None

    return _optional("a prediction head", insist, locate)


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
        if isinstance(named := path and by_name(path), Stored) and named.projector:
            return named.projector
        return _projector_of(Path(named).absolute(), progress) if named else None

    return _optional("images", False, locate)


def _optional(purpose: str, insist: bool, locate: Callable[[], Path | None]) -> GgufFile | None:
    try:
        with naming_file_errors():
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
    record, failure = record_of(name, kind), record_of(name, f"{kind}-failed")
    if path := recorded_model(record):
        return path
    has_none = record.exists() and not record.stat().st_size
    has_failed = failure.exists() and time.time() - failure.stat().st_mtime < _RETRY_SECONDS
    if not insist and (has_none or has_failed or not os.access(record.parent, os.W_OK)):
        return None
    with locked(record.parent):
        try:
            path = fetch(listed(name), record.parent)
        except HubError:
            cached = (fetch(own, _snapshot_entry(own, record.parent)) for own in _snapshots(name))
            if path := next(filter(None, cached), None):
                return path
            failure.touch()
            raise
        write_record(record, path or "")
    return path


def _projector_of(folder: Path, progress: bool) -> Path | None:
    if not folder.is_dir():
        return None
    if not (converted := _from_folder(folder, progress).with_suffix(".mmproj.gguf")).exists():
        from ggplug.convert.projector import convert_projector, has_tower
        from ggplug.formats.safetensors_reader import read_json

        if not has_tower(read_json(folder / "config.json")):
            return None
        with locked(converted.parent):
            convert_projector(folder, converted, progress=progress)
    return converted


def fetch_safetensors(repo: str, *, progress: bool = False) -> Path:
    """Downloads what `convert` needs of a repository, and gives the folder."""
    from ggplug.hub.fetch import fetch_folder

    return fetch_folder(listed(parse_name(repo)), progress)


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
    version = digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])
    converted = entry_of_folder(folder) / f"{version}.gguf"
    if not converted.exists():
        from ggplug.convert.convert import convert

        with locked(converted.parent):
            if not converted.exists():
                convert(folder, converted, progress=progress)
                for outdated in set(converted.parent.glob("*.gguf")) - {converted}:
                    with suppress(PermissionError):  # Windows keeps a file that is in use.
                        outdated.unlink()
    return converted


def _from_hub(name: HubName, progress: bool, afresh: bool = False) -> Path:
    quant, entry = name.quant, (record := record_of(name, "path")).parent
    with naming_file_errors():
        cached = None if afresh else recorded_model(record)
        # An earlier release could choose a draft, and only the repository's list can tell.
        in_doubt = cached and may_be_draft(f"{cached.parent.name}/{cached.name}")
        if cached and (quant.endswith(".gguf") or not in_doubt):
            return cached
        from ggplug.hub.fetch import fetch_model

        try:
            repository = listed(name)
        except HubError as failure:
            if afresh:
                raise
            if not cached:
                return _from_snapshots(name, entry, progress, failure)
            notice = "the hub cannot be asked whether %s is only a draft, so it is used"
            logging.getLogger("ggplug").warning(notice, cached.name)
            return cached
        with locked(entry):
            model = fetch_model(repository, quant, entry, progress, afresh=afresh)
            write_record(record, model)
    return model


def _from_snapshots(name: HubName, entry: Path, progress: bool, failure: HubError) -> Path:
    """The choice is not recorded, since the hub's whole list may have a better one."""
    from ggplug.hub.fetch import fetch_model
    from ggplug.hub.snapshots import without_companions

    others: set[str] = set()
    for snapshot in _snapshots(name):
        own = without_companions(snapshot, name.quant)
        try:
            with locked(entry):
                model = fetch_model(own, name.quant, _snapshot_entry(own, entry), progress)
        except (HubError, InputError):
            others.update(gguf_models(own.files))
        else:
            notice = "the hub cannot be asked for %s, so the cached %s of commit %.7s is used"
            logging.getLogger("ggplug").warning(notice, name, model.name, own.commit)
            return model
    if isinstance(local := by_name(str(name)), Stored):
        raise HubError(f"{failure}; {local.owner} has a model of that name, which -m takes")
    if not others:
        raise failure
    lines = "".join(f"\n  {file}" for file in sorted(others))
    raise HubError(f"{failure}; after the colon, name one of these cached files:{lines}")


def listed(name: HubName) -> "Repository":
    """Notes a revision's commit, so that its files are never taken for the main branch's."""
    from ggplug.hub.repository import list_repository

    repository = list_repository(name)
    if name.revision and repository.commit:
        with naming_file_errors():
            (entry := entry_of(name)).mkdir(parents=True, exist_ok=True)
            (entry / f"{quote(repository.commit, safe='')}.commit").touch()
    return repository


def _snapshot_entry(snapshot: "Repository", entry: Path) -> Path:
    """What is converted from a snapshot stays apart from what the hub's present files give."""
    (folder := entry / str(snapshot.commit)).mkdir(exist_ok=True)
    return folder


def _snapshots(name: HubName) -> list["Repository"]:
    from ggplug.hub.snapshots import snapshots

    return snapshots(name, commits_of_revisions(name.repository))
