"""What any program has put in the Hugging Face cache, for when the hub cannot be asked."""

from dataclasses import replace
from pathlib import Path

from ggplug.formats.shards import shard_names
from ggplug.hub.names import HubName
from ggplug.hub.repository import Repository, repository_folder
from ggplug.hub.repository_files import may_be_draft
from ggplug.hub.stored import files_under


def snapshots(
    name: HubName, other_revisions: set[str], cache: Path | None = None
) -> list[Repository]:
    """The cached parts of the revision. For the main branch, its earlier commits follow."""
    commits = named_commits(root := repository_folder(name.repository, cache))
    wanted = commits.get(name.revision or "main", name.revision)
    folders = sorted(root.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime_ns)
    chosen = [folder for folder in folders if folder.name == wanted]
    if not name.revision:
        named = other_revisions.union(commits.values())
        chosen += [folder for folder in folders if folder.name not in named]
    return [Repository(name, own.name, _whole_files(own), own) for own in chosen]


def named_commits(root: Path) -> dict[str, str]:
    """By the branches and tags that a repository's folder knows."""
    return {
        ref: (root / "refs" / ref).read_text(errors="replace").strip()
        for ref in files_under(root / "refs")
    }


def without_companions(snapshot: Repository, quant: str) -> Repository:
    """A snapshot is only a part of its repository, so a draft that is alone in it is no model."""
    if quant.endswith(".gguf") or may_be_draft(f"{snapshot.name}-model.gguf"):
        return snapshot
    files = tuple(file for file in snapshot.files if not may_be_draft(file))
    return replace(snapshot, files=files)


def _whole_files(folder: Path) -> tuple[str, ...]:
    """Less shards whose siblings are missing, and weights whose tokenizer is."""
    files = set(files_under(folder))
    if "tokenizer_config.json" not in files or not files & {"tokenizer.json", "vocab.txt"}:
        files = {file for file in files if ".safetensors" not in file}
    return tuple(sorted(file for file in files if files.issuperset(shard_names(file))))
