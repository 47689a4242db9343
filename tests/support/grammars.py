"""Runs grammars and parsers over a vocabulary of bytes, with no model."""

import json
import re

import numpy as np

from ggplug.chat.grammar.matcher import Grammar, grammar_tokens
from ggplug.chat.grammar.reply import Constraint, reply_grammar
from ggplug.chat.lazy import LazyText
from ggplug.chat.parser import ReplyParser
from ggplug.chat.prompt import chat_prompt
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.stream import TextStream
from support.tiny_model import TURN_END, tiny_metadata

HELLO = [{"role": "user", "content": "Hello"}]
_MARKER = re.compile(r"""<[|｜][^<>\s]*[|｜]>|<[\w/:|]+>|\[[A-Z_/]{4,}\]|<\|"\|>""")


def function(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


class Chat:
    """With `controls`, each of the template's tags is a control token."""

    def __init__(self, source, controls=False):
        keys = tiny_metadata() | {"tokenizer.chat_template": source}
        tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
        added = sorted(set(_MARKER.findall(source)) - set(tokens)) if controls else []
        keys["tokenizer.ggml.tokens"] = [*tokens, *added]
        keys["tokenizer.ggml.token_type"] = np.array([*types, *[3] * len(added)])
        self.text = LazyText(Metadata(keys))
        self.tokenizer, self.template = self.text.tokenizer, self.text.template()

    def prompt(self, messages=HELLO, **options):
        return chat_prompt(self.text, 1 << 20, messages, **options)

    def start(self, constraint=(), **options):
        """Sets up the reply to a greeting."""
        self.markup = self.prompt(**options)[1]
        parts = self.tokenizer.split_controls("\0".join(self.markup.markers))
        self.shown = {part for part in parts if isinstance(part, int)} - self.tokenizer.stop_tokens
        self._tokens = grammar_tokens(self.tokenizer, self.shown)
        self._source = reply_grammar(self.markup, Constraint(**dict(constraint)))
        return self

    def grammar(self):
        return Grammar(self._tokens, self._source)

    def ids(self, text):
        """With control tokens for the markers, and bytes for all else."""
        return [
            token
            for part in self.tokenizer.split_controls(text)
            for token in (
                [part]
                if part in self.shown
                else (
                    part.encode()
                    if isinstance(part, str)
                    else self.tokenizer.piece(part, special=True)
                )
            )
        ]

    def accepts(self, text):
        grammar = self.grammar()
        for token in [*self.ids(text), TURN_END]:
            if token not in grammar.allowed():
                return False
            grammar.accept(token)
        return True

    def deltas(self, ids, cuts=None):
        stream, parser = TextStream(self.tokenizer, shown=self.shown), ReplyParser(self.markup)
        deltas, held = [], ""
        for at, token in enumerate(ids):
            held += stream.push(token)
            if cuts is None or at in cuts:
                deltas, held = deltas + parser.push(held), ""
        return deltas + parser.push(held + stream.finish(), is_last=True)

    def read(self, ids, cuts=None):
        """The reasoning, the text, and each call's name and arguments."""
        deltas, calls = self.deltas(self.ids(ids) if isinstance(ids, str) else ids, cuts), []
        for delta in deltas:
            calls += [[delta.tool, ""]] if delta.tool else []
            if delta.arguments:
                calls[-1][1] += delta.arguments
        reasoning, text = ("".join(getattr(d, k) for d in deltas) for k in ("reasoning", "text"))
        return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls]
