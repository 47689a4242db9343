"""Downloads a model from the hub, and converts it where the repository has no such GGUF file."""

from collections.abc import Callable
from pathlib import Path

from ggplug.convert.convert import DEFAULT_TYPE, VOCABULARY_FILES, convert
from ggplug.convert.pooling import MODULES_FILE, module_folders
from ggplug.convert.projector import PROCESSOR_FILES, convert_projector, has_tower
from ggplug.convert.quantize import parse_type
from ggplug.convert.recipe import read_recipe
from ggplug.convert.vocabulary import TOOL_TEMPLATE_FILE
from ggplug.errors import HubError
from ggplug.formats.safetensors_reader import INDEX_FILE, SINGLE_FILE, indexed_files, read_json
from ggplug.formats.shards import shard_names
from ggplug.hub.cache import digest_of_download
from ggplug.hub.download import download
from ggplug.hub.repository import Repository
from ggplug.hub.repository_files import (
    DEFAULT_QUANT,
    gguf_models,
    head_file,
    nearest_to_default,
    projector_file,
)
from ggplug.models.mixes import ALIASES, MIXES

# What a conversion reads besides config.json and the weights.
_TEXT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    TOOL_TEMPLATE_FILE,
    *VOCABULARY_FILES,
)


def fetch_model(
    repository: Repository,
    quant: str,
    entry: Path,
    progress: bool,
    *,
    afresh: bool = False,
    updates: bool = False,
) -> Path:
    """`afresh` downloads it again. `updates` converts it again, if its source has changed."""
    models = gguf_models(repository.files)
    matches = gguf_models(repository.files, quant or DEFAULT_QUANT)
    if not (quant or matches):
        matches = nearest_to_default(models)
    if len(matches) == 1:
        return _download_shards(repository, matches[0], progress, afresh)

    if not models and not _has_safetensors(repository):
        raise HubError(f"{repository.name} holds neither a GGUF model nor a safetensors one")
    type_name = quant.upper() or DEFAULT_TYPE
    is_known = type_name in MIXES or type_name in ALIASES
    if not models or (not matches and is_known and _has_safetensors(repository)):
        converted = entry / f"{parse_type(type_name)}.gguf"
        return _converted(repository, convert, converted, type_name, progress, updates)
    wanted = quant or f"{DEFAULT_QUANT} best"
    raise HubError(
        f"{repository.name} has {len(matches) or 'no'} models that match {wanted}; "
        "after the colon, give the type or the whole name of one of these:"
        + "".join(f"\n  {model}" for model in matches or models)
    )


def fetch_head(repository: Repository, model: str, progress: bool) -> Path | None:
    """`model` is the name of the file that it goes with."""
    head = head_file(repository.files, model)
    return _download_shards(repository, head, progress) if head else None


def fetch_projector(
    repository: Repository, quant: str, entry: Path, progress: bool, *, updates: bool = False
) -> Path | None:
    """A published one, or else one that is converted: to F32 beside such a model, or to F16."""
    if file := projector_file(repository.files):
        return _download_shards(repository, file, progress)
    if not (
        _has_safetensors(repository) and has_tower(read_json(download(repository, "config.json")))
    ):
        return None
    type_name = "F32" if quant.upper() == "F32" else "F16"
    converted = entry / f"mmproj-{type_name}.gguf"
    return _converted(repository, convert_projector, converted, type_name, progress, updates)


def _converted(
    repository: Repository,
    write: Callable[..., None],
    path: Path,
    type_name: str,
    progress: bool,
    updates: bool,
) -> Path:
    if updates or not path.exists():
        config, *others = _fetch_sources(repository, progress)
        digest, record = digest_of_download([config, *others]), path.with_suffix(".source")
        if not (path.exists() and record.exists() and record.read_bytes() == digest.encode()):
            write(config.parent, path, type_name, name=repository.name, progress=progress)
            record.write_bytes(digest.encode())
    return path


def _download_shards(
    repository: Repository, file: str, progress: bool, afresh: bool = False
) -> Path:
    """Gives the path of the first."""
    shards = shard_names(file)
    paths = [download(repository, shard, progress=progress, afresh=afresh) for shard in shards]
    return paths[0]


def _has_safetensors(repository: Repository) -> bool:
    return SINGLE_FILE in repository.files or INDEX_FILE in repository.files


def fetch_folder(repository: Repository, progress: bool) -> Path:
    return _fetch_sources(repository, progress)[0].parent


def _fetch_sources(repository: Repository, progress: bool) -> list[Path]:
    """All that a conversion reads, with config.json first."""
    if not _has_safetensors(repository):
        raise HubError(f"{repository.name} has no {SINGLE_FILE} or {INDEX_FILE} to convert")
    config = download(repository, "config.json")
    read_recipe(config)  # refuses a model that cannot be converted before its weights are fetched
    if SINGLE_FILE in repository.files:
        weights = [SINGLE_FILE]
    else:
        weights = indexed_files(download(repository, INDEX_FILE))
    others = [*_TEXT_FILES, *PROCESSOR_FILES]
    if MODULES_FILE in repository.files:
        modules = module_folders(download(repository, MODULES_FILE).parent)
        others += [
            f"{folder}/{file}" for _, folder in modules for file in ("config.json", SINGLE_FILE)
        ]
    files = [*(file for file in others if file in repository.files), *weights]
    return [config, *(download(repository, file, progress=progress) for file in files)]
