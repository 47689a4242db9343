"""The flags that commands share, and the engine's objects that they stand for."""

import os
import re
from argparse import (
    SUPPRESS,
    Action,
    ArgumentError,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
)
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from itertools import product
from typing import Any

from ggplug.api.load import load_parts, select_devices
from ggplug.api.model import Model
from ggplug.backend import Option
from ggplug.backend.discovery import Catalog, declared_options, discover
from ggplug.cli.parser import Once
from ggplug.engine.checks import require_integer
from ggplug.engine.loaded import Loaded
from ggplug.engine.options import declarations
from ggplug.engine.runner import Runner
from ggplug.engine.settings import LayerCount, Settings
from ggplug.engine.startup import start_runner
from ggplug.errors import InputError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.hub import locate
from ggplug.hub.names import parse_name
from ggplug.models import respelled
from ggplug.models.kit.step import MICRO_BATCH
from ggplug.scheduler.pool import DevicePool
from ggplug.terminal import note

_PLUGIN = "plugin:"
_MOST_SWEPT = 1000


def valued(kind: Callable[[str], Any], sweep: bool, metavar: str | None = None) -> dict[str, Any]:
    """`add_argument`'s keywords for a flag with one value, or with a list of them to sweep."""
    if not sweep:
        return {"type": kind, "metavar": metavar}

    is_count = kind in (int, layer_count)

    def values(text: str) -> list[Any]:
        items = text.split(",")
        return [kind(own) for item in items for own in (_range(item) if is_count else [item])]

    values.__name__ = kind.__name__  # argparse's errors name it
    return {"type": values, "metavar": metavar, "action": "extend"}


def _range(text: str) -> list[str]:
    """llama-bench's first-last, first-last+step and first-last*factor."""
    if not (found := re.fullmatch(r"(\d+)-(\d+)(?:\+(\d+)|\*(\d+))?", text)):
        return [text]
    values, last = [int(found[1])], int(found[2])
    while (
        value := values[-1] * int(found[4]) if found[4] else values[-1] + int(found[3] or 1)
    ) <= last:
        if len(values) == _MOST_SWEPT:
            raise ArgumentTypeError(f"the range {text} has more than {_MOST_SWEPT} values")
        values.append(value)
    return list(map(str, values))


def combinations(args: Namespace) -> Iterator[Namespace]:
    """`args` once for each way to pick one value from every list."""
    lists = {name: value for name, value in vars(args).items() if isinstance(value, list)}
    for values in product(*lists.values()):
        yield Namespace(**vars(args) | dict(zip(lists, values, strict=True)))


def add_source_arguments(
    parser: ArgumentParser, *, sweep: bool = False, required: bool = True
) -> None:
    """-m and -hf."""
    add = parser.add_mutually_exclusive_group(required=required).add_argument
    path, name = valued(str, sweep, "PATH"), valued(str, sweep, "REPO[:QUANT]")
    if sweep:
        path["type"] = paths
    else:
        path["action"] = name["action"] = Once
    add("-m", "--model", **path, help="a GGUF file, a safetensors folder or a listed name")
    add("-hf", "-hfr", "--hf-repo", **name, help="a model on the Hugging Face hub")
    add = parser.add_argument
    add("-hff", "--hf-file", metavar="NAME", help="the repository's file, in place of :QUANT")
    add_token_argument(parser)
    offline = "use only what is downloaded"
    add("--offline", action=_SetVariable, dest="HF_HUB_OFFLINE", nargs=0, help=offline)


def add_token_argument(parser: ArgumentParser) -> None:
    add: Any = partial(parser.add_argument, action=_SetVariable)
    add("-hft", "--hf-token", dest="HF_TOKEN", metavar="TOKEN", help="for a private repository")


class _SetVariable(Action):
    """The hub's client reads its settings from the environment, when it is first imported."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: Any, *_: Any) -> None:
        os.environ[self.dest] = value or "1"


def hub_name(args: Namespace) -> str | None:
    if args.hf_file and not args.hf_repo:
        raise InputError("--hf-file needs its repository; give -hf")
    name: str | None = args.hf_repo
    return str(parse_name(name)._replace(quant=args.hf_file)) if name and args.hf_file else name


def add_model_arguments(
    parser: ArgumentParser, *, sweep: bool = False, required: bool = True, speculates: bool = False
) -> None:
    """All that loading a model takes. Call it after adding the command's own flags."""
    if not speculates:
        parser.add_argument(
            "--spec-type", dest="speculation", choices=["none"], default="none", help=SUPPRESS
        )
    add_source_arguments(parser, sweep=sweep, required=required)
    add = parser.add_argument_group("loading").add_argument
    own_syntax: dict[str, dict[str, Any]] = {
        "gpu_layers": valued(layer_count, sweep, "all|auto|N"),
        "draft_gpu_layers": valued(layer_count, sweep, "all|auto|N"),
        "draft": {"metavar": "PATH"},
        "pooling": {"metavar": "NAME"},
        "load_mode": valued(str, sweep, "MODE"),
        "tensor_split": valued(proportions, sweep, "N/N/..." if sweep else "N,N,..."),
        "override_tensor": {"action": _Joined, **valued(overrides, sweep, "PATTERN=DEVICE")},
    }
    for field, declared in declarations(Settings):
        if not declared.flags or (declared.for_replies and not speculates):
            continue
        syntax = valued(declared.kind, sweep, "NAME" if declared.kind is str else "N")
        if declared.kind is bool:
            action = BooleanOptionalAction if field.default else "store_true"
            syntax = {"action": action, "default": None}
        add(
            *declared.flags,
            dest=field.name,
            help=declared.help,
            **own_syntax.get(field.name, syntax),
        )
    never: dict[str, Any] = {"action": "store_const", "const": 0}
    if sweep:  # llama-bench's takes 0, 1 or both.
        never = {"action": "extend", "nargs": "?", "const": [0], "metavar": "0,1"}
        never["type"] = lambda text: [0 if is_on else None for is_on in switches(text)]
    add("--no-op-offload", "-nopo", **never, dest="stream_from", help="the same with 0")
    mapping: dict[str, Any] = {"action": "store_const", "const": True}
    if sweep:
        mapping = {"action": "extend", "nargs": "?", "const": [True], "metavar": "0,1"}
        mapping["type"] = switches
    add("--mmap", "-mmp", **mapping, help="the older flag for -lm mmap")
    add("--no-mmap", action="store_true", help="for -lm none")
    add("--mlock", action="store_true", help="for -lm mlock")
    add("-b", "--batch-size", **valued(int, sweep, "N"), help="a cap on -ub")
    add(
        "--lora",
        action=_Joined,
        type=_adapters,
        metavar="PATH",
        help="a GGUF adapter or a PEFT folder",
    )
    add(
        "--lora-scaled",
        dest="lora",
        action=_Scaled,
        nargs="+",
        metavar="PATH:SCALE",
        help="the same with a scale",
    )
    if speculates:
        off: dict[str, Any] = {"dest": "mmproj", "action": "store_const", "const": False}
        add("-mm", "--mmproj", action=Once, metavar="PATH", help="the projector for images")
        add("--no-mmproj", "--no-mmproj-auto", **off, help="do not fetch or load one")
        add(
            "--lora-init-without-apply", action="store_true", help="a request must ask for adapters"
        )
    add_plugin_arguments(parser, sweep=sweep)


class _Joined(Action):
    """Joins the tuples of a flag that repeats, since a list would be swept."""

    def __call__(self, parser: ArgumentParser, args: Namespace, values: Any, *_: Any) -> None:
        setattr(args, self.dest, (*(getattr(args, self.dest) or ()), *values))


class _Scaled(_Joined):
    """llama.cpp takes PATH:SCALE, in a comma list, and took the two as separate words."""

    def __call__(self, parser: ArgumentParser, args: Namespace, values: Any, *_: Any) -> None:
        given = [item.rpartition(":")[::2] for item in values[0].split(",")]
        try:
            pairs = [(path, float(scale)) for path, scale in ([values] if values[1:] else given)]
        except ValueError:
            raise ArgumentError(self, f"it takes PATH:SCALE, not {' '.join(values)!r}") from None
        super().__call__(parser, args, pairs)


def _adapters(text: str) -> list[tuple[str, float]]:
    return [(path, 1.0) for path in paths(text)]


def paths(text: str) -> list[str]:
    """A comma list, unless a file has that name."""
    return [text] if os.path.exists(text) else text.split(",")  # noqa: PTH110, since it never raises


def layer_count(text: str) -> LayerCount:
    """llama.cpp also writes -1 for auto and -2 for all."""
    try:
        return "auto" if text in ("auto", "-1") else "all" if text in ("all", "-2") else int(text)
    except ValueError:
        raise ArgumentTypeError(f"it takes a whole number, all or auto, not {text!r}") from None


def proportions(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.split("[,/;]", text)))
    except ValueError:
        raise ArgumentTypeError(
            f"it takes a number for each device, as in 3/1, not {text!r}"
        ) from None


def overrides(text: str) -> tuple[tuple[str, str], ...]:
    """A pattern may hold commas of its own, as in `{1,2}`."""
    rule = r"\s*(.+?)\s*=\s*([\w:-]+)\s*(?:[,;]|$)"
    if re.sub(rule, "", text):
        raise ArgumentTypeError("it takes PATTERN=DEVICE, such as exps=cpu")
    return tuple(re.findall(rule, text))


def switches(text: str) -> list[bool]:
    words = {"0": False, "off": False, "1": True, "on": True}
    if not words.keys() >= set(text.split(",")):
        raise ArgumentTypeError("it takes 0, 1, or both as 0,1")
    return [words[word] for word in text.split(",")]


def add_plugin_arguments(parser: ArgumentParser, *, sweep: bool = False) -> None:
    """The installed plugins' options. Call it last: a flag that is taken is left to its owner."""
    plugins = tuple(discover())
    parser.set_defaults(plugins=plugins)
    group = parser.add_argument_group("plugins")
    for option in declared_options(plugins):
        flags, how = _free_flags(parser, option), valued(option.type, sweep, option.name.upper())
        add = partial(group.add_argument, dest=_PLUGIN + option.name)
        if option.type is bool:
            swept = {"type": switches, "metavar": "0,1", "nargs": "?", "const": [True]}
            how = how | swept if sweep else {"action": BooleanOptionalAction}
        with suppress(ArgumentError, ValueError):
            add(*flags, **how, help=option.help.replace("%", "%%"))
            if option.type is bool and sweep:
                negated = [f"--no-{flag[2:]}" for flag in flags if flag.startswith("--")]
                add(*negated or flags, action="append_const", const=False, help="the same with 0")


def _free_flags(parser: ArgumentParser, option: Option) -> list[str]:
    taken = parser._option_string_actions
    flags = [
        flag for flag in option.flags if re.fullmatch(r"--?\w[\w-]*", flag) and flag not in taken
    ]
    return flags or [f"--plugin-{option.name.replace('_', '-')}"]


def plugin_options(args: Namespace) -> dict[str, Any]:
    """Every plugin's options by name; None where the user gave none."""
    given = vars(args).items()
    return {name.removeprefix(_PLUGIN): value for name, value in given if name.startswith(_PLUGIN)}


def catalog(args: Namespace) -> Catalog:
    return Catalog(args.plugins, plugin_options(args))


def settings(args: Namespace, sequences: int | None = None) -> Settings:
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    given |= {
        "context": args.context or None,
        "sequences": sequences,
        "load_mode": args.load_mode or _older_load_mode(args),
        "override_tensor": _first_of_each(args.override_tensor or ()),
    }
    if getattr(args, "lora_init_without_apply", False):
        given["lora"] = [(path, 0.0) for path, _ in args.lora or ()]
    if getattr(args, "reranking", False):
        given["pooling"] = "rank"
    if args.batch_size is not None:
        require_integer("the batch size", args.batch_size, 1)
        if args.batch_size < (MICRO_BATCH if args.micro_batch is None else args.micro_batch):
            given["micro_batch"] = args.batch_size
    chosen: dict[str, Any] = {
        name: value for name, value in given.items() if value not in (None, "")
    }
    return Settings(**chosen)


def _older_load_mode(args: Namespace) -> str | None:
    maps = False if args.no_mmap else args.mmap
    if args.mlock:
        return "mmap+mlock" if maps else "mlock"
    return None if maps is None else "mmap" if maps else "none"


def _first_of_each(rules: Sequence[tuple[str, str]]) -> dict[str, str] | None:
    kept: dict[str, str] = {}
    for pattern, device in rules:
        kept.setdefault(pattern, device)
    return kept or None


def read_model(args: Namespace) -> GgufFile:
    return respelled(read_as_stored(args))


def read_as_stored(args: Namespace) -> GgufFile:
    return locate.read_model(args.model, hub_name(args), progress=True)


def prepare(args: Namespace, sequences: int | None = None) -> tuple[GgufFile, Settings, Catalog]:
    """The arguments of `start_runner`. A wrong setting is found before any download."""
    chosen, plugins = settings(args, sequences), catalog(args)
    select_devices(chosen, plugins)
    return read_model(args), chosen, plugins


def start(file: GgufFile, chosen: Settings, plugins: Catalog) -> Runner:
    """Loads the model, and says where."""
    runner = start_runner(file, chosen, plugins, progress=True)
    _announce(runner, plugins)
    return runner


def start_model(
    args: Namespace, sequences: int | None = None, pool: DevicePool | None = None
) -> Model:
    """Both at once, for a model with its tokenizer and template."""
    chosen, plugins = settings(args, sequences), pool.catalog if pool else catalog(args)
    text, loaded = load_parts(args.model, hub_name(args), chosen, plugins, progress=True, pool=pool)
    _announce(loaded, plugins)
    return Model(text, loaded)


def _announce(model: Loaded, plugins: Catalog) -> None:
    described = (f"{name} ({plugins.choice(name).info.description})" for name in model.devices)
    note(f"device: {', '.join(described)}; context {model.context:,}")
