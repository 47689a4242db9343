"""Deletes what ggplug made for a name, unless another name uses it, and nothing else."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from ggplug.errors import InputError
from ggplug.hub import cache
from ggplug.hub.ledger import Ledger, editing, read_ledger, same_file
from ggplug.hub.library import GGPLUG, find_model, list_models
from ggplug.hub.names import HubName, parse_name
from ggplug.hub.repository import repository_folder
from ggplug.hub.snapshots import named_commits
from ggplug.hub.stored import Stored, files_under

_NOT_OURS = "ggplug has no record of fetching it"
_MAY_BE_SHARED = "other repositories may share it; see `hf cache prune`"


@dataclass
class Removal:
    freed: int = 0
    """In bytes."""
    left: dict[Path, str] = field(default_factory=dict)
    """The name's files that are still there, each with the reason."""

    def delete(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            stat, is_link = path.lstat(), path.is_symlink()
            path.unlink()
            self.freed += 0 if is_link or stat.st_nlink > 1 else stat.st_size

    def empty(self, entry: Path) -> None:
        """Of ggplug's own cache. Others may wait for its lock, and go by its commits."""
        for file in files_under(entry):
            if not file.endswith(("lock", ".commit")):
                self.delete(entry / file)
                _remove_empty_parents(entry / file, entry)


def remove(text: str) -> Removal:
    """`text` is a name, or a safetensors folder that has been converted."""
    model, removal = find_model(text), Removal()
    path = model.path if model else Path(text)
    with cache.naming_file_errors():
        was_converted = _remove_conversion_of(path, removal)
        if name := _fetched_name(text, model):
            _remove_fetched(name, removal)
        elif was_converted:
            removal.left[path] = _NOT_OURS
        elif model:
            whose = "part of another name" if model.owner == GGPLUG else f"{model.owner}'s"
            raise InputError(f"{model.name} is {whose}, so it is left as it is, in {model.path}")
        else:
            near = get_close_matches(text, [own.name for own in list_models()])
            hint = f"did you mean {' or '.join(near)}?" if near else "see `ggplug models`"
            raise InputError(f"no model is named {text!r:.200}; {hint}")
    return removal


def remove_outdated(name: HubName, commit: str) -> Removal:
    """What the name used before it came to that commit, unless another program has taken it up."""
    removal = Removal()
    with cache.locked(cache.entry_of(name)), editing(name.repository) as ledger:
        # ggplug names no commit in the shared cache, so each one that is named is another's.
        kept = {commit, *named_commits(repository_folder(name.repository)).values()}
        files = {own for own in ledger.uses.get(name.key, ()) if kept.isdisjoint(own.parts)}
        _release(name, files, ledger, _users(name, ledger, recorded_too=True), removal)
    return removal


def _remove_conversion_of(folder: Path, removal: Removal) -> bool:
    if not (os.path.isdir(folder) and any((entry := cache.entry_of_folder(folder)).glob("*.gguf"))):  # noqa: PTH112, since it never raises
        return False
    with cache.locked(entry):
        removal.empty(entry)
    return True


def _fetched_name(text: str, model: Stored | None) -> HubName | None:
    """An unfinished download counts too, and so does a conversion that was made offline."""
    try:
        name = parse_name(text)
    except InputError:
        return None
    if model and model.name != str(name):  # Ollama has names that look like the hub's addresses.
        return None
    is_known = (
        cache.record_of(name, "path").exists()
        or name.key in read_ledger(name.repository).uses
        or (model and model.path.is_dir() and any(cache.entry_of(name).glob("*/*.gguf")))
    )
    return name if is_known else None


def _remove_fetched(name: HubName, removal: Removal) -> None:
    """The records go last, so that a removal that fails on a file in use can be repeated."""
    entry, root = cache.entry_of(name), repository_folder(name.repository)
    records = [cache.record_of(name, kind) for kind in cache.RECORD_KINDS]
    with cache.locked(entry), editing(name.repository) as ledger:
        recorded = {file for record in records for file in cache.recorded_files(record)}
        users, fetched = _users(name, ledger, recorded_too=False), ledger.uses.get(name.key, set())
        conversions = {file for file in recorded if file.parent == entry}
        for file in (own for own in conversions if not _user_of(own, users)):
            removal.delete(file)
            file.with_suffix(".source").unlink(missing_ok=True)
        if conversions and not ledger.uses:  # Their sources may be there, and none is known.
            removal.left[root] = _NOT_OURS
        _release(name, recorded | fetched, ledger, users, removal)
        for record in records:
            record.unlink(missing_ok=True)
            record.with_name(f"{record.name}-failed").unlink(missing_ok=True)
        if not any(entry.glob("*.path")):
            removal.empty(entry)


def _users(name: HubName, ledger: Ledger, recorded_too: bool) -> dict[Path, str]:
    """The files that other names use, and with `recorded_too` those in the name's own records."""
    users = {file: key for key, files in ledger.uses.items() if key != name.key for file in files}
    for other in cache.recorded_names():
        if recorded_too or other.key != name.key:
            for kind in cache.RECORD_KINDS:
                files = cache.recorded_files(cache.record_of(other, kind))
                users |= dict.fromkeys(files, str(other))
    return users


def _user_of(file: Path, users: dict[Path, str]) -> str | None:
    """A folder may have several paths: through a link, or on a disk that ignores case."""
    namesakes = (own for own in users if own.name == file.name)
    return next((users[own] for own in namesakes if same_file(own.parent, file.parent)), None)


def _release(
    name: HubName, files: set[Path], ledger: Ledger, users: dict[Path, str], removal: Removal
) -> None:
    """A file in a snapshot is a link to a blob, which goes once no snapshot has a link to it."""
    for file in sorted(files):
        if user := _user_of(file, users):
            removal.left[file] = f"{user} uses it"
        elif not ledger.owns(file):
            removal.left[file] = _NOT_OURS
        else:
            if not ledger.owns_bytes_of(file):
                removal.left[file.resolve()] = _NOT_OURS
            for blob in (own for own in ledger.blobs if same_file(own, file)):
                removal.left[blob] = "another snapshot has a link to it"
            removal.delete(file)
    roots = {blob.parents[1] for blob in ledger.blobs}
    linked = [root / "snapshots" / own for root in roots for own in files_under(root / "snapshots")]
    for blob in filter(ledger.owns, ledger.blobs):
        if not any(same_file(blob, link) for link in linked):
            if blob.is_symlink():
                removal.left[blob.resolve()] = _MAY_BE_SHARED
            removal.delete(blob)
    ledger.uses.get(name.key, set()).difference_update(files)
    # Hugging Face's tools take a repository for damaged if a branch's snapshot is missing.
    if not files_under((root := repository_folder(name.repository)) / "refs"):
        for file in (*files, *ledger.blobs):
            _remove_empty_parents(file, root)
    removal.left = {path: why for path, why in removal.left.items() if os.path.exists(path)}  # noqa: PTH110, since it never raises


def _remove_empty_parents(file: Path, top: Path) -> None:
    with suppress(OSError):
        for folder in (own for own in file.parents if own.is_relative_to(top)):
            folder.rmdir()
