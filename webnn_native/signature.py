"""A graph's inputs and outputs, and the checking of what is passed for them."""

import bisect
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from .errors import ValidationError
from .ir import arrays, dims
from .ir.conditions import Condition
from .ir.data_types import NIBBLES, STORAGE, Array
from .ir.graph import Origin, Value

# The data type of a loaded model's value that is not a tensor of known rank, such as a sequence. It has no shape.
OPAQUE = "opaque"
# How far from a size that does not work one that does is looked for.
_NEAR = 256
_OBJECT = np.dtype(object)


class _Nothing:
    """An optional value that has no element, where None would be taken for no value at all."""

    def copy(self) -> "_Nothing":
        return self


NOTHING: Any = _Nothing()


@dataclass(frozen=True)
class MLOperandDescriptor:
    """The `shape` and `data_type` of an input or an output. A dimension is a number, a name, or None if unknown."""

    shape: tuple[int | str | None, ...]
    data_type: str


def describe(values: Mapping[str, Value]) -> dict[str, MLOperandDescriptor]:
    return {
        name: MLOperandDescriptor(tuple(d if isinstance(d, int) else str(d) for d in value.shape), value.data_type)
        for name, value in values.items()
    }


def check_names(given: object, expected: Collection[str], kind: str, tolerated: Collection[str] = ()) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{kind}s must be a dict with the keys {list(expected)}; got {type(given).__name__}")
    missing = [name for name in expected if name not in given]
    unknown = [name for name in given if name not in expected and name not in tolerated]
    problems = [f"{adjective} {names}" for adjective, names in (("missing", missing), ("unknown", unknown)) if names]
    if problems:
        raise TypeError(f"expected the {kind}s {list(expected)}; {' and '.join(problems)}")


def is_ready(inputs: Any, dtypes: Sequence[tuple[str, Any]]) -> bool:
    """Whether the inputs are just these, in arrays that a runtime can read as they are."""
    if type(inputs) is not dict or len(inputs) != len(dtypes):
        return False
    for name, dtype in dtypes:
        array = inputs.get(name)
        if not (type(array) is np.ndarray and array.dtype is dtype and array.flags.carray):
            return False
        if dtype is _OBJECT and {*map(type, array.flat)} != {str}:
            return False
    return True


def as_input(value: Any, data_type: str, name: str) -> Any:
    """As `as_array`, and for the types that only a loaded model has."""
    if data_type == OPAQUE:
        return NOTHING if value is None else list(value) if isinstance(value, tuple) else value
    if data_type == "string":
        array = np.asarray(value, object)
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise ValidationError(f"input {name!r} must hold strings; got {np.asarray(value).dtype.name}")
        return np.array([s.decode() if isinstance(s, bytes) else str(s) for s in array.flat], object).reshape(
            array.shape
        )
    is_foreign = isinstance(value, np.ndarray) and data_type not in STORAGE and value.dtype.name == data_type
    return value if is_foreign else arrays.as_array(value, f"input {name!r}")


def _foreign(array: Array, data_type: str, what: str) -> Array:
    """As `convert`, for a type that WebNN lacks."""
    if data_type in (OPAQUE, "string") or array.dtype.name == data_type:
        return np.require(array, array.dtype.newbyteorder("="), ("C", "A")) if isinstance(array, np.ndarray) else array
    if data_type not in ("float64", "int16", "uint16"):
        raise ValidationError(f"{what} must be an array of {data_type}; got {array.dtype.name}")
    wide = array if data_type == "float64" else arrays.convert(array, "int64", what)
    converted = np.require(wide, data_type, ("C", "A"))
    if data_type != "float64" and (converted != wide).any():
        raise OverflowError(f"{what} has the value {wide[converted != wide][0]}, which does not fit {data_type}")
    return converted


class WrongShape(ValidationError):
    """An input does not have its declared shape."""


class UnmetCondition(ValidationError):
    """The inputs have their declared shapes, but an operator cannot take that combination of sizes."""

    def __init__(self, problem: str, remedy: Callable[[], str] = str) -> None:
        """The `remedy` takes a search, which is spared if the error is caught and never shown."""
        super().__init__(problem)
        self.problem, self._remedy = problem, remedy

    def __str__(self) -> str:
        return self.problem + self._remedy()

    def __reduce__(self) -> tuple[Any, ...]:
        return UnmetCondition, (str(self),)


class Signature:
    """Checks a user's inputs against the declared ones. It is on the path of every run, so clean arrays go first."""

    def __init__(self, declared: Mapping[str, Value], conditions: Mapping[Condition, Origin]) -> None:
        self._declared = declared
        self._per_thread = threading.local()
        # A 4-bit input always takes the long way, where its range is checked. So does a type that WebNN lacks.
        self._storage = [
            (name, None if v.data_type in NIBBLES else STORAGE.get(v.data_type)) for name, v in declared.items()
        ]
        self._sources = dims.name_sources({name: value.shape for name, value in declared.items()})
        self._names_by_shape: dict[dims.Shape, list[str]] = {}
        for name, value in declared.items():
            if value.data_type != OPAQUE:
                self._names_by_shape.setdefault(value.shape, []).append(name)
        self._conditions = [item for item in conditions.items() if item[0].names() <= self._sources.keys()]
        self._shaped = [name for names in self._names_by_shape.values() for name in names]
        self._last: tuple[list[tuple[int, ...]], dict[str, int]] | None = None
        self._last_ready: tuple[Any, Mapping[str, int]] | None = None  # The form of the last clean inputs.

    def read(self, inputs: Any) -> tuple[dict[str, Array], Mapping[str, int]]:
        """The arrays as an executable takes them, and the sizes of the dynamic dimensions."""
        if (last := self._last_ready) is not None and _native.are_like(inputs, last[0]):
            return inputs, last[1]
        if is_ready(inputs, self._storage):
            sizes = self.sizes(inputs)
            self._last_ready = tuple((name, dtype, inputs[name].shape) for name, dtype in self._storage), sizes
            return inputs, sizes
        check_names(inputs, self._declared, "input")
        given = {name: as_input(inputs[name], value.data_type, name) for name, value in self._declared.items()}
        sizes = self.sizes(given)
        return {
            name: arrays.convert(
                given[name], value.data_type, f"input {name!r}", functools.partial(self._scratch, name)
            )
            if value.data_type in STORAGE
            else _foreign(given[name], value.data_type, f"input {name!r}")
            for name, value in self._declared.items()
        }, sizes

    def _scratch(self, name: str, shape: tuple[int, ...], data_type: str) -> Array:
        """Memory that this thread's runs reuse for one input. Touching new pages costs nearly as much as narrowing."""
        kept = self._per_thread.__dict__.setdefault("arrays", {})
        if name not in kept or kept[name].shape != shape:
            kept[name] = np.empty(shape, data_type)
        return kept[name]

    def sizes(self, inputs: Mapping[str, Any]) -> Mapping[str, int]:
        """What each dynamic dimension stands for, once all is checked. It is one object while the shapes stay."""
        # A run usually has the shapes of the one before, and a small model takes no longer than its conditions do.
        shapes = [inputs[name].shape for name in self._shaped]
        if (last := self._last) is None or last[0] != shapes:
            last = self._last = shapes, self._checked_sizes(inputs)
        return last[1]

    def _checked_sizes(self, inputs: Mapping[str, Array]) -> dict[str, int]:
        sizes = {}
        for dimension, (name, axis) in self._sources.items():
            if inputs[name].ndim != self._declared[name].rank:
                raise self._wrong_shape(name, inputs[name], {})
            sizes[dimension] = inputs[name].shape[axis]
        for shape, names in self._names_by_shape.items():
            wanted = tuple([dims.evaluate(dim, sizes) for dim in shape]) if sizes else shape
            for name in names:
                if inputs[name].shape != wanted:
                    raise self._wrong_shape(name, inputs[name], sizes)
        for condition, origin in self._conditions:
            if not condition.holds(sizes):
                problem = f"{origin} needs {condition}, but {self._explain(condition.names(), sizes)}"
                raise UnmetCondition(problem, functools.partial(self._remedy, condition, sizes))
        return sizes

    def _remedy(self, unmet: Condition, sizes: dict[str, int]) -> str:
        """The nearest sizes that would do, if changing one of them is enough."""
        for name in sorted(unmet.names())[:4]:
            bearing = [unmet, *(condition for condition, _ in self._conditions if name in condition.names())]

            def works(size: int, name: str = name, bearing: list[Condition] = bearing) -> bool:
                return all(condition.holds(sizes | {name: size}) for condition in bearing)

            if found := [size for size in (_nearest(sizes[name], step, works) for step in (-1, 1)) if size]:
                return f" ({name} = {' or '.join(map(str, found))} would do)"
        return ""

    def _wrong_shape(self, name: str, array: Array, sizes: dict[str, int]) -> WrongShape:
        shape = self._declared[name].shape
        elsewhere = {found for dim in shape for found in dims.names_in(dim) if self._sources[found][0] != name}
        where = f", where {self._explain(elsewhere, sizes)}" if sizes and elsewhere else ""
        return WrongShape(f"input {name!r} must have the shape {list(shape)}{where}; got {list(array.shape)}")

    def _explain(self, names: set[str], sizes: dict[str, int]) -> str:
        return " and ".join(f"{name} is {sizes[name]} in input {self._sources[name][0]!r}" for name in sorted(names))


def _nearest(start: int, step: int, works: Callable[[int], bool]) -> int | None:
    """The first size that works, going from `start` by `step`. Far off, it is taken to be a minimum or a maximum."""
    distances = itertools.chain(range(1, _NEAR), (_NEAR << shift for shift in range(24)))
    failing = start
    for size in (max(start + step * distance, 1) for distance in distances):
        if works(size):
            between = range(failing + step, size + step, step)
            return between[bisect.bisect_left(between, True, key=works)] if between else None
        failing = size
    return None
