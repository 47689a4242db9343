"""A model's tokenizer and chat template, each built when it is first wanted."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ggplug.errors import Error
from ggplug.formats.metadata import Metadata

if TYPE_CHECKING:
    from ggplug.chat.template import ChatTemplate
    from ggplug.tokenizer.tokenizer import Tokenizer


class LazyText:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self._template: ChatTemplate | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from ggplug.tokenizer.tokenizer import Tokenizer

        return Tokenizer(self.metadata)

    def template(self, source: str | None = None) -> ChatTemplate:
        """The template for this Jinja source, or the model's own. The latest one is cached."""
        from ggplug.chat.template import ChatTemplate, template_source

        if source is None and (source := template_source(self.metadata)) is None:
            source = self._stand_in
        template = self._template  # Other threads may replace it.
        if not template or template.source != source:
            self._template = template = ChatTemplate(self.tokenizer, source)
        return template

    def prepare(self) -> None:
        """Builds both early. A model can run without them, so errors are raised at first use."""
        from ggplug.chat.template import template_source

        with suppress(Error):
            if self.tokenizer and template_source(self.metadata):
                self.template()

    @cached_property
    def _stand_in(self) -> str:
        from ggplug.chat.stand_in_templates import CHATML, stand_in

        description, source = stand_in(self.tokenizer)
        if source != CHATML:
            logging.getLogger("ggplug").warning(
                "the model has no chat template, so chats are written as %s; give its own with "
                "--chat-template-file, or use --raw",
                description,
            )
        return source
