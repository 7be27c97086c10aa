"""The checks that operators share. Each one also records the checked argument for the node to come."""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from ..errors import ValidationError
from ..ir import data_types, dims
from ..ir.conditions import Condition
from ..ir.data_types import STANDARD, Number, Types
from ..ir.dims import Dim, Expression, Shape
from ..ir.graph import Node, Origin, Value
from .operand import MLOperand

if TYPE_CHECKING:
    from .base import BuilderBase

MAX_RANK = 8
MAX_DIMENSION = 2**31 - 1  # Also the most elements in one tensor.
MAX_TENSOR_COUNT = 8192
_MAX_UNSIGNED = 2**32 - 1

_Option = TypeVar("_Option")


class Inexpressible(ValidationError):
    """A call that makes sense, but needs a type, a rank or a size that WebNN lacks."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.problem = message.rpartition(": ")[2]


class Call:
    """One call of a builder method, from its arguments to its node."""

    __slots__ = ("_builder", "_conditions", "_inputs", "_options", "_roles", "origin")

    def __init__(self, builder: BuilderBase | None, op: str, label: str) -> None:
        if not isinstance(label, str):
            raise TypeError(f"{op}: label must be a string; got {label!r}")
        self._builder = builder
        self.origin = Origin(op, label) if builder is None else builder._origin(op, label)
        self._roles: list[str] = []
        self._inputs: list[Value] = []
        self._options: dict[str, Any] = {}
        self._conditions: list[Condition] = []

    def fail(self, problem: str, error: type[ValidationError] = ValidationError) -> NoReturn:
        raise error(f"{self.origin}: {problem}")

    def violates(self, condition: Condition) -> bool:
        """Whether the condition is false for certain. If that depends on names, each run will check it."""
        verdict = condition.decide()
        if verdict is None:
            self._conditions.append(condition)
        return verdict is False

    def differ(self, a: Dim, b: Dim) -> bool:
        return a != b and self.violates(Condition(a, "==", b))

    def exceeds(self, a: Dim, b: Dim) -> bool:
        return a > b if isinstance(a, int) and isinstance(b, int) else self.violates(Condition(a, "<=", b))

    def shapes_differ(self, a: Shape, b: Shape) -> bool:
        return a != b and (len(a) != len(b) or any(map(self.differ, a, b)))

    def operand(
        self,
        role: str,
        operand: object,
        types: Types = STANDARD,
        *,
        rank: int | None = None,
        min_rank: int = 0,
        shape: Shape | None = None,
    ) -> Value:
        if not isinstance(operand, MLOperand):
            self.fail(f"{role} must be an MLOperand; got {type(operand).__name__} (constant() makes one from data)")
        if operand._builder is not self._builder:
            self.fail(f"{role} belongs to another builder")
        value = operand._value
        if value.data_type not in types:
            self.fail(
                f"{role} must be {' or '.join(types)}; got {value.data_type}",
                Inexpressible if len(types) > 1 else ValidationError,
            )
        if value.rank < min_rank or rank not in (None, value.rank):
            wanted = f"{min_rank} or more" if rank is None else rank
            self.fail(f"{role} must have rank {wanted}; got the shape {list(value.shape)}")
        if shape is not None and self.shapes_differ(value.shape, shape):
            self.fail(f"{role} must have the shape {list(shape)}; got {list(value.shape)}")
        self._roles.append(role)
        self._inputs.append(value)
        return value

    def optional_operand(self, role: str, operand: object, like: Value, shape: Shape) -> None:
        if operand is not None:
            self.operand(role, operand, (like.data_type,), shape=shape)

    def keep(self, name: str, value: _Option) -> _Option:
        self._options[name] = value
        return value

    def check_integer(self, name: str, value: Any, lowest: int = 0, highest: int = _MAX_UNSIGNED) -> int:
        try:
            integer = operator.index(value)
        except TypeError:
            self.fail(f"{name} must be an integer; got {reprlib.repr(value)}")
        if not lowest <= integer <= highest:
            self.fail(f"{name} must be from {lowest} to {highest}; got {integer}")
        return integer

    def check_dim(self, name: str, value: Any, lowest: int = 1) -> Dim:
        if isinstance(value, Expression):
            if self.exceeds(0, value):
                self.fail(f"{name} must not be negative; got {value}")
            return value
        if isinstance(value, str) and value:
            return dims.named(value)
        return self.check_integer(name, value, lowest)

    def check_items(self, name: str, values: Any, length: int | None = None) -> list[Any]:
        scalar_array = isinstance(values, np.ndarray) and values.ndim == 0
        if scalar_array or not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
            self.fail(f"{name} must be a sequence; got {reprlib.repr(values)}")
        items = list(values)
        if length not in (None, len(items)):
            self.fail(f"{name} must have {length} items; got {reprlib.repr(items)}")
        return items

    def check_dims(self, name: str, values: Any, length: int | None = None, lowest: int = 1) -> Shape:
        return tuple(self.check_dim(f"each of {name}", item, lowest) for item in self.check_items(name, values, length))

    def check_shape(self, shape: Shape, what: str = "the result") -> Shape:
        fixed = [dim for dim in shape if isinstance(dim, int)]
        if len(shape) > MAX_RANK:
            self.fail(f"{what} has rank {len(shape)}; the limit is {MAX_RANK}", Inexpressible)
        if min(fixed, default=1) < 1 or (len(fixed) < len(shape) and any(self.exceeds(0, dim) for dim in shape)):
            self.fail(f"{what} would have the shape {list(shape)}; each dimension must be 1 or more")
        if math.prod(fixed) > MAX_DIMENSION:
            self.fail(
                f"{what} would have the shape {list(shape)}; the limit is {MAX_DIMENSION} elements", Inexpressible
            )
        return shape

    def check_data_type(self, value: Any, allowed: Types) -> str:
        try:
            return data_types.parse(value, allowed)
        except TypeError as error:
            problem = str(error)
        self.fail(problem)

    def check_real(self, name: str, value: Any) -> Number:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, numbers.Real):
            self.fail(f"{name} must be a number; got {reprlib.repr(value)}")
        return int(value) if isinstance(value, numbers.Integral) else float(value)

    def check_choice(self, name: str, value: Any, choices: Sequence[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            self.fail(f"{name} must be {' or '.join(map(repr, choices))}; got {reprlib.repr(value)}")
        return str(value)

    def integers(self, name: str, values: Any, default: tuple[int, ...], lowest: int = 0) -> tuple[int, ...]:
        """A list as long as its default."""
        items = default if values is None else self.check_items(name, values, len(default))
        return self.keep(name, tuple(self.check_integer(f"each of {name}", item, lowest) for item in items))

    def axis(self, axis: Any, of: Value) -> int:
        return self.keep("axis", self.check_integer(f"axis, for the shape {list(of.shape)},", axis, 0, of.rank - 1))

    def axes(self, name: str, values: Any, of: Value, default: Iterable[int]) -> tuple[int, ...]:
        items = default if values is None else self.check_items(name, values)
        what = f"each of {name}, for the shape {list(of.shape)},"
        axes = tuple(self.check_integer(what, item, 0, of.rank - 1) for item in items)
        if len(set(axes)) != len(axes):
            self.fail(f"{name} must not repeat an axis; got {list(axes)}")
        return self.keep(name, axes)

    def number(self, name: str, value: Any, like: Value) -> Number:
        """Any number, cast to the operand's type."""
        return self.keep(name, data_types.cast_number(self.check_real(name, value), like.data_type))

    def finite(self, name: str, value: Any, like: Value) -> None:
        # An option is stored as cast, and a node must be valid to build again, so it has to be finite then too.
        if not math.isfinite(self.number(name, value, like)):
            self.fail(f"{name} must be a finite {like.data_type}; got {value}")

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, int | np.bool_ | np.integer):
            self.fail(f"{name} must be True or False; got {reprlib.repr(value)}")
        return self.keep(name, bool(value))

    def choice(self, name: str, value: Any, choices: Sequence[str]) -> str:
        return self.keep(name, self.check_choice(name, value, choices))

    def broadcast(self, a: Shape, b: Shape) -> Shape:
        if a == b:
            return a
        rank, shape = max(len(a), len(b)), []
        for left, right in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b):
            # A number other than 1 decides the result. Of two names, the first is taken to.
            kept, other = (right, left) if left == 1 or (isinstance(right, int) and right != 1) else (left, right)
            if self.violates(Condition(other, "to be 1 or", kept)):
                self.fail(f"the shapes {list(a)} and {list(b)} do not broadcast")
            shape.append(kept)
        return tuple(shape)

    def check_broadcasts_to(self, role: str, shape: Shape, target: Shape) -> None:
        pairs = zip(reversed(shape), reversed(target))
        if len(shape) > len(target) or any(
            self.violates(Condition(size, "to be 1 or", wanted)) for size, wanted in pairs
        ):
            self.fail(f"{role} has the shape {list(shape)}, which does not broadcast to {list(target)}")

    def record_conditions(self) -> None:
        assert self._builder is not None
        for condition in self._conditions:
            self._builder._conditions.setdefault(condition, self.origin)

    def results(self, shapes: Iterable[Shape], data_type: str) -> list[MLOperand]:
        return self.results_of((shape, data_type) for shape in shapes)

    def results_of(self, descriptors: Iterable[tuple[Shape, str]]) -> list[MLOperand]:
        assert self._builder is not None
        outputs = tuple(Value(self.check_shape(shape), data_type) for shape, data_type in descriptors)
        self.record_conditions()
        node = Node(self.origin.op, tuple(self._roles), tuple(self._inputs), self._options, outputs, self.origin)
        return [MLOperand(self._builder, value) for value in self._builder._add(node)]

    def result(self, shape: Shape, data_type: str) -> MLOperand:
        return self.results([shape], data_type)[0]

    def result_like(self, value: Value) -> MLOperand:
        return self.result(value.shape, value.data_type)
