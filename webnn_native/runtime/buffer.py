"""Memory on the host or on a device, which stays where it was last used."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.data_types import Array


class Device(ABC):
    """A runtime's memory on one accelerator. A handle is the runtime's own object for one tensor there.

    These are the only ways across, so counting their calls counts the copies to and from the host.
    """

    @abstractmethod
    def upload(self, array: Array, handle: Any) -> Any:
        """Copy a contiguous array into a handle of its type and shape, or into a new one for None. Returns that."""

    @abstractmethod
    def download(self, handle: Any) -> Array:
        """A copy in a new array, once the work that writes to the handle has ended."""


class Buffer:
    """One tensor's memory. Without an array it is blank, for an executable to put a result in.

    It has no lock: whoever owns it keeps other threads away during a call.
    """

    __slots__ = ("_array", "_device", "_handle", "_shape")

    def __init__(self, array: Array | None = None) -> None:
        self._array = array
        self._device: Device | None = None
        self._handle: Any = None
        self._shape: tuple[int, ...] = ()  # Of what the device holds.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape if self._array is None else self._array.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_blank(self) -> bool:
        return self._array is None and self._device is None

    @property
    def device(self) -> Device | None:
        """None while it is only on the host."""
        return self._device

    def on_host(self) -> Array:
        """The contents, to be read and not written. A device keeps its copy, so one that both read crosses once."""
        if self._array is None:
            self._array = self._download()
        return self._array

    def on(self, device: Device, allocate: Callable[[], Any] = lambda: None) -> Any:
        """The device's handle to the contents, which move there unless they have already.

        `allocate` is for a runtime in which only a compiled model can make a handle.
        """
        if self._device is not device:
            array = self.on_host()
            self.hold_on(device, device.upload(array, allocate()), array.shape)
        return self._handle

    def host_memory(self) -> Array | None:
        """The array that a result may be written into and then given to `hold`, if it has one."""
        return self._array

    def hold(self, array: Array) -> None:
        """Make an array that nothing else holds the contents, without a copy."""
        self._array, self._device, self._handle = array, None, None

    def hold_on(self, device: Device, handle: Any, shape: tuple[int, ...]) -> None:
        self._array, self._device, self._handle, self._shape = None, device, handle, shape

    def take(self, other: "Buffer") -> None:
        """Take over the memory of a buffer that is not used again."""
        self._array, self._device, self._handle, self._shape = other._array, other._device, other._handle, other._shape

    def read(self, out: Array | None = None) -> Array:
        """A copy of the contents, in a new array or in `out`, which is of their shape or flat. They do not move."""
        array = self._download() if self._array is None else self._array
        if out is None:
            return array.copy() if array is self._array else array
        np.copyto(out, array.reshape(out.shape))
        return out

    def write(self, array: Array) -> None:
        """Replace the contents with a copy of a contiguous array of their type and shape, wherever they are."""
        if self._device is not None:
            self._device.upload(array, self._handle)
        if self._array is not None:
            np.copyto(self._array, array)

    def _download(self) -> Array:
        assert self._device is not None, "a blank buffer was read"
        return self._device.download(self._handle).reshape(self._shape)
