"""The Python entry."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from importlib.util import find_spec
from typing import Any

from ggplug.api.model import Model
from ggplug.api.options import require_known
from ggplug.backend.discovery import Catalog, declared_options, discover
from ggplug.chat.lazy import LazyText
from ggplug.engine.drafting import Drafters
from ggplug.engine.encoder import Encoder
from ggplug.engine.runner import Runner
from ggplug.engine.settings import AdapterPaths, LayerCount, Settings
from ggplug.engine.startup import plan_model
from ggplug.errors import Crowded, InputError, OutOfMemory
from ggplug.formats.gguf_reader import GgufFile, read_gguf
from ggplug.hub.locate import by_name, read_head, read_model, read_projector
from ggplug.models import can_have_head, can_see, has_head, is_only_head, respelled
from ggplug.scheduler.pool import DevicePool


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    hf: str | None = None,
    device: str = "auto",
    context: int | None = None,
    micro_batch: int | None = None,
    cache_type_k: str = Settings.cache_type_k,
    cache_type_v: str = Settings.cache_type_v,
    sequences: int = Settings.sequences,
    gpu_layers: LayerCount = "auto",
    tensor_split: Sequence[float] | None = None,
    override_tensor: Mapping[str, str] | None = None,
    cpu_moe: bool = False,
    n_cpu_moe: int | None = None,
    stream_from: int | None = None,
    load_mode: str = "auto",
    speculation: str | Sequence[str] | bool = "auto",
    draft: str | os.PathLike[str] | None = None,
    draft_hf: str | None = None,
    draft_device: str | None = None,
    draft_gpu_layers: LayerCount = "auto",
    draft_max: int = Settings.draft_max,
    draft_min_confidence: float = 0.0,
    pooling: str | None = None,
    lora: AdapterPaths | None = None,
    mmproj: str | os.PathLike[str] | bool | None = None,
    image_min_tokens: int | None = None,
    image_max_tokens: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Model:
    """Loads a model. Use it in a `with` block, or call its `close`.

    Args:
        path: A GGUF file, any shard of one, a safetensors folder, or a name in `ggplug models`.
        hf: In place of `path`, a hub repository as `REPO[@REVISION][:QUANT]` or its address.
        device: `auto`, or a comma list such as `cpu`, the most preferred first.
        context: The positions that the cache holds. By default the most that fit, up to the
            model's own.
        micro_batch: The most tokens in one step. By default 512, or fewer where that gets a prompt
            through several devices sooner.
        cache_type_k: The type of cached keys.
        cache_type_v: The type of cached values.
        sequences: The most replies in one batch. Sliding-window pages, recent pages and
            recurrent slots are held for so many.
        gpu_layers: How many of the last layers stay off the CPU, with the output counted as one;
            `all`; or `auto` for as many as fit.
        tensor_split: The proportions in which the devices share those layers.
        override_tensor: Regular expressions for weights' names, each with a device for them.
        cpu_moe: Whether all experts stay on the CPU.
        n_cpu_moe: The number of first layers whose experts stay on the CPU.
        stream_from: The fewest tokens in a step for which the CPU's weights are sent to the GPU,
            or 0 for never. By default it is measured.
        load_mode: `none` reads the CPU's weights into memory, and `mmap` leaves them in the mapped
            file. `mlock` and `mmap+mlock` also lock them. `auto` maps experts that do not fit.
        speculation: `auto`, `none`, or some of `ngram`, `draft` and `mtp`.
        draft: A smaller model with the same vocabulary, or the file of a prediction head.
        draft_hf: In place of `draft`, a hub repository.
        draft_device: `device` for the draft model. By default, the same.
        draft_gpu_layers: `gpu_layers` for the draft model.
        draft_max: The most tokens in a draft.
        draft_min_confidence: A draft stops at a token that is less likely to be accepted.
        pooling: `mean`, `cls`, `last` or `rank`, in place of an encoder's own. It makes any model
            an encoder, and `none` makes one that can write text do that.
        lora: An adapter's GGUF file or PEFT folder, a list of them, or a mapping to their scales.
        mmproj: The file of the projector for images, or False for none. By default, that of the
            repository or the folder.
        image_min_tokens: The fewest tokens for an image, in models where its size decides.
        image_max_tokens: The most.
        progress: Whether to show downloads, conversions and the compiling of kernels on stderr.
        options: The plugins' own options, such as `threads`.
    """
    given = dict(locals())
    plugins = discover()
    known = [*given, *(option.name for option in declared_options(plugins))]
    require_known("load", options, [name for name in known if name != "options"])
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})
    return Model(*load_parts(path, hf, settings, Catalog(plugins, options), progress=progress))


def load_parts(
    path: str | os.PathLike[str] | None,
    hf: str | None,
    settings: Settings,
    catalog: Catalog,
    *,
    progress: bool,
    pool: DevicePool | None = None,
) -> tuple[LazyText, Runner | Encoder]:
    """A GPU's driver starts, and devices load, with little Python. So a second thread reads the
    file during the first, and builds its tokenizer and template during either.

    It raises `Crowded` if a model that is in `pool` should leave first.
    """
    path = path and by_name(path)
    has_devices, pool = threading.Event(), pool or DevicePool(catalog)

    def read() -> tuple[GgufFile, LazyText]:
        file = respelled(read_model(path, hf, progress=progress))
        text = LazyText(file.metadata)
        if not has_devices.is_set():
            text.prepare()
        return file, text

    with ThreadPoolExecutor(1) as beside:
        # A wrong device should not cost a download or a conversion.
        is_ready = path and not hf and os.path.isfile(path)  # noqa: PTH113, since it never raises
        early = beside.submit(read) if is_ready else None
        try:
            select_devices(settings, catalog)
        finally:
            has_devices.set()
        file, text = early.result() if early else read()
        drafters = read_drafters(file, path, hf, settings, progress=progress)
        projector = find_projector(file, path, hf, settings, progress=progress)
        with pool:
            planned = plan_model(file, settings, pool, drafters, projector, others_may_leave=True)
            beside.submit(text.prepare)
            try:
                if planned.fit.step.pooling:
                    return text, planned.load_encoder(progress=progress)
                return text, planned.load(progress=progress, deferred=settings.load_mode == "auto")
            except OutOfMemory as error:  # Another program has taken what was free.
                if pool.is_taken:
                    raise Crowded(str(error)) from error
                raise


def find_projector(
    file: GgufFile,
    path: str | os.PathLike[str] | None,
    hf: str | None,
    settings: Settings,
    *,
    progress: bool,
) -> GgufFile | None:
    """The one that the user named, or else the one beside the model, if Pillow is there."""
    if not isinstance(settings.mmproj, bool | None):
        return read_gguf(settings.mmproj)
    if settings.mmproj is False or not (can_see(file) and find_spec("PIL")):
        return None
    return read_projector(path, hf, progress=progress)


def read_drafters(
    file: GgufFile,
    path: str | os.PathLike[str] | None,
    hf: str | None,
    settings: Settings,
    *,
    progress: bool,
) -> Drafters:
    """The model's head and its draft model, as far as the settings want them."""
    wanted, given = settings.drafters, None
    if wanted & {"draft", "mtp"} and (settings.draft or settings.draft_hf):
        given = respelled(read_model(settings.draft, settings.draft_hf, progress=progress))
    if given and is_only_head(given):
        return Drafters(head=given, is_head_required=True)
    head, is_required = None, "mtp" in settings.required_drafters
    if "mtp" in wanted and has_head(file):
        head = file
    elif "mtp" in wanted and can_have_head(file):
        head = read_head(path, hf, file, insist=is_required, progress=progress)
    if is_required and not head:
        raise InputError(
            "--spec-type mtp needs a prediction head, which the model lacks; give one with -md"
        )
    return Drafters(head, given if "draft" in wanted else None, is_required)


def select_devices(settings: Settings, catalog: Catalog) -> None:
    """Raises if one that the settings name is missing."""
    for names in (
        settings.device,
        settings.draft_device or settings.device,
        *(settings.override_tensor or {}).values(),
    ):
        catalog.select(names)
