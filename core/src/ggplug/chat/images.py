"""Takes the pictures out of a chat's messages, and keeps their places in its prompt."""

from __future__ import annotations

import binascii
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ggplug.chat.messages import IMAGE_PART, IMAGE_ROW, Json
from ggplug.errors import InputError, PromptTooLong, TemplateError
from ggplug.tokenizer.tokenizer import Part, Tokenizer, joined_parts

if TYPE_CHECKING:
    from PIL.Image import Image

    from ggplug.vision import Grid, Projector

Source: TypeAlias = "bytes | Image"

MAX_IMAGES = 256
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Pictures:
    """A message holds a part with a mark of its own in each picture's place."""

    def __init__(self, projector: Projector, tokenizer: Tokenizer) -> None:
        self._projector, self._tokenizer = projector, tokenizer
        self._mark = f"Image{uuid.uuid4().hex}"
        self._layouts: list[list[str | Grid]] = []
        self.sources: list[Source] = []
        placeholder, *more = tokenizer.split_controls(projector.placeholder)
        self._placeholder = placeholder if isinstance(placeholder, int) and not more else None
        self.stand_in = self._placeholder or 0

    @property
    def grids(self) -> list[list[Grid]]:
        return [[own for own in layout if not isinstance(own, str)] for layout in self._layouts]

    def add(self, source: Source) -> Json:
        from ggplug.vision.pictures import picture_size

        if len(self.sources) == MAX_IMAGES:
            raise InputError(f"a chat may have {MAX_IMAGES} images at most")
        self._layouts.append(self._projector.layout(picture_size(source)))
        self.sources.append(source)
        return {"type": "text", "text": self._mark}

    def parts(
        self,
        messages: Sequence[Json],
        render: Callable[[Sequence[Json]], list[Part]],
        context: float,
    ) -> list[Part]:
        """The template writes each picture's placeholder if it can. Else the marks are its text."""
        rows = sum(grid.rows * grid.columns for grids in self.grids for grid in grids)
        if rows >= context:
            raise PromptTooLong(
                f"the images take {rows:,} tokens, which leaves no room in a context of "
                f"{context:,}; send fewer, or raise the context (-c)"
            )
        try:
            parts = render([*map(self._with_image_parts, messages)]) if self._placeholder else []
        except TemplateError:
            parts = []
        if parts.count(self.stand_in) == len(self.sources) and self._placeholder:
            return self._expanded(parts, self._placeholder, "", "")
        marked = [own for part in render(messages) for own in self._cut(part)]
        if marked.count(self._mark) != len(self.sources):
            raise TemplateError("the chat template leaves out an image, or repeats one")
        return self._expanded(marked, self._mark, self._projector.opening, self._projector.closing)

    def _with_image_parts(self, message: Json) -> Json:
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
            return message
        marked = {"type": "text", "text": self._mark}
        parts = [IMAGE_PART if part == marked else part for part in message["content"]]
        return {**message, "content": parts}

    def _cut(self, part: Part) -> Sequence[Part]:
        return re.split(f"({self._mark})", part) if isinstance(part, str) else [part]

    def _expanded(self, parts: list[Part], mark: Part, opening: str, closing: str) -> list[Part]:
        layouts = iter(self._layouts)

        def pieces() -> Iterator[Part]:
            for own in (opening, *next(layouts), closing):
                if isinstance(own, str):
                    yield from self._tokenizer.split_controls(own)
                else:
                    yield from [IMAGE_ROW] * (own.rows * own.columns)

        return joined_parts(own for part in parts for own in (pieces() if part == mark else [part]))


def take_pictures(
    messages: Sequence[Json], projector: Projector | None, tokenizer: Tokenizer
) -> tuple[Sequence[Json], Pictures | None]:
    """The template's checks catch what is no list of messages."""
    if not (isinstance(messages, list | tuple) and any(map(_has_images, messages))):
        return messages, None
    if not projector:
        remedy = "give its projector with --mmproj (mmproj in Python), if it has one"
        remedy = remedy if find_spec("PIL") else "images need the vision extra, ggplug[vision]"
        raise InputError(f"this model cannot take images; {remedy}")
    pictures = Pictures(projector, tokenizer)

    def taken(part: Any) -> Any:
        try:
            return pictures.add(_source(part)) if _is_image(part) else part
        except InputError as error:
            raise InputError(f"image {len(pictures.sources) + 1}: {error}") from None

    return [
        {**own, "content": [*map(taken, own["content"])]} if _has_images(own) else own
        for own in messages
    ], pictures


def _has_images(message: Any) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list | tuple) and any(map(_is_image, content))


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _source(part: Json) -> Any:
    """A string may come from a server's client, so it is never a path and is never fetched."""
    given = part.get(part["type"], part.get("url"))
    given = given.get("url") if isinstance(given, Mapping) else given
    if isinstance(given, os.PathLike):
        try:
            return Path(given).read_bytes()
        except OSError as error:
            raise InputError(f"{given}: {error.strerror}") from None
    if isinstance(given, bytes | bytearray) or type(given).__module__.startswith("PIL."):
        return bytes(given) if isinstance(given, bytearray) else given
    if not (isinstance(given, str) and (start := _DATA_URL.match(given))):
        raise InputError(
            f"give a data: URL in base64, or in Python a Path, bytes or a Pillow image, not "
            f"{given!r:.60}; no URL is fetched"
        )
    try:
        return binascii.a2b_base64(given[start.end() :] + "==")
    except ValueError:
        raise InputError("its data: URL is not valid base64") from None
