"""A model's tokenizer and chat template, each built when it is first wanted."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from ggplug.errors import Error, InputError, TemplateError
from ggplug.formats.metadata import Metadata

if TYPE_CHECKING:
    from ggplug.chat.template import ChatTemplate
    from ggplug.tokenizer.tokenizer import Tokenizer


class LazyText:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self._compiled = lru_cache(4)(self._compile)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from ggplug.tokenizer.tokenizer import Tokenizer

        return Tokenizer(self.metadata)

    def template(self, source: str | None = None, for_tools: bool = False) -> ChatTemplate:
        """The template for this Jinja source, or the model's own."""
        return self._compiled(self.source(for_tools) if source is None else source)

    def usable_template(self, source: str | None, for_tools: bool = False) -> ChatTemplate:
        if not isinstance(source, str | None):
            raise InputError(f"chat_template must be Jinja source, not {source!r:.60}")
        if (template := self.template(source, for_tools)).traits.drops_user:
            raise TemplateError(
                f"the chat template {template.source!r:.60} leaves out the user's message; give "
                "the model's Jinja template with --chat-template-file (chat_template in Python)"
            )
        return template

    def source(self, for_tools: bool = False) -> str:
        from ggplug.chat.template import template_source

        return template_source(self.metadata, for_tools) or self._stand_in

    def _compile(self, source: str) -> ChatTemplate:
        from ggplug.chat.template import ChatTemplate

        return ChatTemplate(self.tokenizer, source)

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
