"""What any program has put in the Hugging Face cache, for when the hub cannot be asked."""

from pathlib import Path

from ggplug.formats.shards import shard_names
from ggplug.hub.names import HubName
from ggplug.hub.repository import Repository
from ggplug.hub.repository_files import may_be_draft


def snapshots(name: HubName, other_revisions: set[str]) -> list[Repository]:
    """The cached parts of the revision. For the main branch, its earlier commits follow."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    cache = Path(constants.HF_HUB_CACHE).absolute()
    root = cache / repo_folder_name(repo_id=name.repository, repo_type="model")
    commits = {
        file.relative_to(root / "refs").as_posix(): file.read_text(errors="replace").strip()
        for file in root.glob("refs/**/*")
        if file.is_file()
    }
    wanted = commits.get(name.revision or "main", name.revision)
    folders = sorted(root.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime_ns)
    chosen = [folder for folder in folders if folder.name == wanted]
    if not name.revision:
        named = other_revisions.union(commits.values())
        chosen += [folder for folder in folders if folder.name not in named]
    return [Repository(name.repository, own.name, _whole_files(own), own) for own in chosen]


def without_companions(snapshot: Repository, quant: str) -> Repository:
    """A snapshot is only a part of its repository, so a draft that is alone in it is no model."""
    if quant.endswith(".gguf") or may_be_draft(f"{snapshot.name}-model.gguf"):
        return snapshot
    files = tuple(file for file in snapshot.files if not may_be_draft(file))
    return Repository(snapshot.name, snapshot.commit, files, snapshot.folder)


def _whole_files(folder: Path) -> tuple[str, ...]:
    """Less shards whose siblings are missing, and weights whose tokenizer is."""
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    if "tokenizer_config.json" not in files or not files & {"tokenizer.json", "vocab.txt"}:
        files = {file for file in files if ".safetensors" not in file}
    return tuple(sorted(file for file in files if files.issuperset(shard_names(file))))
