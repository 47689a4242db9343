"""The flags that shape replies: those of `run`, which `serve` takes as its defaults."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from importlib import import_module
from math import inf
from typing import Any

from ggplug.cli.files import read_text
from ggplug.cli.prompt import unescaped
from ggplug.engine.checks import require_integer
from ggplug.engine.sampling import BANNED, RANDOM_SEEDS, SAMPLERS, Sampling
from ggplug.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    several: dict[str, Any] = {"action": "append", "default": []}
    add = parser.add_argument_group("replies").add_argument
    add("-n", "--predict", "--n-predict", type=int, default=-1, metavar="N", help="the most tokens")
    add("--stop", "-r", "--reverse-prompt", **several, metavar="TEXT", help="ends it; may repeat")
    add("--ignore-eos", action="store_true", help="go on past the end of the turn")
    add = parser.add_mutually_exclusive_group().add_argument
    add("-j", "--json-schema", type=json_object, metavar="JSON", help="holds the reply to it")
    add("-jf", "--json-schema-file", metavar="FILE", help="the same from a file")
    add("--grammar", metavar="GBNF", help="holds the reply to it")
    add("--grammar-file", metavar="FILE", help="the same from a file")
    add("--regex", metavar="PATTERN", help="holds the reply to it")

    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--chat-template", metavar="JINJA", help="in place of the model's own; or a name, as chatml"
    )
    add("--chat-template-file", metavar="FILE", help="the same from a file")
    add = parser.add_argument_group("chats").add_argument
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="template variables")
    add("-rea", "--reasoning", choices=("on", "off", "auto"), help="whether the model thinks")
    add("--reasoning-effort", metavar="WORD", help="such as low, for a template that reads it")
    add("--reasoning-budget", type=int, metavar="N", help="the most tokens of reasoning; -1 is any")
    add("--reasoning-budget-message", metavar="TEXT", help="ends reasoning that is cut off")
    formats = ("auto", "deepseek", "deepseek-legacy", "none")
    add("--reasoning-format", choices=formats, help="none leaves the reasoning in the text")

    add = parser.add_argument_group("sampling").add_argument
    for name, declared in SAMPLERS.items():
        default = f"the file's, or {getattr(Sampling, name)}"
        meaning = f"{declared.help} ({default})"
        add(*declared.flags, dest=name, type=declared.kind, metavar="N", help=meaning)
    order = ("--samplers", "--sampler-seq", "--sampling-seq")
    add(*order, metavar="NAME;...", help="those to use, in their usual order (all)")
    add("--dry-sequence-breaker", **several, metavar="TEXT", help="may repeat; none for no breaker")
    add("-l", "--logit-bias", **several, type=_bias, metavar="ID+N", help="such as 15043-inf")
    add("-s", "--seed", type=int, default=-1, metavar="N", help="-1 draws one (-1)")


def reply_options(args: Namespace) -> dict[str, Any]:
    """Of `ReplyOptions`, checked as far as they can be, so that a slip costs no download."""
    own = {name: value for name in SAMPLERS if (value := getattr(args, name)) is not None}
    if "top_k" in own:
        own["top_k"] = max(args.top_k, 0)  # Model cards give -1 for "off".
    if breakers := args.dry_sequence_breaker:
        own["dry_sequence_breakers"] = [unescaped(text) for text in breakers if text != "none"]
    own |= {"seed": None if args.seed in RANDOM_SEEDS else args.seed, "samplers": args.samplers}
    own["logit_bias"] = dict(args.logit_bias)
    Sampling(**own)
    # llama.cpp's -1 and -2 both come to "until the context is full".
    require_integer("-n", args.predict, -2)
    own |= {"max_tokens": args.predict} if args.predict >= 0 else {}
    return own | {"stop": args.stop, "ignore_eos": args.ignore_eos} | _constraint(args)


def chat_options(args: Namespace) -> dict[str, Any]:
    """Those of `PromptOptions` that were given."""
    names = ("reasoning_budget", "reasoning_budget_message", "reasoning_format")
    own = {name: getattr(args, name) for name in (*names, "chat_template_kwargs")}
    effort = None if args.reasoning_effort == "default" else args.reasoning_effort
    own["reasoning_effort"] = {"off": "none", "on": effort or "medium"}.get(args.reasoning, effort)
    if args.chat_template_file is not None:
        own["chat_template"] = read_text(args.chat_template_file)
    elif args.chat_template is not None:
        from ggplug.chat.stand_in_templates import named_template

        own["chat_template"] = named_template(args.chat_template)
    return {name: value for name, value in own.items() if value is not None}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"this is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError('give a JSON object, such as {"name": "value"}')
    return value


def _constraint(args: Namespace) -> dict[str, Any]:
    own = {"json_schema": args.json_schema, "grammar": args.grammar or None, "regex": args.regex}
    if args.grammar_file is not None:
        own["grammar"] = read_text(args.grammar_file)
    if args.json_schema_file is not None:
        try:
            own["json_schema"] = json_object(read_text(args.json_schema_file))
        except ArgumentTypeError as error:
            raise InputError(f"{args.json_schema_file}: {error}") from None
    if given := {name: value for name, value in own.items() if value is not None}:
        import_module("ggplug.chat.grammar.matcher").check_constraint(**given)
    return given


def _bias(text: str) -> tuple[int, float]:
    if not (found := re.fullmatch(r"(\d+)([-+](?:inf|[\d.]+))", text)):
        raise ArgumentTypeError(f"it takes an id and a signed number, as 15043+1.5, not {text!r}")
    return int(found[1]), BANNED if float(found[2]) == -inf else float(found[2])
