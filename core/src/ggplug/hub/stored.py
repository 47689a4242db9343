"""A model that is on this machine under a name, and how a folder's files make up such models."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from ggplug.errors import ModelError
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.metadata import Metadata
from ggplug.formats.shards import shard_names, without_shard_number
from ggplug.hub.repository_files import (
    family,
    gguf_models,
    head_file,
    projector_file,
    shortest_quant,
)
from ggplug.models import pooling_of


@dataclass(frozen=True)
class Stored:
    """It stands for its path wherever a model's is taken, and brings the files that go with it."""

    name: str
    owner: str
    """The program that put it there."""
    path: Path
    """A GGUF file or a safetensors folder."""
    projector: Path | None = None
    head: Path | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def files(self) -> list[Path]:
        if self.path.is_dir():
            return sorted(self.path.glob("*.safetensors"))
        firsts = filter(None, (self.path, self.projector, self.head))
        return [first.with_name(name) for first in firsts for name in shard_names(first.name)]

    @property
    def stamps(self) -> tuple[tuple[Path, int, int], ...]:
        """Each file that is there, with its size and time, which tell when it has changed."""
        stamps = []
        for file in self.files:
            with suppress(OSError):
                stamps.append((file, (stat := file.stat()).st_size, stat.st_mtime_ns))
        return tuple(stamps)

    @property
    def nbytes(self) -> int:
        return sum(size for _, size, _ in self.stamps)

    @property
    def type(self) -> str | None:
        """Such as Q4_K_M. None if it is a projector, an adapter or the like, and no model."""
        return "safetensors" if self.path.is_dir() else _type_of(self.path, self.stamps)

    @property
    def encodes(self) -> bool:
        """Whether it is known to give vectors or ranks, and no text."""
        return _encodes(self.path, self.name, self.stamps)


def in_models_folder(folder: Path) -> list[Stored]:
    """As llama-server has them: a model is a GGUF file, or a subfolder with all of its files."""
    found = [*loose_models(folder := folder.absolute(), "")]
    for entry in sorted(folder.glob("[!.]*/")):
        own = [*in_repository(entry.name, "", entry, files_under(entry), always_typed=False)]
        found += own or [Stored(entry.name, "", entry)] * is_convertible(entry)
    return [model for model in found if model.type]


def loose_models(folder: Path, owner: str) -> Iterator[Stored]:
    """The folder's own GGUF files. Where they are of several models, projectors go by name."""
    files = [file.name for file in folder.glob("[!.]*.gguf") if file.is_file()]
    families = {file: family(file) for file in gguf_models(files)}
    is_one_model = len({*families.values()}) == 1
    for file, words in families.items():
        projector = projector_file(own for own in files if is_one_model or family(own) == words)
        name = without_shard_number(file).removesuffix(".gguf")
        yield Stored(name, owner, folder / file, folder / projector if projector else None)


def in_repository(
    name: str, owner: str, folder: Path, files: Iterable[str], always_typed: bool = True
) -> Iterator[Stored]:
    """The GGUF models among those files of the folder, each as NAME:QUANT."""
    models = gguf_models(files := list(files))
    for file in models:
        above = PurePosixPath(file).parents
        near = [own for own in files if PurePosixPath(own).parent in above]
        namesakes = (own for own in near if family(own) == family(file))
        projector, head = projector_file(namesakes) or projector_file(near), head_file(files, file)
        yield Stored(
            f"{name}:{shortest_quant(files, file)}" if always_typed or models[1:] else name,
            owner,
            folder / file,
            folder / projector if projector else None,
            folder / head if head else None,
        )


def files_under(folder: Path) -> list[str]:
    """Those that can be reached, by their paths within it, less macOS's ._ files."""
    walked = ((root, name) for root, _, names in os.walk(folder) for name in names)
    paths = (Path(root, name) for root, name in walked if not name.startswith("._"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path))  # noqa: PTH113, since it never raises


def is_convertible(folder: Path) -> bool:
    """Whether it holds all the safetensors of a model whose architecture ggplug knows."""
    if not any(folder.glob("*.safetensors")):
        return False
    from ggplug.convert.recipe import read_recipe
    from ggplug.formats.safetensors_reader import INDEX_FILE, SINGLE_FILE, indexed_files

    try:
        read_recipe(folder / "config.json")
        return (folder / SINGLE_FILE).exists() or all(
            (folder / name).exists() for name in indexed_files(folder / INDEX_FILE)
        )
    except ModelError:
        return False


@lru_cache(4096)
def _type_of(path: Path, stamps: object) -> str | None:
    """A server lists its models again and again, so a header is read once for each `stamps`."""
    try:
        file = read_gguf(path)
        if not _is_model(file.metadata):
            return None
        number = file.metadata.integer("general.file_type", -1)
    except ModelError:
        return "damaged"
    from gguf import LlamaFileType

    named = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    largest = max(file.weights.values(), key=lambda weight: weight.nbytes, default=None)
    return named.get(number) or (largest.dtype.name if largest else None)


@lru_cache(4096)
def _encodes(path: Path, name: str, stamps: object) -> bool:
    from ggplug.convert.pooling import writes_text
    from ggplug.convert.recipe import read_recipe

    try:
        if path.is_dir():
            return not writes_text(path, read_recipe(path / "config.json"), name)
        return bool(pooling_of(read_gguf(path)))
    except ModelError:
        return False


def _is_model(metadata: Metadata) -> bool:
    is_projector = metadata.text("general.architecture", "") == "clip"
    return metadata.text("general.type", "model") == "model" and not is_projector
