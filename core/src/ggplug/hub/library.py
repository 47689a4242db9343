"""All the models on this machine that have a name: ggplug's own, and those of other programs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ggplug.errors import ModelError
from ggplug.hub import other_programs
from ggplug.hub.cache import RECORD_KINDS, cache_folder, record_of, recorded_model, recorded_names
from ggplug.hub.ledger import read_ledger
from ggplug.hub.other_programs import HUGGING_FACE
from ggplug.hub.stored import Stored

GGPLUG = "ggplug"


def list_models() -> list[Stored]:
    """It needs no network, and changes nothing."""
    models = (model for model in _by_name().values() if model.type)
    return sorted(models, key=lambda model: model.name.lower())


def find_model(name: str) -> Stored | None:
    """As in Ollama, a name may leave out the tag `latest`."""
    models = _by_name()
    return models.get(name) or models.get(f"{name}:latest")


def _by_name() -> dict[str, Stored]:
    """A name that an earlier program has taken gets its owner's in front."""
    models = {model.name: _with_owner(model) for model in _recorded()}
    paths = {model.path for model in models.values()}
    converted = {_repository(own) for own in models.values() if _is_conversion(own)}
    for model in other_programs.hugging_face_models():
        is_source = model.path.is_dir() and _repository(model) in converted
        if model.path not in paths and not is_source:
            models.setdefault(model.name, _with_owner(model))
    for program in (
        other_programs.llama_cpp_models,
        other_programs.lm_studio_models,
        other_programs.ollama_models,
    ):
        taken = set(models)
        with suppress(OSError):
            for model in filter(_is_whole, program()):
                prefix = f"{model.owner.lower().replace(' ', '')}/" * (model.name in taken)
                models.setdefault(prefix + model.name, replace(model, name=prefix + model.name))
    return models


def _recorded() -> Iterator[Stored]:
    for name in recorded_names():
        path, projector, head = (recorded_model(record_of(name, kind)) for kind in RECORD_KINDS)
        if path:
            yield Stored(str(name), HUGGING_FACE, path, projector, head)


def _with_owner(model: Stored) -> Stored:
    """A file in the shared cache is ggplug's only if its ledger says so."""
    with suppress(ModelError, OSError):
        ledger = read_ledger(_repository(model))
        if _is_conversion(model) or all(map(ledger.owns_bytes_of, model.files[:1])):
            return replace(model, owner=GGPLUG)
    return model


def _repository(model: Stored) -> str:
    return model.name.partition(":")[0].partition("@")[0]


def _is_conversion(model: Stored) -> bool:
    return model.path.is_relative_to(cache_folder())


def _is_whole(model: Stored) -> bool:
    return all(map(os.path.isfile, replace(model, projector=None, head=None).files))
