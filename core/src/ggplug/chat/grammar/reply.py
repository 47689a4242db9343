"""The grammar of a whole reply: any reasoning, then an answer or calls."""

from typing import NamedTuple

from ggplug.chat.grammar.arguments import arguments_rule
from ggplug.chat.grammar.gbnf import gbnf_rule
from ggplug.chat.grammar.lark import LAYOUT, Rules, Source, one_of, text, without
from ggplug.chat.grammar.patterns import regex_rule, with_rust_patterns
from ggplug.chat.grammar.schema_limits import check_schemas
from ggplug.chat.markup import Markup
from ggplug.chat.messages import Json
from ggplug.chat.tool_formats.description import NAME, PATTERNS, PLACEHOLDER
from ggplug.errors import InputError


class Constraint(NamedTuple):
    """What an answer must be. At most one is set."""

    json_schema: Json | None = None
    grammar: str | None = None
    regex: str | None = None


def reply_grammar(markup: Markup, constraint: Constraint) -> Source:
    try:
        return _reply_grammar(markup, constraint)
    except RecursionError:
        raise InputError("a value in a schema is nested too deeply; simplify it") from None


def _reply_grammar(markup: Markup, constraint: Constraint) -> Source:
    calls, rules = markup.calls, Rules()
    check_schemas([constraint.json_schema, *(tool.parameters for tool in markup.tools)])
    thought, optional = "", "" if markup.is_thinking else "?"
    if thinking := markup.thinking:
        start = "" if markup.is_thinking else f"PAD {text(thinking.start)}"
        thought = rules.lazy(f"{start} ANY {text(thinking.end)}")
    opening = thought and thought + optional
    answer, is_required = _answer_rule(rules, constraint), bool(calls and calls.required)
    branches = [f"{opening} {each}" for each in _calls(rules, markup, not (answer or is_required))]
    if is_required:
        return rules.source(one_of(branches))
    if not answer:
        unended = [f"ANY {text(trigger)} ANY" for trigger in markup.triggers(follows_text=True)]
        free = rules.terminal(without("ANY", [*_banned_starts(markup), *unended]))
        return rules.source(one_of([*branches, f"{opening} {_text_start(rules, markup)} {free}"]))
    if answer.isupper() and (banned := _banned_starts(markup)):  # A terminal
        answer = rules.terminal(without(answer, banned))
    if markup.text_starts:
        lead = f"{opening} {rules.terminal(f'PAD {text(markup.text_starts[0])}')}"
    elif any(trigger.startswith(("{", "[{")) for trigger in markup.triggers(follows_text=False)):
        raise InputError(
            "in this template's format, a JSON answer cannot be told from a tool call; "
            "leave out the schema, or set tool_choice"
        )
    else:
        lead = thought and f"({thought} SPACE?){optional}"
    end = f"{text(markup.text_end)}?" if markup.text_end else ""
    return rules.source(one_of([*branches, f"{lead} {answer} {end}"]))


def _text_start(rules: Rules, markup: Markup) -> str:
    starts = [rules.terminal(f"PAD {text(start)}") for start in markup.text_starts]
    return one_of(starts) if starts else ""


def _banned_starts(markup: Markup) -> list[str]:
    """Text with no mark of its own must not start as reasoning or a call does."""
    starts = markup.triggers(follows_text=False)
    starts += [markup.thinking.start] if markup.thinking and not markup.is_thinking else []
    return [] if markup.text_starts else [rf"/\s*/ {text(start)} ANY" for start in starts]


def _answer_rule(rules: Rules, constraint: Constraint) -> str | None:
    if sum(part is not None for part in constraint) > 1:
        raise InputError("give only one of a JSON schema, a grammar and a regular expression")
    if constraint.json_schema is not None:
        rules.owner = "the schema"
        return rules.json(with_rust_patterns(constraint.json_schema), LAYOUT)
    if constraint.regex is not None:
        return regex_rule(rules, constraint.regex)
    return None if constraint.grammar is None else gbnf_rule(rules, constraint.grammar)


def _calls(rules: Rules, markup: Markup, after_text: bool) -> list[str]:
    """The ways to a turn's calls, each with those calls."""
    if not (markup.calls and (format_ := markup.format) and markup.tools):
        return []
    arguments = {tool.name: arguments_rule(rules, format_, tool) for tool in markup.tools}
    rules.owner = "the tools"

    def call(heads: list[str], lead: str = "PAD") -> str:
        def head(name: str) -> str:
            return rules.terminal(f"{lead} {one_of(_spelled(each, name) for each in heads)}")

        return rules.rule(one_of(f"{head(name)} {rule}" for name, rule in arguments.items()))

    direct = [each.text for each in format_.openings if not each.follows_text]
    later = [each for each in format_.openings if each.follows_text]
    firsts = [call(direct)] if direct else []
    if later and after_text:
        triggers = one_of(text(each.trigger) for each in later)
        lead = rules.lazy(without(f"ANY {triggers}", _banned_starts(markup)))
        rests = [each.text.removeprefix(each.trigger) for each in later]
        firsts.append(f"{_text_start(rules, markup)} {lead} {call(rests, '')}")
    elif later and not (direct and markup.text_starts):
        firsts.append(f"{_text_start(rules, markup)} {call([each.text for each in later])}")
    more = f"{call([format_.next])}*" if format_.next and markup.calls.parallel else ""
    last = f"PAD {_spelled(format_.last, '')}" if format_.last else ""
    last += f" PAD ({text(format_.turn_end)} PAD)?" if format_.turn_end else " PAD"
    return [f"{one_of(firsts)} {more} {rules.terminal(last)}"]


def _spelled(template: str, name: str) -> str:
    pieces = PLACEHOLDER.split(template.replace(NAME, name))
    return " ".join(
        f"/{PATTERNS[piece]}/" if piece in PATTERNS else text(piece) for piece in pieces
    )
