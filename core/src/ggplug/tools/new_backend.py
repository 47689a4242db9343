"""Writes the project that a backend author starts from."""

import os
import re
import shutil
import tempfile
from importlib.resources import files
from pathlib import Path
from string import Template

from ggplug.backend import INCLUDE_FOLDER
from ggplug.backend.discovery import NAME_RULE, discover, is_backend_name
from ggplug.errors import InputError

# For each kind of backend: template -> its place in the project.
_SHARED = {"README.md.in": "README.md", "test_conformance.py.in": "tests/test_conformance.py"}
_MODULE = "src/${package}/__init__.py"
_C_SOURCES = ("backend.c", "kernels.c", "kernels.h")
KINDS = {
    "array": {"pyproject.toml.in": "pyproject.toml", "array/backend.py.in": _MODULE},
    "buffer": {"pyproject.toml.in": "pyproject.toml", "buffer/backend.py.in": _MODULE},
    "c": {"c/pyproject.toml.in": "pyproject.toml", "c/package.py.in": _MODULE}
    | {f"c/{source}.in": f"native/{source}" for source in _C_SOURCES},
}
# Installing a project of one of these names would replace a part of ggplug.
_OUR_DISTRIBUTIONS = ("core", "conformance", "cpu", "cuda", "metal", "ray", "vulkan", "wgpu")
_MAX_NAME_LENGTH = 32


def new_backend(name: str, parent: str | os.PathLike[str] = ".", kind: str = "array") -> Path:
    """Writes `parent/ggplug-NAME`, whole or not at all, and returns it."""
    if not is_backend_name(name) or len(name) > _MAX_NAME_LENGTH:
        raise InputError(
            f"{name!r} cannot name a backend: a name is {NAME_RULE}, "
            f"and at most {_MAX_NAME_LENGTH} long"
        )
    project = Path(parent, f"ggplug-{name}")
    if os.path.lexists(project):
        raise InputError(f"{project} already exists; move it away or choose another name")
    taken = (*_OUR_DISTRIBUTIONS, *(plugin.name for plugin in discover()))
    if _package(name) in map(_package, taken):
        raise InputError(f"{name!r} is taken by ggplug or an installed plugin; choose another name")

    words = {"name": name, "package": _package(name), "Class": re.sub("[-_]", "", name.title())}
    words["source"] = "native/kernels.c" if kind == "c" else f"src/{words['package']}/__init__.py"
    words["page"] = "backend-tutorial.md" if kind == "array" else "backend-kit.md"
    with tempfile.TemporaryDirectory(prefix=".ggplug-", dir=parent) as staging:
        draft = Path(staging, "project")
        for template, place in (_SHARED | KINDS[kind]).items():
            text = (files("ggplug.tools") / "new_backend_template" / template).read_text("utf-8")
            path = draft / Template(place).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(words), "utf-8")
        if kind == "c":  # A copy, so that it builds without ggplug, and stays at this version.
            shutil.copytree(INCLUDE_FOLDER, draft / "include")
        draft.rename(project)
    return project


def _package(name: str) -> str:
    return "ggplug_" + name.replace("-", "_")
