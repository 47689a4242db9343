"""The flags that commands share, and the engine's objects that they stand for."""

import re
from argparse import ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from ggplug.backend import DeviceKind, Option
from ggplug.backend.discovery import Catalog, declared_options, discover
from ggplug.cli.terminal import note
from ggplug.engine.checks import require_integer
from ggplug.engine.runner import Runner
from ggplug.engine.startup import CACHE_TYPES, Settings, start_runner
from ggplug.errors import InputError
from ggplug.formats.gguf_reader import GgufFile, read_gguf
from ggplug.models import open_checkpoint
from ggplug.tools.locate import locate_model

_PLUGIN = "plugin:"


def valued(kind: Callable[[str], Any], sweep: bool, metavar: str | None = None) -> dict[str, Any]:
    """`add_argument`'s keywords for a flag with one value, or with a list of them to sweep."""
    if not sweep:
        return {"type": kind, "metavar": metavar}

    def values(text: str) -> list[Any]:
        return [kind(item) for item in text.split(",")]

    values.__name__ = kind.__name__  # argparse's errors name it
    return {"type": values, "metavar": metavar, "action": "extend"}


def combinations(args: Namespace) -> Iterator[Namespace]:
    """`args` once for each way to pick one value from every list."""
    lists = {name: it for name, it in vars(args).items() if isinstance(it, list)}
    for values in product(*lists.values()):
        yield Namespace(**vars(args) | dict(zip(lists, values, strict=True)))


def add_source_arguments(parser: ArgumentParser, *, sweep: bool = False) -> None:
    """-m and -hf."""
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    path, name = valued(str, sweep, "PATH"), valued(str, sweep, "REPO[:QUANT]")
    if sweep:
        path["type"] = lambda text: [text] if Path(text).exists() else text.split(",")
    add("-m", "--model", **path, help="a GGUF file or a safetensors folder")
    add("-hf", "--hf-repo", **name, help="a model on the Hugging Face hub")


def add_model_arguments(parser: ArgumentParser, *, sweep: bool = False) -> None:
    """All that loading a model takes. Call it after adding the command's own flags."""
    add_source_arguments(parser, sweep=sweep)
    add = parser.add_argument_group("loading").add_argument
    dtype, count = valued(str, sweep, "TYPE"), valued(int, sweep, "N")
    add("-dev", "--device", **valued(str, sweep), help="auto, or names from `ggplug devices`")
    add("-c", "--ctx-size", **count, help="the context, in tokens")
    add("-b", "--batch-size", **count, help="a cap on -ub")
    add("-ub", "--ubatch-size", **count, help=f"the most tokens in a step ({Settings.micro_batch})")
    add("-ctk", "--cache-type-k", **dtype, help=f"of cached keys: {', '.join(CACHE_TYPES)} (f16)")
    add("-ctv", "--cache-type-v", **dtype, help="of cached values, from the same list (f16)")
    add(
        *("-ngl", "--gpu-layers", "--n-gpu-layers"),
        **valued(layer_count, sweep, "all|auto|N"),
        help="must cover every layer, unless the device is a CPU",
    )
    ignored = "accepted for llama.cpp's sake; it is always on"
    add("-fa", "--flash-attn", nargs="?", choices=("on", "auto", "1"), help=ignored)
    add("--jinja", "--no-mmap", action="store_true", help=ignored)
    add_plugin_arguments(parser, sweep=sweep)


def layer_count(text: str) -> int:
    return -1 if text in ("all", "auto") else int(text)


def add_plugin_arguments(parser: ArgumentParser, *, sweep: bool = False) -> None:
    """The installed plugins' options. Call it last: a flag that is taken is left to its owner."""
    plugins = tuple(discover())
    parser.set_defaults(plugins=plugins)
    group = parser.add_argument_group("plugins")
    for option in declared_options(plugins):
        how = valued(option.type, sweep, option.name.upper())
        if option.type is bool:
            how = {"action": BooleanOptionalAction}
        with suppress(ArgumentError, ValueError):
            group.add_argument(
                *_free_flags(parser, option),
                **how,
                dest=_PLUGIN + option.name,
                help=option.help.replace("%", "%%"),
            )


def _free_flags(parser: ArgumentParser, option: Option) -> list[str]:
    taken = parser._option_string_actions
    flags = [it for it in option.flags if re.fullmatch(r"--?\w[\w-]*", it) and it not in taken]
    return flags or [f"--plugin-{option.name.replace('_', '-')}"]


def plugin_options(args: Namespace) -> dict[str, Any]:
    """Every plugin's options by name; None where the user gave none."""
    given = vars(args).items()
    return {name.removeprefix(_PLUGIN): it for name, it in given if name.startswith(_PLUGIN)}


def catalog(args: Namespace) -> Catalog:
    return Catalog(args.plugins, plugin_options(args))


def settings(args: Namespace) -> Settings:
    micro_batch = Settings.micro_batch if args.ubatch_size is None else args.ubatch_size
    if args.batch_size is not None:
        require_integer("the batch size", args.batch_size, 1)
        micro_batch = min(micro_batch, args.batch_size)
    return Settings(
        args.device or Settings.device,
        args.ctx_size or None,
        micro_batch,
        args.cache_type_k or Settings.cache_type_k,
        args.cache_type_v or Settings.cache_type_v,
    )


def read_model(args: Namespace) -> GgufFile:
    return read_gguf(locate_model(args.model, args.hf_repo, progress=True))


def prepare(args: Namespace) -> tuple[GgufFile, Settings, Catalog]:
    """The arguments of `start_runner`. A wrong setting is found before any download."""
    chosen, plugins = settings(args), catalog(args)
    device = plugins.select(chosen.device)[0]
    file = read_model(args)
    if args.gpu_layers is not None and device.info.kind is not DeviceKind.CPU:
        layers = open_checkpoint(file).layers
        if 0 <= args.gpu_layers < layers:
            raise InputError(
                f"-ngl {args.gpu_layers} would split the model's {layers} layers between "
                f"{device.name} and the CPU, which ggplug cannot do; use -ngl all, or -dev cpu"
            )
    return file, chosen, plugins


def start(file: GgufFile, chosen: Settings, plugins: Catalog) -> Runner:
    """Loads the model, and says where."""
    runner = start_runner(file, chosen, plugins)
    choices = plugins.candidates(chosen.device)
    described = (f"{name} ({choices[name].info.description})" for name in runner.devices)
    note(f"device: {', '.join(described)}; context {runner.context:,}")
    return runner
