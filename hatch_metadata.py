"""Writes the requirements of `ggplug`, which is only a name for the distributions beside it.

They are on no index, so an install from a clone or a git URL names their folders. A release
(`GGPLUG_RELEASE=1`) must work on other machines, and pins their versions. A metadata hook is not
told what is being built, which is why it takes a switch.
"""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

REQUIRED = ["core", "cpu"]
# An installer finds no sibling by itself, so an extra also names what its plugin needs.
EXTRAS = {
    "conformance": ["conformance"],
    "cuda": ["cuda[cuda]"],
    "cuda12": ["cuda[cuda12]"],
    "cuda13": ["cuda[cuda13]"],
    "dawn": ["wgpu[dawn]"],
    "metal": ["metal", "wgpu"],
    "ray": ["ray"],
    "server": ["core[server]"],
    "vision": ["core[vision]"],
    "vulkan": ["vulkan", "wgpu"],
}
OUTSIDE_PLUGINS = ("core", "conformance")


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        # An unpacked sdist has no siblings to point at.
        pinned = os.environ.get("GGPLUG_RELEASE") == "1" or (root / "PKG-INFO").exists()

        def requirement(sibling: str) -> str:
            if pinned:
                return f"ggplug-{sibling}=={metadata['version']}"
            name = sibling.partition("[")[0]
            folder = root / name if name in OUTSIDE_PLUGINS else root / "plugins" / name
            return f"ggplug-{sibling} @ {folder.as_uri()}"

        metadata["dependencies"] = [*map(requirement, REQUIRED)]
        metadata["optional-dependencies"] = {
            extra: [*map(requirement, EXTRAS[extra])] for extra in EXTRAS
        }
