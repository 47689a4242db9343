"""Jinja as `transformers` sets it up, with every loop, call and operation charged to a budget."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from types import FunctionType, GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Joiner, Namespace
from jinja2.visitor import NodeTransformer

from ggplug.chat.budget import (
    CHARACTERS_PER_STEP,
    CONSTANT_FILTERS,
    CONSTANT_TESTS,
    FAST_FILTERS,
    FILTERS,
    OPERATORS,
    STRING_METHODS,
    Budget,
    Price,
)
from ggplug.errors import TemplateError

MAX_SOURCE_LENGTH = 1 << 18
MAX_NODES = 25_000
_NODES_PER_STEP = 16

# The budget of the rendering in progress. Jinja's hooks have no argument that could carry it.
_budget: ContextVar[Budget] = ContextVar("budget")


def compile_template(source: str) -> jinja2.Template:
    if len(source) > MAX_SOURCE_LENGTH:
        raise TemplateError(
            f"the chat template has {len(source):,} characters; the limit is {MAX_SOURCE_LENGTH:,}"
        )
    sandbox = _Sandbox()
    try:
        tree = sandbox.parse(source)
        if _count_nodes(tree) > MAX_NODES:
            raise TemplateError(f"the chat template has over {MAX_NODES:,} syntax nodes")
        _Meter().visit(tree).set_environment(sandbox)
        return sandbox.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(
            f"the chat template is invalid at line {error.lineno}: {error.message}"
        ) from error
    except (RecursionError, MemoryError, SyntaxError, ValueError) as error:
        raise TemplateError(f"the chat template cannot be compiled: {error!s:.200}") from error


def render_template(template: jinja2.Template, variables: Mapping[str, Any], budget: Budget) -> str:
    previous = _budget.set(budget)
    try:
        prompt = template.render(variables)
        budget.weigh(prompt)
        return prompt
    except TemplateError:
        raise
    except RecursionError:
        raise TemplateError("the chat template recurses too deeply") from None
    except Exception as error:  # A template is a program, and can fail in any way.
        raise TemplateError(f"the chat template failed: {error!s:.300}") from error
    finally:
        _budget.reset(previous)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(OPERATORS)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[_GenerationTag, loopcontrols],
        )
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {
            name: _metered_filter(name, filters[name], price) for name, price in FILTERS.items()
        }
        hooks = (_spend, _weigh, _copy, _unpack, _write)
        self.filters |= {_hook_name(hook): hook for hook in hooks}
        tests: dict[str, Any] = self.tests
        for name, test in tests.items():
            if name not in CONSTANT_TESTS:
                tests[name] = _metered_test(test)
        self.globals = {
            "range": self.globals["range"],
            "dict": lambda *args, **kwargs: dict(*args, **kwargs),
            "namespace": _namespace,
            "cycler": Cycler,
            "joiner": Joiner,
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
        }

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.weigh(left)
        budget.weigh(right)
        budget.reserve(OPERATORS[operator](left, right))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.spend(4 + len(args) + len(kwargs))
        if isinstance(function, Macro):
            return super().call(context, function, *args, **kwargs)
        # Jinja passes these to whatever is called inside a loop or block, and takes them out again.
        given = {key: kwargs[key] for key in kwargs.keys() - {"_loop_vars", "_block_vars"}}
        args = tuple(list(arg) if isinstance(arg, GeneratorType) else arg for arg in args)
        budget.weigh([args, given])
        # The sandbox hands out str.format in a wrapper.
        method = (
            getattr(function, "__wrapped__", None) if type(function) is FunctionType else function
        )
        owner = getattr(method, "__self__", None)
        if isinstance(owner, str | int | float | type):
            name = function.__name__
            if name not in STRING_METHODS:
                raise TemplateError(f"the chat template may not call {name}()")
            budget.weigh(owner)
            budget.reserve(STRING_METHODS[name](owner, *args, **given))
        elif isinstance(owner, list | tuple | range):
            budget.weigh(owner)
        result = super().call(context, function, *args, **kwargs)
        if isinstance(result, list | dict) and isinstance(owner, str | None):
            budget.spend(len(result))
        return result

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Kimi's templates keep a queue. A list that grows is weighed at each call.
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().weigh(argument)
        return super().getitem(obj, argument)

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        _refuse_private(attribute)
        return super().unsafe_undefined(obj, attribute)


def _metered_test(test: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(test)
    def metered(*args: Any, **kwargs: Any) -> bool:
        _budget.get().weigh([args, kwargs])
        if isinstance(args[0], str) and test.__name__.endswith(("odd", "even", "divisibleby")):
            raise TypeError("a string is not a number")  # Jinja would take % as formatting.
        return test(*args, **kwargs)

    return metered


def _metered_filter(name: str, function: Callable[..., Any], price: Price) -> Callable[..., Any]:
    # Some filters take Jinja's context or environment before their value.
    skipped = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.spend(2)
        if name in CONSTANT_FILTERS:
            return function(*args, **kwargs)
        given = [list(arg) if isinstance(arg, GeneratorType) else arg for arg in args[skipped:]]
        budget.weigh([given, kwargs])
        if name not in FAST_FILTERS and isinstance(given[0], Sized):
            budget.spend(len(given[0]))
        budget.reserve(price(*given, **kwargs))
        result = function(*args[:skipped], *given, **kwargs)
        if isinstance(result, Iterator):
            return (item for item in result if budget.weigh(item) >= 0)
        budget.weigh(result)
        return result

    return metered


class _Meter(NodeTransformer):
    """Inserts budget charges for the work that passes through none of the sandbox's hooks."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            steps = 1 + _count_nodes(node) // _NODES_PER_STEP
            charge = _hook(_spend, nodes.Const(steps, lineno=node.lineno))
        self.generic_visit(node)
        match node:
            case nodes.For():
                # In the loop's filter, which runs for the items that it skips too.
                node.test = nodes.And(charge, node.test) if node.test else charge
            case nodes.Macro() | nodes.CallBlock() | nodes.Block():
                node.body.insert(0, nodes.ExprStmt(charge, lineno=node.lineno))
            case nodes.Output():
                node.nodes = [_hook(_write, child) for child in node.nodes]
            case nodes.Concat():
                node.nodes = [_weighed(child) for child in node.nodes]
            case nodes.Compare() | nodes.Operand():
                node.expr = _weighed(node.expr)
            case nodes.NSRef():
                _refuse_private(node.attr)
            case nodes.Pair():
                node.key = _weighed(node.key)
            case nodes.Getitem(arg=nodes.Slice()):
                return _hook(_copy, node)
            case nodes.Call() | nodes.Filter() | nodes.Test():
                node.dyn_args = node.dyn_args and _hook(_unpack, node.dyn_args)
        return node


def _count_nodes(tree: nodes.Node) -> int:
    return sum(1 for _ in tree.find_all(nodes.Node))


def _hook(hook: Callable[[Any], Any], value: nodes.Expr) -> nodes.Expr:
    """`value | hook`: a filter is the cheapest call that Jinja compiles."""
    return nodes.Filter(value, _hook_name(hook), [], [], None, None, lineno=value.lineno)


def _hook_name(hook: Callable[[Any], Any]) -> str:
    return f"budget{hook.__name__}"


def _weighed(value: nodes.Expr) -> nodes.Expr:
    is_small = isinstance(value, nodes.Const) and len(str(value.value)) < CHARACTERS_PER_STEP
    return value if is_small else _hook(_weigh, value)


def _spend(steps: int) -> bool:
    _budget.get().spend(abs(int(steps)))
    return True


def _weigh(value: Any) -> Any:
    _budget.get().weigh(value)
    return value


def _copy(value: Sized) -> Sized:
    _budget.get().reserve(len(value) * (1 if isinstance(value, str) else 4))
    return value


def _unpack(values: Iterable[Any]) -> list[Any]:
    items = list(values)
    _budget.get().spend(len(items))
    return items


def _write(value: Any) -> Any:
    budget = _budget.get()
    budget.write(budget.weigh(value))
    return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, this keeps the order of keys and leaves HTML characters alone."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse_private(attribute: object) -> None:
    if str(attribute).startswith("_"):
        raise TemplateError(f"the chat template may not use the attribute {attribute!s:.60}")


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    attributes = dict(*args, **kwargs)
    for name in attributes:
        _refuse_private(name)
    return Namespace(attributes)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(f"the chat template rejects the messages: {message!s:.500}")


def _strftime_now(format: str) -> str:
    # The C library's widths can make the result up to 256 times as long as the format.
    _budget.get().reserve(256 * len(format))
    if sys.platform == "win32":  # There a number loses its leading zeros by %#d, not by %-d.
        format = "%%".join(part.replace("%-", "%#") for part in format.split("%%"))
    return datetime.now().strftime(format)
