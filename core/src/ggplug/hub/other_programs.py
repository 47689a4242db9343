"""Where other programs keep their models, and what they call them. Nothing here writes."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggplug.errors import ModelError
from ggplug.formats.safetensors_reader import read_json
from ggplug.hub.cache import commits_of_revisions
from ggplug.hub.names import HubName
from ggplug.hub.repository import hub_cache
from ggplug.hub.snapshots import named_commits, snapshots, without_companions
from ggplug.hub.stored import Stored, files_under, in_repository, is_convertible, loose_models

HUGGING_FACE = "Hugging Face"
# The account of Ollama's service on Linux has its home here.
OLLAMA_SERVICE_MODELS = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_LAYER = "application/vnd.ollama.image."
# One damaged or unreadable file must not hide the other models.
_UNREADABLE = (OSError, ModelError, ValueError, LookupError, TypeError)


def hugging_face_models() -> Iterator[Stored]:
    """llama.cpp downloads to the same cache, and nothing there tells the two apart."""
    return _in_hub_cache(hub_cache(), HUGGING_FACE)


def llama_cpp_models() -> Iterator[Stored]:
    import platformdirs

    usual = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    folder = _from_variable("LLAMA_CACHE") or usual
    if folder != hub_cache():
        yield from _in_hub_cache(folder, "llama.cpp")
    # Earlier releases kept all files in one folder, with a manifest for each name.
    named = {}
    for manifest in sorted(folder.glob("manifest=*=*=*.json")):
        with suppress(*_UNREADABLE):
            _, owner, repository, tag = manifest.stem.split("=")
            files = {
                kind: folder / f"{owner}_{repository}_{own['rfilename']}".replace("/", "_")
                for kind, own in read_json(manifest).items()
                if kind in ("ggufFile", "mmprojFile") and own
            }
            name = f"{owner}/{repository}:{tag}".removesuffix(":latest")
            named[name] = Stored(name, "llama.cpp", files["ggufFile"], files.get("mmprojFile"))
    yield from named.values()
    with suppress(OSError):
        paths = {model.path for model in named.values()}
        yield from (own for own in loose_models(folder, "llama.cpp") if own.path not in paths)


def lm_studio_models() -> Iterator[Stored]:
    """Its folder is laid out as PUBLISHER/REPOSITORY/FILE."""
    user = Path("~").expanduser()
    home = older if (older := user / ".cache/lm-studio").exists() else user / ".lmstudio"
    with suppress(*_UNREADABLE):
        home = Path((user / ".lmstudio-home-pointer").read_text("utf-8").strip())
    home = _from_variable("LMSTUDIO_HOME") or home
    models = home / "models"
    with suppress(*_UNREADABLE):
        models = Path(read_json(home / "settings.json")["downloadsFolder"])
    for folder in sorted(models.absolute().glob("[!.]*/[!.]*/")):
        name = folder.relative_to(folder.parents[1]).as_posix()
        with suppress(OSError):
            yield from in_repository(name, "LM Studio", folder, files_under(folder))
            if is_convertible(folder):
                yield Stored(name, "LM Studio", folder)


def ollama_models() -> Iterator[Stored]:
    """A manifest is at HOST/NAMESPACE/MODEL/TAG, and lists files by their hashes."""
    own = _from_variable("OLLAMA_MODELS") or Path("~/.ollama/models").expanduser()
    for root in dict.fromkeys((own, OLLAMA_SERVICE_MODELS)):
        for manifest in files_under(root / "manifests"):
            with suppress(*_UNREADABLE):
                yield from _ollama_model(root, manifest)


def _ollama_model(root: Path, manifest: str) -> Iterator[Stored]:
    layers: Any = read_json(root / "manifests" / manifest)["layers"]

    def blobs(kind: str) -> list[Path]:
        digests = (
            layer["digest"] for layer in layers if layer["mediaType"] == _OLLAMA_LAYER + kind
        )
        valid = (own for own in digests if re.fullmatch(r"sha256:\w+", own))
        return [root / "blobs" / own.replace(":", "-") for own in valid]

    model, _, tag = manifest.rpartition("/")
    name = re.sub(r"^registry\.ollama\.ai/(library/)?", "", model)
    # Without its adapter it would be another model than the name says.
    if len(files := blobs("model")) == 1 and not blobs("adapter"):
        yield Stored(f"{name}:{tag}", "Ollama", files[0], next(iter(blobs("projector")), None))


def _in_hub_cache(cache: Path, owner: str) -> Iterator[Stored]:
    for root in sorted(cache.glob("models--*")):
        repository = root.name.removeprefix("models--").replace("--", "/")
        with suppress(OSError):
            others = commits_of_revisions(repository)
            for revision in (None, *sorted(named_commits(root).keys() - {"main"})):
                name = HubName(repository, revision)
                for snapshot in snapshots(name, others, cache):
                    assert snapshot.folder
                    models = set(without_companions(snapshot, "").files)
                    found = in_repository(str(name), owner, snapshot.folder, snapshot.files)
                    for model in found:
                        if model.path.relative_to(snapshot.folder).as_posix() in models:
                            yield model
                    has_weights = any(".safetensors" in file for file in snapshot.files)
                    if has_weights and is_convertible(snapshot.folder):
                        yield Stored(str(name), owner, snapshot.folder)


def _from_variable(name: str) -> Path | None:
    return Path(given).absolute() if (given := os.environ.get(name)) else None
