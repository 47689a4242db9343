"""Rewrites the table of architectures in docs/models.md from their records."""

import re
from pathlib import Path

from ggplug.models.registry import built_in_architectures

PAGE = Path(__file__).parents[1] / "docs/models.md"
HEADINGS = "| Architecture | Models | Has |\n|---|---|---|\n"


def page() -> str:
    rows = "".join(
        f"| `{name}` | {architecture.models} | {architecture.features} |\n"
        for name, architecture in built_in_architectures().items()
    )
    before, after = PAGE.read_text("utf-8").split(HEADINGS)
    return before + HEADINGS + rows + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
