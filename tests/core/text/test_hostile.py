"""No schema, pattern, template or text ends the process, or takes it for long."""

import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

import ggplug
from ggplug.chat.grammar.schema_limits import MAX_DEPTH
from support.apart import run_apart
from support.grammars import function
from support.tiny_model import write_tiny_model

HELLO = [{"role": "user", "content": "Hello"}]
# It leaves out the schemas, so that the time goes to them and not to a long prompt.
TAGGED = (
    "{% for it in tools or [] %}{{ it.function.description }}{% endfor %}"
    "{% for m in messages %}{{ m.content }}{% for it in m.tool_calls or [] %}"
    "<tool_call>\n<function={{ it.function.name }}>\n"
    "{% for key, value in it.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    "{% endfor %}{% endfor %}"
)
LINKS = [
    lambda next: {"type": "object", "properties": {"a": next}, "required": ["a"]},
    lambda next: {"type": "array", "items": next},
    lambda next: {"allOf": [next, next]},
    lambda next: {"anyOf": [next, {"type": "null"}]},
    lambda next: next,
]


def chain(length, link=LINKS[0], last=None):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": last or {"type": "integer"}}, "$ref": "#/$defs/d0"}


def anchored_chain(length):
    """Its references are not pointers, so only the trial can see how deep it is."""
    links = {f"d{i}": LINKS[0]({"$ref": f"#d{i + 1}"}) for i in range(length)}
    named = {name: link | {"$anchor": name} for name, link in (links | {f"d{length}": {}}).items()}
    return {"$defs": named, "$ref": "#d0"}


def text(pattern):
    return {"type": "string", "pattern": pattern}


SCHEMAS = [
    lambda n, random: chain(n, random.choice(LINKS)),
    lambda n, random: chain(n, random.choice(LINKS), {"$ref": f"#/$defs/d{random.randrange(n)}"}),
    lambda n, random: anchored_chain(n),
    lambda n, random: {"type": "object", "required": [f"p{i}" for i in range(n)]},
    lambda n, random: {"properties": {f"p{i}": {"$ref": "#"} for i in range(n)}},
    lambda n, random: {"patternProperties": {f"^a{i}b": {} for i in range(n)}},
    lambda n, random: {"allOf": [text(f"a{i}") for i in range(n)]},
    lambda n, random: {
        "allOf": [{"anyOf": [{"required": [f"{c}{i}"]} for c in "xy"]} for i in range(n)]
    },
    lambda n, random: {"enum": [f"p{i}" for i in range(n)]},
    lambda n, random: text(random.choice(["a?", "(a|b*)", r"(?i)[\x{0}-\x{10FFFF}]", r"\w"]) * n),
    lambda n, random: text("(" * n + "a" + ")*" * n),
    lambda n, random: text(f"^((a{{{n}}}){{{n}}}){{{n}}}$"),
]
TEMPLATES = [
    lambda n: "{% if a %}" * n + "{% endif %}" * n,
    lambda n: "{{ " + "(" * n + "1" + ")" * n + " }}",
    lambda n: "{{ " + " + ".join(["'a'"] * n) + " }}",
    lambda n: "{% macro f(x) %}{{ f(x) }}{{ f(x) }}{% endmacro %}{{ f(1) }}",
    lambda n: f"{{% for a in range({n}) %}}" * 4 + "{% endfor %}" * 4,
    lambda n: "{% set s = namespace(a=[1]) %}" + "{% set s.a = [s.a, s.a] %}" * n + "{{ s.a }}",
]


def tool(schema):
    return {"type": "function", "function": {"name": "f", "parameters": schema}}


def try_all(path, seed):
    """In a process that the system ends if it takes too much."""
    import resource

    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    random, answered = Random(seed), 0

    def size():
        return random.choice((3, 30, 1500, 30_000))

    requests = [{"json_schema": make(size(), random)} for make in SCHEMAS]
    requests += [{"tools": [tool(make(size(), random))]} for make in SCHEMAS[:5]]
    requests += [{"chat_template": make(size()) + "{{ messages }}"} for make in TEMPLATES]
    with ggplug.load(path, device="cpu", threads=1) as model, ThreadPoolExecutor(1) as thread:
        for request in requests:
            reply = thread.submit(lambda it: model.chat(HELLO, max_tokens=8, **it).read(), request)
            assert isinstance(reply.exception(), ggplug.Error | None), reply.exception()
            answered += not reply.exception()
    return answered


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    metadata = {"tokenizer.chat_template": TAGGED, "llama.context_length": 2**17}
    return write_tiny_model(tmp_path_factory.mktemp("hostile") / "m.gguf", metadata)


@pytest.fixture(scope="module")
def model(path):
    with ggplug.load(path, device="cpu", threads=1) as loaded:
        yield loaded


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize("seed", range(3))
def test_deep_wide_and_cyclic_requests_are_answered_or_refused(path, seed):
    assert run_apart(try_all, path, seed) > 0


@pytest.mark.parametrize("link", LINKS)
def test_references_count_as_depth(model, link):
    schema = chain(1500 if link is LINKS[0] else 5000, link)
    for request in ({"json_schema": schema}, {"tools": [tool(schema)]}):
        with pytest.raises(ggplug.InputError, match=f"nested {MAX_DEPTH:,} deep at most"):
            model.chat(HELLO, **request)


def test_long_and_recursive_schemas_work(model):
    assert model.complete("a", json_schema=chain(200), max_tokens=12).read() == '{"a": {"a": '
    tree = {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}
    assert set(model.complete("a", json_schema=tree, max_tokens=20).read()) <= set("[], ")


def test_what_only_a_trial_shows_is_refused(model):
    with pytest.raises(ggplug.InputError, match="a stack of 4 MiB at most"):
        model.complete("a", json_schema=anchored_chain(1500))


def test_the_size_of_schemas_is_bounded(model):
    with pytest.raises(ggplug.InputError, match="200,000 values"):
        model.complete("a", json_schema={"enum": list(range(200_001))})
    # In a tagged format, each of these would carry all the others.
    each = {f"p{i}": {"$ref": "#", "title": f"{i}" * 2000} for i in range(60)}
    wide = {"properties": each}
    template = TAGGED.replace("{{ value }}", "{{ value if value is string else value | tojson }}")
    with pytest.raises(ggplug.InputError, match="4,194,304 characters"):
        model.chat(HELLO, tools=[function("f", wide, strict=True)], chat_template=template)


def test_a_prompts_characters_are_bounded_however_few_tokens_they_make(model):
    with pytest.raises(ggplug.InputError, match="the limit is 1,572,864"):
        model.complete(" " * 8_000_000)
    with pytest.raises(ggplug.InputError, match="the limit is 1,572,864"):
        model.chat([{"role": "user", "content": " " * 8_000_000}])


def test_a_graph_of_entities_that_refer_to_each_other_works(model):
    random = Random(0)

    def relation():
        target = {"$ref": f"#/$defs/e{random.randrange(250)}"}
        return {"anyOf": [{"type": "array", "items": target}, {"type": "null"}]}

    entities = {
        f"e{i}": {"type": "object", "properties": {name: relation() for name in "abcd"}}
        for i in range(250)
    }
    schema = {"$defs": entities, "$ref": "#/$defs/e0"}
    assert model.complete("a", json_schema=schema, max_tokens=1).read() == "{"
