"""Downloads a file into the Hugging Face cache, in that cache's layout, and records doing so.

huggingface_hub starts a download anew in each process, and does not say what it has written. So
it is left the requests, and the files are made here.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from ggplug.errors import HubError
from ggplug.formats.atomic import put_in_place
from ggplug.hub.ledger import PARTIAL_SUFFIX, note, read_ledger
from ggplug.hub.repository import Repository, explained, repository_folder

# The hub serves larger files only by a protocol of its own.
_MOST_HTTP_BYTES = 50 * 10**9


def download(
    repository: Repository, file: str, *, progress: bool = False, afresh: bool = False
) -> Path:
    """The file's path in the Hugging Face cache. It is fetched if it is not there, or `afresh`."""
    if file not in repository.files:
        raise HubError(f"{repository.name} lacks the file {file}")
    if repository.folder:
        return repository.folder / file
    within = PureWindowsPath(_checked(repository.commit), file)  # It splits at both slashes.
    if within.anchor or ".." in within.parts:
        raise HubError(f"{repository.name} lists {file!r}, which is no name for a file in it")
    path = repository_folder(repository.name).joinpath("snapshots", *within.parts)
    note(repository.asked_as, used=[path])  # First, so that another name's `rm` spares it.
    if afresh or not path.exists():
        with explained(f"{file} from {repository.name}"):
            _fetch(repository, file, path, _bar(progress), afresh)
    return path


def _fetch(repository: Repository, file: str, path: Path, bar: Any, afresh: bool) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.utils._fixes import WeakFileLock

    url = hf_hub_url(repository.name, file, revision=repository.commit)
    remote = get_hf_file_metadata(url, retry_on_errors=True)
    root = repository_folder(repository.name)
    blob = root / "blobs" / _checked(remote.etag)
    partial = blob.with_name(blob.name + PARTIAL_SUFFIX)
    lock = root.parent / ".locks" / root.name / f"{blob.name}.lock"  # The library takes it too.
    for folder in (blob.parent, path.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        ledger = read_ledger(repository.name)
        ours = [own for own in (blob, path) if ledger.owns(own) or not own.exists()]
        if not afresh and (remote.size or 0) <= _MOST_HTTP_BYTES:
            if is_new := not blob.exists():
                note(repository.asked_as, used=[partial])
                _resume(url, file, partial, remote.size, bar)
                put_in_place(partial, blob)
            _link(path, blob)
            if is_new and not path.exists():  # The disk has no links.
                put_in_place(blob, path)
    if afresh or not path.exists():
        hf_hub_download(
            repository.name, file, revision=repository.commit, tqdm_class=bar, force_download=afresh
        )
    note(repository.asked_as, made=ours)


def _resume(url: str, file: str, partial: Path, size: int | None, bar: Any) -> None:
    """The hub names large files by their SHA-256. A small one has none, and starts anew."""
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils._headers import build_hf_headers

    has_hash = re.fullmatch("[0-9a-f]{64}", partial.stem)
    with partial.open("a+b") as stream:
        if not has_hash or stream.tell() > (size or 0):
            stream.truncate(0)
        start = stream.seek(0, os.SEEK_END)
        known: Any = {"expected_size": size, "displayed_filename": file, "tqdm_class": bar}
        http_get(url, stream, resume_size=start, headers=build_hf_headers(), **known)
        stream.seek(0)
        if not has_hash or hashlib.file_digest(stream, "sha256").hexdigest() == partial.stem:
            return
    partial.unlink()
    if not start:
        raise HubError(f"{file} arrived, but does not have the SHA-256 that the hub gives for it")
    _resume(url, file, partial, size, bar)  # The earlier part may be the one that is spoiled.


def _link(path: Path, blob: Path) -> None:
    """Windows lets few users make symbolic links. It does nothing where neither kind works."""
    from huggingface_hub import constants

    if path.exists():
        return
    path.unlink(missing_ok=True)  # A link that leads nowhere.
    with suppress(OSError):
        if not getattr(constants, "HF_HUB_DISABLE_SYMLINKS", False):
            path.symlink_to(os.path.relpath(blob, path.parent))
            return
    with suppress(OSError):
        path.hardlink_to(blob)


def _checked(name: str | None) -> str:
    """The hub's names for a commit and for a file's content become those of files."""
    if not (name and re.fullmatch(r"\w[\w+=-]{0,199}", name, re.ASCII)):
        raise HubError(f"the hub gave {name!r:.80} where a hash was due")
    return name


def _bar(is_shown: bool) -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": not is_shown})  # type: ignore[no-untyped-call]

    return Bar
