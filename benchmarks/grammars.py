"""Times decoding under each kind of grammar, against plain decoding from the same prompt.

Speculation is off, since it would guess the text that a grammar forces. A rate is that of the
tokens after the first, by the reader's clock. Each figure is the median of the rounds.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import ggplug
from harness import Table, count, in_turns, large_model, new_parser, run_stages

TEXT = {"type": "string"}
CITY = {"type": "object", "properties": {"name": TEXT, "history": TEXT}, "required": ["history"]}
CITIES = {
    "type": "object",
    "properties": {"cities": {"type": "array", "items": CITY, "minItems": 9}},
}
CITIES["required"] = ["cities"]
ANY_JSON = r"""
root   ::= "{" ws string ":" ws "[" ws object ("," ws object){8,} "]" ws "}"
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
array  ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\\x00-\x1F] | "\\" ["\\nt])* "\"" ws
number ::= "-"? [0-9]+ ("." [0-9]+)? ws
ws     ::= [ \n]{0,8}
"""
TOOLS = [{"function": {"name": f"save_{number}", "parameters": CITIES}} for number in range(20)]
# In the manner of Qwen's, but for the tools' schemas, which would only make the prompt longer.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = [{"role": "user", "content": "Tell the history of nine cities, at length."}]
KINDS: dict[str, dict[str, Any]] = {
    "A JSON schema": {"json_schema": CITIES},
    "Recursive GBNF": {"grammar": ANY_JSON},
    "A regular expression": {"regex": r"(\d\. [A-Z][\w ,'-]+\.\n){40}"},
    "Text beside 20 tools": {"tools": TOOLS},
    "A call of one": {"tools": TOOLS, "tool_choice": "required"},
}


def rate(model: ggplug.Model, tokens: int, **options: Any) -> float:
    reply = model.chat(QUESTION, chat_template=TEMPLATE, max_tokens=tokens, seed=1, **options)
    next(reply.deltas())
    started, before = time.perf_counter(), reply.completion_tokens
    reply.read()
    return (reply.completion_tokens - before) / (time.perf_counter() - started)


def decode(args: argparse.Namespace) -> Table:
    """Tokens per second."""
    settings: dict[str, Any] = {"device": "cpu", "threads": args.threads, "speculation": "none"}
    with ggplug.load(args.model or large_model(args), context=1024, **settings) as model:
        jobs = [partial(rate, model, args.n_gen, **options) for options in KINDS.values()]
        plain = partial(rate, model, args.n_gen, ignore_eos=True)
        free, *held = map(median, in_turns(args.rounds, plain, *jobs))
    yield "grammar", "tokens/s", "cost"
    yield "None", f"{free:.2f}", ""
    for name, own in zip(KINDS, held, strict=True):
        yield name, f"{own:.2f}", f"{1 - own / free:.1%}"


if __name__ == "__main__":
    parser = new_parser(__doc__, [decode])
    parser.add_argument("-m", "--model", type=Path, help="in place of SmolLM2-1.7B Q4_K_M")
    parser.add_argument("-n", "--n-gen", type=count, default=64)
    run_stages(parser.parse_args())
