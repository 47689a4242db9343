"""A model's tokenizer and chat template, each built when it is first wanted."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ggplug.errors import Error
from ggplug.formats.metadata import Metadata

if TYPE_CHECKING:
    from ggplug.text.template import ChatTemplate
    from ggplug.text.tokenizer import Tokenizer


class LazyText:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._template: ChatTemplate | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from ggplug.text.tokenizer import Tokenizer

        return Tokenizer(self._metadata)

    def template(self, source: str | None = None) -> ChatTemplate:
        """That of the Jinja source, or the model's own. The latest is kept."""
        from ggplug.text.template import ChatTemplate, template_source

        source = template_source(self._metadata) if source is None else source
        template = self._template  # Other threads may replace it.
        if not template or template.source != source:
            self._template = template = ChatTemplate(self.tokenizer, source)
        return template

    def prepare(self) -> None:
        """Builds both ahead. A model can run without them, so a fault waits for their first use."""
        with suppress(Error):
            self.template()
