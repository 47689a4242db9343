"""The ways to name a model on the hub: OWNER/MODEL[@REVISION][:QUANT], or its page's address."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from ggplug.errors import InputError

_SITE = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/|hf://", re.IGNORECASE)
_PAGE = re.compile(
    r"(?P<repository>[^/]+/[^/]+)/(tree|blob|resolve)/(?P<revision>refs/\w+/[^/]+|[^/]+)/?(?P<path>.*)"
)
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REVISION = re.compile(r"\w[\w./+-]{0,99}", re.ASCII)


class HubName(NamedTuple):
    repository: str
    revision: str | None = None
    """A branch, tag or commit. None is the main branch."""
    quant: str = ""
    """A type, or a file's whole name."""

    def __str__(self) -> str:
        revision, quant = f"@{self.revision}" if self.revision else "", self.quant
        return self.repository + revision + (quant and f":{quant}")

    @property
    def key(self) -> str:
        """The same for all spellings that share a record."""
        return str(self._replace(quant=self.quant.upper()))


def is_address(text: str) -> bool:
    return bool(_SITE.match(text))


def parse_name(text: str) -> HubName:
    """An address only names the model. It is fetched from the configured hub all the same."""
    site = _SITE.match(text)
    name, _, quant = text[site.end() if site else 0 :].partition(":")
    if site:
        name = re.split("[?#]", name)[0].rstrip("/")
    repository, at, revision = name.partition("@")
    if site and (page := _PAGE.fullmatch(name)):
        repository, revision = page["repository"], unquote(page["revision"])
        file = unquote(page["path"])
        quant = quant or ("" if file.endswith((".safetensors", ".json", ".md")) else file)
    has_bad_revision = (at or revision) and not _REVISION.fullmatch(revision)
    has_bad_marks = (
        quant.startswith("/") or "--" in repository or ".." in f"{repository}@{revision}"
    )
    if not _REPOSITORY.fullmatch(repository) or has_bad_revision or has_bad_marks:
        raise InputError(
            f"{text!r:.120} is not a repository's name, which looks like OWNER/MODEL, "
            "OWNER/MODEL@REVISION or the address of its page on the Hugging Face hub"
        )
    return HubName(repository, None if revision in ("", "main") else revision, quant)
