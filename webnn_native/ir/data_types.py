"""WebNN's data types, named by their strings, and how NumPy stores each."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
DataTypeLike: TypeAlias = DTypeLike
Number: TypeAlias = int | float
Types: TypeAlias = tuple[str, ...]

FLOATS: Types = ("float32", "float16")
WIDE_INTEGERS: Types = ("int32", "uint32", "int64", "uint64")
BYTES: Types = ("int8", "uint8")
NIBBLES: Types = ("int4", "uint4")
SIGNED: Types = (*FLOATS, "int32", "int64", "int8")
STANDARD: Types = (*FLOATS, *WIDE_INTEGERS, *BYTES)
ALL: Types = (*STANDARD, *NIBBLES)

# An array holds a 4-bit value in a whole byte; only weights at rest are packed.
STORAGE: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in STANDARD} | {
    "int4": np.dtype("int8"),
    "uint4": np.dtype("uint8"),
}
INTEGER_RANGE: dict[str, tuple[int, int]] = {
    name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in (*WIDE_INTEGERS, *BYTES)
} | {"int4": (-8, 7), "uint4": (0, 15)}


def parse(data_type: DataTypeLike, allowed: Types = ALL) -> str:
    """The name of a data type given as a string, a NumPy dtype or a NumPy scalar type."""
    name = data_type
    if isinstance(data_type, np.dtype) or (isinstance(data_type, type) and issubclass(data_type, np.generic)):
        name = np.dtype(data_type).name
    if not isinstance(name, str) or name not in allowed:
        raise TypeError(f"the data type must be one of {', '.join(allowed)}; got {name!r}")
    return str(name)


def byte_length(data_type: str, count: int) -> int:
    """The size of `count` elements at rest, where 4-bit values are packed in pairs."""
    return (count + 1) // 2 if data_type in NIBBLES else count * STORAGE[data_type].itemsize


def value_range(data_type: str) -> tuple[Number, Number]:
    return INTEGER_RANGE.get(data_type, (-math.inf, math.inf))


def cast_number(number: Number, data_type: str) -> Number:
    """The nearest value of the type, as WebNN casts options: integers saturate and take NaN as 0."""
    if data_type in FLOATS:
        if abs(number) > 1e300:  # A Python integer can be too large for float().
            return math.inf if number > 0 else -math.inf
        with np.errstate(over="ignore"):
            return float(STORAGE[data_type].type(float(number)))
    lowest, highest = INTEGER_RANGE[data_type]
    return 0 if number != number else round(min(max(number, lowest), highest))
