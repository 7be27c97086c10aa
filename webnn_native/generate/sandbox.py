"""Jinja as transformers sets it up, for templates that come with a download.

Jinja's own sandbox keeps a template from files and from Python's internals. This one also holds it to a `Budget`.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ..errors import OperationError
from .template_budget import MAX_SIZE, Budget, OverBudget

# Compiling is outside the budget, so these are what limit its time.
MAX_CHARACTERS, MAX_SYMBOLS = 1 << 17, 1 << 14
_LONGEST_DATE_FORMAT = 256
# These are for web pages, and some take quadratic time.
_LEFT_OUT = ("groupby", "pprint", "striptags", "sum", "urlize", "wordwrap", "xmlattr", "encode", "unescape", "to_bytes")
_CONSTANT_TIME = ("count", "d", "default", "first", "last", "length")

_budget: ContextVar[Budget] = ContextVar("budget")


class _Refusal(Exception):
    """A template's own word that it does not take these messages."""


class SandboxedTemplate:
    def __init__(self, source: str, name: object) -> None:
        self._name = name
        try:
            if len(source) > MAX_CHARACTERS:
                raise OverBudget(f"it has more than {MAX_CHARACTERS} characters")
            environment = _environment()
            if any(itertools.islice(environment.lexer.tokenize(source), MAX_SYMBOLS, None)):
                raise OverBudget(f"it has more than {MAX_SYMBOLS} names, operators and other symbols")
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except Exception as error:  # Deep nesting fails in Python's own compiler too.
            raise OperationError(f"cannot read the chat template in {name}: {_reason(error)}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            Budget().size(dict(variables))
        except OverBudget as error:
            raise ValueError(f"the messages are too long: a chat may have {MAX_SIZE} characters at most") from error
        before = _budget.set(Budget())
        try:
            return _checked(self._template.render(variables))
        except _Refusal as refusal:
            raise ValueError(f"the chat template does not take these messages: {refusal!s:.500}") from None
        except Exception as error:  # A template can make any operator or method fail.
            raise OperationError(f"the chat template in {self._name} failed: {_reason(error)}") from error
        finally:
            _budget.reset(before)


def _reason(error: Exception) -> str:
    line = f", in line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
    return "it is nested too deeply" if isinstance(error, RecursionError) else f"{error!s:.500}{line}"


def _checked(value: Any) -> Any:
    _budget.get().size(value)
    return value


def _made(value: Any) -> Any:
    if isinstance(value, Iterator):  # It would do its work later, inside an operation that counts it as one item.
        return iter(_made(list(value)))
    _budget.get().spend(value)
    return value


def _written(value: Any) -> str:
    return _made(str(_checked(value)))


class _Metering(NodeTransformer):
    """Sends through the budget what Jinja compiles to plain Python, which no hook of its sandbox sees."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        match node:
            case nodes.Include() | nodes.Import() | nodes.FromImport() | nodes.Extends():
                raise SecurityError("it names another file, which a chat template cannot read")
            case nodes.Output() | nodes.Concat():
                node.nodes = [_through("_written", child) for child in node.nodes]
            case nodes.Compare() | nodes.Operand():
                node.expr = _through("_checked", node.expr)
            case nodes.Pair():
                node.key = _through("_checked", node.key)
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_through("_checked", nodes.Const(0))))
                node.test = node.test and _through("_checked", node.test)  # type: ignore[arg-type]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _through("_made", node)
        return node


def _through(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return not (attr in _LEFT_OUT and callable(value)) and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return super().getitem(obj, _checked(argument))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().check_operator(operator, left, right)
        return _made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        method = function if isinstance(function, jinja2.Undefined) else getattr(function, "__wrapped__", function)
        subject = None if isinstance(method, jinja2.Undefined) else getattr(method, "__self__", None)
        given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        if isinstance(subject, str | dict | list | tuple):
            args = tuple(map(_listed, args))
            budget.check_method(method.__name__, subject, [*args, *given])
        else:
            budget.spend((*args, *given))
        return _made(super().call(context, function, *args, **kwargs))


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Before its subject it takes one of Jinja's own objects.

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_listed, args))
        _budget.get().check_call(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return _made(function(*args, **kwargs))

    return metered


def _metered_test(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        operands = [*args, *kwargs.values()]
        if (
            operands
            and isinstance(operands[0], str)
            and function.__name__ in ("test_odd", "test_even", "test_divisibleby")
        ):
            raise TypeError("a text is not a number")  # Python's % would take it for a format.
        for operand in operands:
            _checked(operand)
        return function(*args, **kwargs)

    return metered


class _Namespace(Namespace):
    """It is the one value that a template can change, so its size is not known. Its text does not show what it has."""

    def __repr__(self) -> str:
        return "<Namespace>"

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name != "__class__":  # Python and Jinja would call what a template put there.
            raise AttributeError(name)
        return super().__getattribute__(name)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise _Refusal(message)


def _strftime_now(format: str) -> str:
    if len(format) > _LONGEST_DATE_FORMAT:
        raise OverBudget(f"it has a date format of more than {_LONGEST_DATE_FORMAT} characters")
    return datetime.now().strftime(format)


@functools.cache
def _environment() -> _Environment:
    # Jinja's optimiser would evaluate constants as it compiles, outside any budget.
    made = _Environment(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
    filters: dict[str, Any] = {name: one for name, one in made.filters.items() if name not in _LEFT_OUT}
    made.filters = {
        name: one if name in _CONSTANT_TIME else _metered_filter(name, one)
        for name, one in (filters | {"tojson": _tojson}).items()
    }
    for meter in (_checked, _made, _written):  # One that takes the context is never taken for a constant.
        made.filters[meter.__name__] = jinja2.pass_context(lambda _, value, meter=meter: meter(value))
    tests: dict[str, Any] = made.tests
    made.tests = {name: _metered_test(one) for name, one in tests.items()}
    del made.globals["lipsum"]
    made.globals |= {
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
        "namespace": _Namespace,
        "raise_exception": _raise_exception,
        "strftime_now": _strftime_now,
    }
    return made
