"""Turns data as users have it into arrays as runtimes need them. Every value from outside comes through here."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _native
from ..errors import ValidationError
from .data_types import FLOATS, INTEGER_RANGE, NIBBLES, STORAGE, Array


def as_array(value: Any, what: str) -> Array:
    """`value` as an array of numbers in its own type, without a copy where it already is one."""
    try:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
        elif hasattr(value, "__dlpack__"):
            array = np.from_dlpack(value)
        else:
            array = _from_python(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ValidationError(f"{what} cannot be read as an array: {error}") from error
    if array.dtype.kind == "O" and not all(isinstance(item, numbers.Integral) for item in array.flat):
        if all(isinstance(item, numbers.Real) for item in array.flat):
            return array.astype(np.float64)
    elif array.dtype.kind in "biufO":
        return array
    holding = f" of {array.dtype.name}" if array.ndim else ""
    raise ValidationError(f"{what} must hold real numbers; got {type(value).__name__}{holding}")


def _from_python(value: Any) -> Array:
    array = np.asarray(value)
    # NumPy makes floats of a list of integers when some of them pass int64, which would round them.
    if array.dtype == np.float64 and isinstance(value, list | tuple) and (np.abs(array) >= 2.0**63).any():
        return np.asarray(value, dtype=object)
    return array


def convert(
    array: Array, data_type: str, what: str, allocate: Callable[[tuple[int, ...], str], Array] = np.empty
) -> Array:
    """`array` in the type's storage: contiguous, aligned and in native byte order. Integers never change value.

    `allocate` supplies the memory for narrowing and widening.
    """
    storage = STORAGE[data_type]
    if data_type in FLOATS:
        with np.errstate(over="ignore"):
            return np.require(array, storage, ("C", "A"))
    if array.dtype.kind == "f":
        raise ValidationError(f"{what} must be {data_type}; got {array.dtype.name}, and floats are not rounded for you")
    if array.dtype == np.int64 and data_type == "int32":
        narrowed = allocate(array.shape, data_type)
        index = _native.narrow(np.require(array, np.int64, ("C", "A")), narrowed)
        if index is not None:
            raise _overflow(array, index, data_type, what)
        return narrowed
    if array.dtype == np.int32 and data_type == "int64":
        widened = allocate(array.shape, data_type)
        _native.widen(np.require(array, np.int32, ("C", "A")), widened)
        return widened
    if array.size and (data_type in NIBBLES or not np.can_cast(array.dtype, storage)):
        lowest, highest = INTEGER_RANGE[data_type]
        if int(array.min()) < lowest or int(array.max()) > highest:
            raise _overflow(array, int(np.argmax((array < lowest) | (array > highest))), data_type, what)
    return np.require(array, storage, ("C", "A"))


def saturate(array: Array) -> Array:
    """Integers as int32, with each that does not fit at the nearer end of its range."""
    narrowed = np.empty(array.shape, np.int32)
    if array.dtype != np.int64 or _native.narrow(np.require(array, np.int64, ("C", "A")), narrowed) is not None:
        lowest, highest = INTEGER_RANGE["int32"]
        narrowed[...] = array.clip(lowest if array.dtype.kind == "i" else 0, highest)
    return narrowed


def _overflow(array: Array, flat_index: int, data_type: str, what: str) -> OverflowError:
    index = [int(position) for position in np.unravel_index(flat_index, array.shape)]
    return OverflowError(f"{what} has the value {array[tuple(index)]} at index {index}, which does not fit {data_type}")


def default_type(value: Any, array: Array, what: str) -> str:
    """The data type of a constant whose type was not given; `array` is `as_array(value)`."""
    from_python = isinstance(value, int | list | tuple | range)
    if array.dtype.kind == "b":
        return "uint8"
    if array.dtype.kind == "f":
        return "float16" if array.dtype.itemsize == 2 else "float32"
    if array.dtype.kind == "O" or (from_python and array.dtype.itemsize == 8):
        return "int32"
    if array.dtype.name not in STORAGE:
        raise ValidationError(f"{what} is {array.dtype.name}, which WebNN lacks; pass a data_type to convert it to")
    return array.dtype.name


def aligned_zeros(shape: tuple[int, ...], data_type: str) -> Array:
    storage = STORAGE[data_type]
    size = int(np.prod(shape, dtype=np.int64)) * storage.itemsize
    return np.asarray(_native.allocate(size)).view(storage).reshape(shape)


def aligned_copy(array: Array, data_type: str) -> Array:
    copy = aligned_zeros(array.shape, data_type)
    np.copyto(copy, array)
    return copy
