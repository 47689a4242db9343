"""Finds the usable GPUs, or says which piece is missing."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from ggplug.backend import Unavailable
from ggplug_cuda._cards import Card

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
OLDEST_ARCHITECTURE = 75


def find_cards() -> list[Card]:
    """In the driver's order, which is the fastest first."""
    major = _driver_major()
    extra = f"cuda{min(major, 13)}"
    install = f"Install ggplug with its `{extra}` extra, which suits this driver."
    try:
        with ThreadPoolExecutor(1) as beside:
            beside.submit(_start_driver)
            from ggplug_cuda import _driver
    except ImportError as error:
        raise Unavailable(f"CuPy or cuda-bindings cannot be imported ({error})", install) from error
    _driver.require_nvrtc(major, install)
    cards = _driver.list_cards(install)
    if usable := [card for card in cards if card.architecture >= OLDEST_ARCHITECTURE]:
        return usable
    names = ", ".join(card.name for card in cards)
    raise Unavailable(
        f"the CUDA plugin needs a Turing GPU or later, and found {names}", "Use the Vulkan plugin."
    )


@cache
def _start_driver() -> None:
    """Does the slow part of start-up without the GIL. Later calls report any failure."""
    library, count = ctypes.CDLL(DRIVER_LIBRARY), ctypes.c_int()
    library.cuInit(0)
    library.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        library.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), ordinal)


def _driver_major() -> int:
    try:
        library = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError as error:
        raise Unavailable(
            f"there is no NVIDIA driver ({DRIVER_LIBRARY} cannot be loaded)",
            "Install NVIDIA's driver, or give this container a GPU (--gpus all).",
        ) from error
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    if version.value < 12000:
        raise Unavailable("the NVIDIA driver is older than CUDA 12", "Upgrade it to 525 or later.")
    return version.value // 1000
