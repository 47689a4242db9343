"""Streams the reply to a prompt, or chats."""

import json
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from functools import partial
from importlib import import_module
from typing import Any

from ggplug.api.model import ReplyOptions
from ggplug.cli import options
from ggplug.cli.chat import chat, show
from ggplug.cli.files import read_text
from ggplug.cli.parser import Once
from ggplug.cli.prompt import read_prompt, unescaped
from ggplug.engine.checks import require_integer
from ggplug.engine.sampling import SAMPLERS, Sampling
from ggplug.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", action=Once, metavar="TEXT", help="without this or -f, ggplug chats")
    add("-f", "--file", action="append", default=[], help="text to follow -p; - is stdin")
    add("-sys", "--system-prompt", action=Once, metavar="TEXT", help="the system message")
    add("--raw", "-no-cnv", action="store_true", help="continue the text, with no chat template")
    switch: dict[str, Any] = {"action": BooleanOptionalAction}
    add("--parse-special", **switch, help="read control tokens' spellings (on with --raw)")
    add("-e", "--escape", **switch, help=r"read \n and the like in -p and --stop (on with --raw)")
    add_template_arguments(parser)
    add("-n", "--predict", "--n-predict", type=int, default=-1, metavar="N", help="the most tokens")
    add("--stop", action="append", default=[], metavar="TEXT", help="ends the reply; may repeat")
    add("-j", "--json-schema", type=json_object, metavar="JSON", help="holds the reply to it")
    add("-st", "--single-turn", "--no-display-prompt", action="store_true", help="implied by -p")

    add = parser.add_argument_group("sampling").add_argument
    for name, declared in SAMPLERS.items():
        default = f"the file's, or {getattr(Sampling, name)}"
        meaning = f"{declared.help} ({default})"
        add(*declared.flags, dest=name, type=declared.kind, metavar="N", help=meaning)
    add("-s", "--seed", type=int, default=-1, metavar="N", help="-1 draws one (-1)")
    options.add_model_arguments(parser, speculates=True)


def add_template_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--chat-template-file", metavar="FILE", help="Jinja to use in place of the model's own")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="template variables")


def main(args: Namespace) -> int:
    if args.raw if args.escape is None else args.escape:
        args.prompt = args.prompt and unescaped(args.prompt)
        args.stop = [*map(unescaped, args.stop)]
    prompt = read_prompt(args.prompt, args.file)
    template = None if args.chat_template_file is None else read_text(args.chat_template_file)
    _check_mode(args, prompt)
    # llama.cpp's -1 and -2 both come to "until the context is full".
    require_integer("-n", args.predict, -2)
    limit = None if args.predict < 0 else args.predict
    reply_options = _sampling(args)
    reply_options |= {"max_tokens": limit, "stop": args.stop, "json_schema": args.json_schema}
    if args.json_schema is not None:
        import_module("ggplug.chat.grammar")  # A missing library should not cost a download.

    with options.start_model(args) as model:
        if args.raw and prompt is not None:
            show(
                model.complete(prompt, special=args.parse_special is not False, **reply_options),
                limit,
            )
            return 0
        answer = partial(
            model.chat,
            chat_template=template,
            chat_template_kwargs=args.chat_template_kwargs,
            **reply_options,
        )
        system = args.system_prompt
        opening = [] if system is None else [{"role": "system", "content": system}]
        if prompt is None:
            return chat(answer, opening, model.context, limit)
        show(answer([*opening, {"role": "user", "content": prompt}]), limit)
        return 0


def _check_mode(args: Namespace, prompt: str | None) -> None:
    templated = (args.system_prompt, args.chat_template_file, args.chat_template_kwargs)
    if args.raw and prompt is None:
        raise InputError("--raw needs a text to continue; give -p or -f")
    if args.raw and any(value is not None for value in templated):
        raise InputError("--raw uses no chat template; leave out -sys and --chat-template-*")
    if args.parse_special and not args.raw:
        raise InputError("--parse-special needs --raw: in a chat, only the template makes controls")


def _sampling(args: Namespace) -> ReplyOptions:
    values: Any = {name: value for name in SAMPLERS if (value := getattr(args, name)) is not None}
    if "top_k" in values:
        values["top_k"] = max(args.top_k, 0)  # Model cards give -1 for "off".
    values["seed"] = None if args.seed == -1 else args.seed
    Sampling(**values)  # A wrong value should not cost a download.
    checked: ReplyOptions = values
    return checked


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"this is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError('give a JSON object, such as {"name": "value"}')
    return value
