"""A graph's inputs and outputs, and the checking of what is passed for them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .ir import arrays, dims
from .ir.data_types import NIBBLES, STORAGE, Array
from .ir.graph import Value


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


def match_shapes(
    declared: Mapping[str, Value], shapes: Mapping[str, tuple[int, ...]], kind: str = "input"
) -> dict[str, int]:
    """What each named dimension stands for, given the shapes that came."""
    sizes: dict[str, int] = {}
    source: dict[str, str] = {}
    for name, value in declared.items():
        for dim, size in zip(value.shape, shapes[name]):
            if not isinstance(dim, int) and dim == str(dim) and sizes.setdefault(str(dim), size) != size:
                first = source[str(dim)]
                raise TypeError(
                    f"the dimension {dim!r} is {sizes[str(dim)]} in {kind} {first!r}, but {size} in {name!r}"
                )
            source.setdefault(str(dim), name)
    for name, value in declared.items():
        if shapes[name] != tuple(
            dims.evaluate(d, sizes) if dims.names_in(d) <= sizes.keys() else d for d in value.shape
        ):
            raise TypeError(f"{kind} {name!r} must have the shape {list(value.shape)}; got {list(shapes[name])}")
    return sizes


class InputReader:
    """Turns a user's inputs into the arrays that an executable takes."""

    def __init__(self, declared: Mapping[str, Value]) -> None:
        self._declared = declared
        # A 4-bit input always takes the long way, where its range is checked.
        self._clean = [
            (name, None if value.data_type in NIBBLES else STORAGE[value.data_type], value.shape)
            for name, value in declared.items()
        ]

    def read(self, inputs: Any) -> tuple[dict[str, Array], dict[str, int]]:
        """The arrays, and the sizes of the named dimensions."""
        if type(inputs) is dict and len(inputs) == len(self._clean):
            for name, dtype, shape in self._clean:
                array = inputs.get(name)
                if not (
                    type(array) is np.ndarray and array.dtype is dtype and array.shape == shape and array.flags.carray
                ):
                    break
            else:
                return inputs, {}
        check_names(inputs, self._declared, "input")
        given = {name: arrays.as_array(inputs[name], f"input {name!r}") for name in self._declared}
        sizes = match_shapes(self._declared, {name: array.shape for name, array in given.items()})
        return {
            name: arrays.convert(given[name], v.data_type, f"input {name!r}") for name, v in self._declared.items()
        }, sizes
