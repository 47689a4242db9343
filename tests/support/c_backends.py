"""Builds the C scaffold, with changes, without an installer."""

import os
import shlex
import subprocess

from ggplug.tools.new_backend import new_backend


def compiler():
    return shlex.split(os.environ.get("CC", "cc"))


def built_scaffold(folder, *flags, changes=()):
    """The library of a backend named `chip`. `changes` are (file, old text, new text)."""
    project = new_backend("chip", folder, "c")
    for file, old, new in changes:
        text = (project / file).read_text("utf-8")
        assert old in text
        (project / file).write_text(text.replace(old, new), "utf-8")
    library, sources = folder / "library.so", sorted(project.glob("native/*.c"))
    options = ("-shared", "-fPIC", "-std=c11", "-Wall", "-Werror", "-I", project / "include")
    subprocess.run([*compiler(), *options, *flags, *sources, "-lm", "-o", library], check=True)
    return library
