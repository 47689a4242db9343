"""Writes the requirements of `ggplug`, which is only a name for the distributions beside it.

They are on no index, so an install from a clone or a git URL names their folders. A release
(`GGPLUG_RELEASE=1`) must work on other machines, and pins their versions. A metadata hook is not
told what is being built, which is why it takes a switch.
"""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

FOLDERS = {"ggplug-core": "core", "ggplug-cpu": "plugins/cpu", "ggplug-conformance": "conformance"}
REQUIRED = ["ggplug-core", "ggplug-cpu"]
EXTRAS = {"conformance": ["ggplug-conformance"]}


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        # An unpacked sdist has no siblings to point at.
        pinned = os.environ.get("GGPLUG_RELEASE") == "1" or (root / "PKG-INFO").exists()

        def requirements(names: list[str]) -> list[str]:
            if pinned:
                return [f"{name}=={metadata['version']}" for name in names]
            return [f"{name} @ {(root / FOLDERS[name]).as_uri()}" for name in names]

        metadata["dependencies"] = requirements(REQUIRED)
        metadata["optional-dependencies"] = {it: requirements(EXTRAS[it]) for it in EXTRAS}
