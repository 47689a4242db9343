"""Where the self-test's verdicts and the tuning plans are kept."""

import hashlib
from pathlib import Path

import platformdirs

FORMAT_VERSION = 1


def folder() -> Path:
    return platformdirs.user_cache_path("ggplug", appauthor=False) / f"wgpu-{FORMAT_VERSION}"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
