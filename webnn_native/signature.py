"""A graph's inputs and outputs, and the checking of what is passed for them."""

import functools
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import ValidationError
from .ir import arrays, dims
from .ir.conditions import Condition
from .ir.data_types import NIBBLES, STORAGE, Array
from .ir.graph import Origin, Value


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


class UnmetCondition(ValidationError):
    """The inputs have their declared shapes, but an operator cannot take that combination of sizes."""


class Signature:
    """Checks a user's inputs against the declared ones. It is on the path of every run, so clean arrays go first."""

    def __init__(self, declared: Mapping[str, Value], conditions: Mapping[Condition, Origin]) -> None:
        self._declared = declared
        self._per_thread = threading.local()
        # A 4-bit input always takes the long way, where its range is checked.
        self._storage = [
            (name, None if v.data_type in NIBBLES else STORAGE[v.data_type]) for name, v in declared.items()
        ]
        self._sources = dims.name_sources({name: value.shape for name, value in declared.items()})
        self._names_by_shape: dict[dims.Shape, list[str]] = {}
        for name, value in declared.items():
            self._names_by_shape.setdefault(value.shape, []).append(name)
        self._conditions = [item for item in conditions.items() if item[0].names() <= self._sources.keys()]

    def read(self, inputs: Any) -> tuple[dict[str, Array], dict[str, int]]:
        """The arrays as an executable takes them, and the sizes of the named dimensions."""
        if type(inputs) is dict and len(inputs) == len(self._storage):
            for name, dtype in self._storage:
                array = inputs.get(name)
                if not (type(array) is np.ndarray and array.dtype is dtype and array.flags.carray):
                    break
            else:
                return inputs, self.sizes(inputs)
        check_names(inputs, self._declared, "input")
        given = {name: arrays.as_array(inputs[name], f"input {name!r}") for name in self._declared}
        sizes = self.sizes(given)
        return {
            name: arrays.convert(
                given[name], value.data_type, f"input {name!r}", functools.partial(self._scratch, name)
            )
            for name, value in self._declared.items()
        }, sizes

    def _scratch(self, name: str, shape: tuple[int, ...], data_type: str) -> Array:
        """Memory that this thread's runs reuse for one input. Touching new pages costs nearly as much as narrowing."""
        kept = self._per_thread.__dict__.setdefault("arrays", {})
        if name not in kept or kept[name].shape != shape:
            kept[name] = np.empty(shape, data_type)
        return kept[name]

    def sizes(self, inputs: Mapping[str, Array]) -> dict[str, int]:
        """What each named dimension stands for, once every shape and condition has been checked."""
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
                raise UnmetCondition(f"{origin} needs {condition}, but {self._explain(condition.names(), sizes)}")
        return sizes

    def _wrong_shape(self, name: str, array: Array, sizes: dict[str, int]) -> TypeError:
        shape = self._declared[name].shape
        elsewhere = {found for dim in shape for found in dims.names_in(dim) if self._sources[found][0] != name}
        where = f", where {self._explain(elsewhere, sizes)}" if sizes and elsewhere else ""
        return TypeError(f"input {name!r} must have the shape {list(shape)}{where}; got {list(array.shape)}")

    def _explain(self, names: set[str], sizes: dict[str, int]) -> str:
        return " and ".join(f"{name} is {sizes[name]} in input {self._sources[name][0]!r}" for name in sorted(names))
