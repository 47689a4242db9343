"""The models that `serve` offers, and how its flags load one."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ggplug.api.load import select_devices
from ggplug.cli import options, reply_flags
from ggplug.cli.embed import normalizes
from ggplug.engine.checks import require_integer, require_number
from ggplug.errors import Crowded, Error, InputError
from ggplug.hub.cache import cache_folder
from ggplug.hub.library import list_models
from ggplug.hub.locate import by_name, read_model
from ggplug.hub.stored import Stored, in_models_folder
from ggplug.models import open_checkpoint, respelled
from ggplug.scheduler.pool import DevicePool
from ggplug.server.models import Models, Offer
from ggplug.server.served import Served
from ggplug.terminal import note

# By their places in the parsed flags.
_FOR_ONE_MODEL = {
    "alias": "-a",
    "mmproj": "--mmproj",
    "lora": "--lora",
    "draft": "-md",
    "draft_hf": "-hfd",
    "hf_file": "--hf-file",
}


def served_models(args: Namespace) -> Models:
    """Nothing is read or loaded until they are entered."""
    require_integer("--models-max", args.models_max, 0)
    if (sleep := args.sleep_idle_seconds) != -1:
        require_number("--sleep-idle-seconds, unless -1,", sleep, 0.01, 10**9)
    sleep, loader = None if sleep == -1 else sleep, _Loader(args)
    if args.model is not None or args.hf_repo is not None:
        if args.models_dir is not None:
            raise InputError("give one model, or several with --models-dir, and not both")
        return Models(loader.only_offer(), sleep_seconds=sleep)
    if given := [flag for name, flag in _FOR_ONE_MODEL.items() if getattr(args, name)]:
        raise InputError(f"{given[0]} goes with one model; give that with -m or -hf")
    if args.models_dir is not None and not Path(args.models_dir).is_dir():
        raise InputError(f"--models-dir must be a folder, and {args.models_dir} is none")
    select_devices(options.settings(args, args.parallel), options.catalog(args))
    return Models(
        loader.offers, most=args.models_max, sleep_seconds=sleep, autoload=args.models_autoload
    )


class _Loader:
    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._chat_defaults = reply_flags.chat_options(args)
        self._defaults = reply_flags.reply_options(args) | {"cache_prompt": args.cache_prompt}
        self._pool: DevicePool | None = None

    def only_offer(self) -> Offer:
        args = self._args
        path = args.model and by_name(args.model)
        own = path.name if isinstance(path, Stored) else Path(path or "").absolute().name
        name = args.alias or args.hf_repo or own.removesuffix(".gguf")
        return Offer(name, partial(self._open, name, path))

    def offers(self) -> Iterator[Offer]:
        folder = self._args.models_dir
        for model in list_models() if folder is None else in_models_folder(Path(folder)):
            sees = bool(model.projector and find_spec("PIL")) and self._args.mmproj is not False
            opener, check = partial(self._open_listed, model), partial(_check, model)
            yield Offer(model.name, opener, check, sees, model.encodes, model.stamps)

    @contextmanager
    def _open_listed(self, model: Stored) -> Iterator[Served]:
        with _without_folders(model), self._open(model.name, model) as served:
            note(f"loaded {model.name}")
            yield served
        note(f"unloaded {model.name}")

    @contextmanager
    def _open(self, name: str, path: str | os.PathLike[str] | None) -> Iterator[Served]:
        args = Namespace(**vars(self._args) | {"model": path})
        if not (self._pool and self._pool.is_taken):  # A new catalog reads the free memory anew.
            self._pool = DevicePool(options.catalog(args))
        model = options.start_model(args, args.parallel, pool := self._pool)
        try:
            model.warm_up(self._chat_defaults.get("chat_template"))
            if "chat" in model.abilities:
                # A wrong default would fail every request.
                trial: Any = self._defaults | {"max_tokens": 0}
                model.complete([0], **trial)
                if args.embedding:
                    note("note: this model writes text; for embeddings from it, give --pooling")
            yield Served(
                name, model, self._chat_defaults, self._defaults, args.parallel, normalizes(args)
            )
        finally:
            with pool:  # Other models' steps would otherwise keep it waiting.
                model.close()


def _check(model: Stored) -> None:
    with _without_folders(model):
        open_checkpoint(respelled(read_model(model, progress=True)))


@contextmanager
def _without_folders(model: Stored) -> Iterator[None]:
    """Clients are told why a load failed, and need not learn this machine's folders."""
    try:
        yield
    except Crowded:
        raise
    except Error as error:
        places = filter(None, (model.path, model.projector, model.head, cache_folder()))
        folders = {f"{folder}{os.sep}" for place in places for folder in place.parents[:-1]}
        longest_first = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
        raise Error(re.sub(longest_first, "", str(error))) from error
