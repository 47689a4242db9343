"""The code on the pages for backend authors."""

import re
import textwrap

from support.environments import REPOSITORY


def blocks(*languages, page="backend-tutorial.md"):
    """The page's code blocks in those languages, as (language, text), in order."""
    text = (REPOSITORY / "docs" / page).read_text("utf-8")
    found = re.findall(r"^```(\w+)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [block for block in found if block[0] in languages]


def add_method(project, method):
    """Adds a method to the end of `DemoDevice`."""
    path = project / "src/ggplug_demo/__init__.py"
    device, heading, rest = path.read_text("utf-8").partition("\nclass DemoBackend")
    path.write_text(device + textwrap.indent(method, "    ") + "\n" + heading + rest, "utf-8")
