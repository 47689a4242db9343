"""Fetches the hub's present version of a name, with all that loading it would fetch."""

import logging
from pathlib import Path

from ggplug.errors import HubError, ModelError
from ggplug.hub.cache import locked, naming_file_errors, record_of, write_record
from ggplug.hub.fetch import fetch_head, fetch_model, fetch_projector
from ggplug.hub.locate import listed, read_model
from ggplug.hub.names import HubName
from ggplug.hub.remove import Removal, remove_outdated
from ggplug.hub.repository import Repository
from ggplug.models import can_have_head, can_see, has_head, respelled


def pull(name: HubName, *, progress: bool = False) -> tuple[Path, Removal]:
    """The model's file, and what became of the earlier version, which stays until then."""
    repository, record = listed(name), record_of(name, "path")
    with naming_file_errors():
        with locked(record.parent):
            model = fetch_model(repository, name.quant, record.parent, progress, updates=True)
            write_record(record, model)
        _pull_companions(repository, name, progress)
        return model, remove_outdated(name, str(repository.commit))


def _pull_companions(repository: Repository, name: HubName, progress: bool) -> None:
    try:
        file = respelled(read_model(hf=str(name), progress=progress))
        sees, lacks_head = can_see(file), can_have_head(file) and not has_head(file)
    except HubError:
        raise
    except ModelError as error:
        logging.getLogger("ggplug").warning("%s is fetched, but will not load: %s", name, error)
        return
    with locked(entry := record_of(name, "path").parent):
        if sees:
            projector = fetch_projector(repository, name.quant, entry, progress, updates=True)
            write_record(record_of(name, "mmproj"), projector or "")
        if lacks_head:
            head = fetch_head(repository, file.paths[0].name, progress)
            write_record(record_of(name, "head"), head or "")
