"""Memory that graphs read and write in place."""

import threading
from pathlib import Path
from typing import Self

from .errors import InvalidStateError
from .ir.weights import Weight
from .owner import Owner
from .runtime.buffer import Buffer


class MLTensor:
    """A context's buffer for `dispatch`, or its constant for builders. See `MLContext.create_tensor`.

    It moves to a graph's device at its first `dispatch` there, and stays until another device needs it.
    """

    def __init__(self, context: Owner, data: Buffer | Weight, data_type: str, readable: bool, writable: bool) -> None:
        self._context = context
        self._data: Buffer | Weight | None = data
        self._shape: tuple[int, ...] = data.shape
        self._data_type = data_type
        self._readable = readable
        self._writable = writable
        self._constant = isinstance(data, Weight)
        self._files: tuple[Path, ...] = ()  # What a constant was read from.
        self._lock = threading.Lock()  # Held while the data is in use, so that a read waits for a dispatch.

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._shape

    @property
    def data_type(self) -> str:
        """The type of the elements, such as `"float32"`."""
        return self._data_type

    @property
    def readable(self) -> bool:
        """Whether `read_tensor` takes it."""
        return self._readable

    @property
    def writable(self) -> bool:
        """Whether `write_tensor` takes it."""
        return self._writable

    @property
    def constant(self) -> bool:
        """Whether it came from `create_constant_tensor`."""
        return self._constant

    def destroy(self) -> None:
        """Let go of the memory. Work under way, and graphs built from a constant tensor, are not affected."""
        self._data = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        return f"<MLTensor {self._data_type} {list(self._shape)}>"


def contents(tensor: object, context: Owner, what: str) -> Buffer | Weight:
    """The memory of a tensor that a user passed, once it is known to be a live one of `context`."""
    if not isinstance(tensor, MLTensor):
        raise TypeError(f"{what} must be an MLTensor; got {type(tensor).__name__}")
    if tensor._context is not context:
        raise TypeError(f"{what} belongs to another context")
    if (data := tensor._data) is None:
        raise InvalidStateError(f"{what} has been destroyed")
    return data
