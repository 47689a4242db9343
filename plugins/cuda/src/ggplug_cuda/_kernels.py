"""Compiles each module once for a card, and keeps the result on disk."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ggplug.backend import CODEBOOK_TYPES, codebook, write_whole
from ggplug.graph import DType
from ggplug_cuda._steps import Module

if TYPE_CHECKING:
    from ggplug_cuda._driver import Gpu

CACHE_VERSION = "cuda-1"
DIGEST_BYTES = 32

Report = Callable[[int, int], None]


@cache
def sources() -> dict[str, str]:
    files = sorted(Path(__file__).with_name("kernels").glob("*.cu*"))
    return {file.name: file.read_text(encoding="utf-8") for file in files}


@cache
def sources_hash() -> str:
    return short_hash(sources())


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def macro_options(module: Module) -> list[str]:
    options = [f"-D{name}={value}" for name, value in module.macros]
    return options + ["-DCODEBOOKS"] * _has_codebooks(module)


def module_sources(module: Module) -> dict[str, str]:
    if not _has_codebooks(module):
        return sources()
    return sources() | {"codebooks.cuh": "".join(map(_codebook_array, CODEBOOK_TYPES))}


def _has_codebooks(module: Module) -> bool:
    return any(value == dtype.name for _, value in module.macros for dtype in CODEBOOK_TYPES)


@cache
def _codebook_array(dtype: DType) -> str:
    entries = codebook(dtype).view(np.uint32)
    words = ",".join(map(hex, entries.ravel().tolist()))
    return f"TABLE Words<{entries.shape[1]}> {dtype.name}_CODEBOOK[] = {{{words}}};\n"


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("ggplug", appauthor=False) / CACHE_VERSION


class Kernels:
    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu
        self._modules: dict[Module, int] = {}
        self._functions: dict[tuple[Module, str], int] = {}

    def load(self, modules: Iterable[Module], report: Report = lambda done, total: None) -> None:
        missing = [module for module in dict.fromkeys(modules) if module not in self._modules]
        for module, image in images(self._gpu, missing, report).items():
            self._modules[module] = self._gpu.load_module(image)

    def function(self, module: Module, name: str) -> int:
        if (module, name) not in self._functions:
            self.load([module])
            self._functions[module, name] = self._gpu.function(self._modules[module], name)
        return self._functions[module, name]

    def close(self) -> None:
        self._functions.clear()
        while self._modules:
            self._gpu.unload_module(self._modules.popitem()[1])


def images(gpu: "Gpu", modules: Sequence[Module], report: Report) -> dict[Module, bytes]:
    """Each module's machine code, from the disk cache. Missing ones are compiled in parallel, with
    progress sent to `report`."""
    found = {module: image for module in modules if (image := _stored(image_path(gpu, module)))}
    if missing := [module for module in modules if module not in found]:
        report(0, len(missing))
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            jobs = {pool.submit(_compile, gpu, module): module for module in missing}
            for done, job in enumerate(as_completed(jobs), 1):
                found[jobs[job]] = job.result()
                report(done, len(missing))
        finally:
            pool.shutdown(cancel_futures=True)
    return found


def image_path(gpu: "Gpu", module: Module) -> Path:
    key = short_hash(sources_hash(), module, gpu.compiler, gpu.card.architecture)
    return cache_folder() / "kernels" / key


def _stored(path: Path) -> bytes | None:
    # The driver trusts an image, so a damaged one must not reach it.
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
            return stored[DIGEST_BYTES:]
    return None


def _compile(gpu: "Gpu", module: Module) -> bytes:
    image = gpu.compile(module_sources(module), module.file, macro_options(module))
    with suppress(OSError):  # Without a cache, a start is only slower.
        write_whole(image_path(gpu, module), hashlib.sha256(image).digest() + image)
    return image
