"""Streams the reply to a prompt, or chats."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from functools import partial
from typing import Any

from ggplug.cli import options, reply_flags
from ggplug.cli.chat import Chat, image_part, question
from ggplug.cli.files import read_text
from ggplug.cli.parser import Once
from ggplug.cli.prompt import read_prompt, unescaped
from ggplug.cli.show import show
from ggplug.engine.encoder import not_for_text
from ggplug.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", action=Once, metavar="TEXT", help="without this or -f, ggplug chats")
    add("-f", "--file", action="append", default=[], help="text to follow -p; - is stdin")
    add(
        "--image", action="extend", type=options.paths, default=[], metavar="FILE", help="before -p"
    )
    system = parser.add_mutually_exclusive_group().add_argument
    system("-sys", "--system-prompt", action=Once, metavar="TEXT", help="the system message")
    system(
        "-sysf", "--system-prompt-file", action=Once, metavar="FILE", help="the same from a file"
    )
    mode: Any = partial(parser.add_mutually_exclusive_group().add_argument, action="store_true")
    mode("--raw", "-no-cnv", "--no-conversation", help="continue the text, with no chat template")
    chats = ("-cnv", "--conversation", "-i", "--interactive", "-if", "--interactive-first")
    mode(*chats, help="go on chatting after the reply to -p")
    add(
        "-st", "--single-turn", action="store_true", help="end after the reply to -p, as by default"
    )
    switch: dict[str, Any] = {"action": BooleanOptionalAction}
    add("--parse-special", **switch, help="read control tokens' spellings (on with --raw)")
    add("-e", "--escape", **switch, help=r"read \n and the like in -p and --stop (on with --raw)")
    reply_flags.add_arguments(parser)
    options.add_model_arguments(parser, speculates=True)


def main(args: Namespace) -> int:
    if args.raw if args.escape is None else args.escape:
        args.prompt = args.prompt and unescaped(args.prompt)
        args.stop = [*map(unescaped, args.stop)]
    prompt, system = read_prompt(args.prompt, args.file, args.conversation), args.system_prompt
    system = system if args.system_prompt_file is None else read_text(args.system_prompt_file)
    chat_options, reply_options = reply_flags.chat_options(args), reply_flags.reply_options(args)
    templated = chat_options.keys() & {"chat_template", "chat_template_kwargs"}
    _check_mode(args, prompt, bool(templated or args.image) or system is not None)
    limit, images = reply_options.get("max_tokens"), [*map(image_part, args.image)]

    with options.start_model(args) as model:
        if "chat" not in model.abilities:
            raise InputError(not_for_text(ranks="rerank" in model.abilities))
        if args.raw and prompt is not None:
            special = args.parse_special is not False
            show(model.complete(prompt, special=special, **reply_options), limit)
            return 0
        own: Any = chat_options | reply_options
        opening = [] if system is None else [{"role": "system", "content": system}]
        if prompt is None or (args.conversation and not args.single_turn):
            return Chat(model, own, opening, images).run(prompt)
        show(model.chat([*opening, question(prompt, images)], **own), limit)
        return 0


def _check_mode(args: Namespace, prompt: str | None, is_templated: bool) -> None:
    if args.raw and prompt is None:
        raise InputError("--raw needs a text to continue; give -p or -f")
    if args.raw and is_templated:
        raise InputError(
            "--raw uses no chat template; leave out -sys, --image and --chat-template-*"
        )
    if args.parse_special and not args.raw:
        raise InputError("--parse-special needs --raw: in a chat, only the template makes controls")
