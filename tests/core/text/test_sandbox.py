import pytest

from ggplug.chat.budget import Budget
from ggplug.chat.sandbox import compile_template, render_template
from ggplug.errors import TemplateError

BIG = "{% set big = 'a' * 10**6 %}"
MANY = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"
GROWING = "{% set n = namespace(x=START) %}{% for i in range(99) %}{% set n.x = STEP %}{% endfor %}"


def repeated(body):
    return MANY.replace("BODY", body)


def grown(start, step):
    return GROWING.replace("START", start).replace("STEP", step)


TREE = grown("1", "(n.x, n.x)")

REFUSED = {
    "may not use the attribute _": [
        "{{ ''.__class__ }}",
        "{{ ''['__class__'] }}",
        "{{ '{0.__class__}'.format(1) }}",
        "{{ [''] | map(attribute='__class__') | list }}",
        "{{ raise_exception.__globals__ }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n.__call__ = 1 %}",
    ],
    "may not call": ["{{ (1).to_bytes(10**10, 'big') }}", "{{ '\t'.expandtabs(10**9) }}"],
    "too much work": [
        repeated(""),
        "{% for i in range(99999) %}{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% for i in range(9) recursive %}{{ loop(range(9)) if loop.depth < 30 }}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        BIG + repeated("{% set x = big[1:] %}"),
        BIG + repeated("{% set x = 'ab' in big %}"),
        BIG + repeated("{% set x = big is lower %}"),
        BIG + "{{ big | unique | list }}",
        BIG + "{{ range(9999) | map(attribute='x', default=big) | join }}",
        *(TREE + use for use in ["{{ n }}", "{{ {n.x: 1} }}", "{{ {}[n.x] }}", "{{ n.x < n.x }}"]),
    ],
    "nested over": [grown("1", "((n.x,),)") + "{{ {n.x: 1} }}"],
    "recurses": ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"],
    "value over the limit": [
        "{{ 'a' * 10**10 }}",
        "{{ 10**10 * [1] }}",
        grown("'a'", "n.x + n.x"),
        grown("'a'", "n.x ~ n.x"),
        grown("'aa'", "n.x.replace('a', n.x)"),
        BIG + "{{ big | replace('', big) }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ range(9999) | join(big) }}",
        BIG + "{{ big.strip(big) }}",
        BIG + "{{ ('{0}' * 9999).format(big) }}",
        BIG + "{{ ('%(a)s' * 9999) % {'a': big} }}",
        "{{ ('\n' * 10**6) | indent(1000, blank=true) }}",
        "{{ range(9999) | list | tojson(indent=1000) }}",
        "{{ ([[1]] * 20000) | sum(start=[]) }}",
        "{{ strftime_now('%999Y' * 99999) }}",
    ],
    "writes over the limit": [
        repeated("a" * 200),
        "{% set x %}" + repeated("a" * 200) + "{% endset %}",
    ],
    "over 64 bits": [grown("3", "n.x * n.x"), "{{ (9**999)**999 }}"],
    "width": [
        "{{ 9**(9**9) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ ('a' | safe).zfill(10**10) }}",
        "{{ 'a' | indent(width=10**10) }}",
        "{{ [1] | batch(10**10, 0) | list }}",
        "{{ [1] | slice(10**10) | list }}",
        "{{ 1 | round(10**10, 'ceil') }}",
        "{{ [1] | tojson(indent=10**10) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '%*d' | format(10**10, 1) }}",
        "{{ '{:.9999999999f}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**10) }}",
    ],
    "failed": [
        "{{ range(10**10) }}",
        "{{ [].clear() }}",
        "{{ lipsum(10**10) }}",
        "{{ '%9999999999d' is even }}",
        "{% include 'other' %}",
        "{{ 1 / 0 }}",
    ],
    "invalid at line 2": ["\n{% if %}", "\n{{ 'a' | wordwrap(1) }}"],
    "cannot be compiled": [
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% for i in x %}" * 30 + "{% endfor %}" * 30,
        "{% break %}",
    ],
    "syntax nodes": ["{{ [" + "1," * 25_000 + "] }}"],
    "the limit is": ["a" * 300_000],
}
CASES = [(cause, source) for cause, sources in REFUSED.items() for source in sources]


@pytest.mark.parametrize(("cause", "source"), CASES, ids=[source[-50:] for _, source in CASES])
def test_refused(cause, source):
    with pytest.raises(TemplateError, match=cause):
        render_template(compile_template(source), {}, Budget(0, 0, 0))


def test_modest_uses_of_priced_operations_work():
    source = (
        "{{ '=' * 3 }} {{ 2**10 }} {{ '%03d%% (x)' % 7 }} {{ '{:>3}'.format('a') }} "
        "{{ 'a\nb' | indent(2) }} {{ 'a'.ljust(2, '.') }} {{ [1, 2] | sum }} {{ 4 is even }} "
        "{{ '-'.join([1, 2] | map('string')) }} {{ range(*[1, 3]) | list }}"
    )
    prompt = render_template(compile_template(source), {}, Budget(0, 0, 0))
    assert prompt == "=== 1024 007% (x)   a a\n  b a. 3 True 1-2 [1, 2]"
