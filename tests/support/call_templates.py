"""Chat templates that write tool calls, each in the manner of a family of models."""

from pathlib import Path

PUBLISHED = Path(__file__).parents[3] / "shared/data/templates"


def template(call, before="", between="", after=""):
    """`call` writes the function `f`, whose call is `c`."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{{{{ {before!r} if loop.first else {between!r} }}}}{call}"
        f"{{{{ {after!r} if loop.last }}}}"
        "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}"
        "{% endif %}"
    )


def _each(argument):
    return "{% for key, value in f.arguments | items %}" + argument + "{% endfor %}"


_VALUE = "{{ value | tojson if value is iterable and value is not string else value }}"
_GEMMA_VALUE = (
    "{% macro v(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, y in x | dictsort %}{{ k }}:{{ v(y) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is iterable %}[{% for y in x %}{{ v(y) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "qwen": template(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n'
        "</tool_call>",
        between="\n",
    ),
    "tags": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each("<parameter={{ key }}>\n" + _VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "llama": template(
        "{{ raise_exception('one call') if loop.index > 1 }}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "typed tags": template(
        '<do tool="{{ f.name }}"><with>'
        + _each('<put key="{{ key }}" text="{{ value is string }}">' + _VALUE + "</put>")
        + "</with></do>",
        *("<calls>", " ", "</calls>"),
    ),
    "python": template(
        "{{ f.name }}("
        + _each("{{ key }}={{ ([value] | string)[1:-1] }}{{ ', ' if not loop.last }}")
        + ")",
        *("[", ", ", "]"),
    ),
    "ids": template(
        "{{ raise_exception('nine') if c.id | length != 9 }}"
        "[CALL]{{ f.name }}[ID]{{ c.id }}[ARGS]{{ '' + f.arguments }}"
    ),
    "named by id": template("<|call_a|>{{ c.id }}<|call_b|>{{ f.arguments | tojson }}<|call_c|>"),
    "gemma": _GEMMA_VALUE
    + template("<|tool_call>call:{{ f.name }}{{ v(f.arguments) }}<tool_call|>"),
}
