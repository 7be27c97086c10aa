"""What a backend makes of a graph."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from types import MappingProxyType

import numpy as np

from ..errors import OperationError
from ..ir.data_types import Array
from ..ir.graph import Origin
from .buffer import Buffer


class DeviceLost(OperationError):
    """The device is gone for good. The context that meets this becomes lost."""


class Executable(ABC):
    """A compiled graph. It may be run from several threads at once, on checked, contiguous arrays."""

    # About how much memory it holds that other builds of its graph do not share. None if that is not known.
    held_bytes: int | None = None
    # From each output that the runtime can make in an input's memory, to that input.
    in_place: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """The outputs, in memory that nothing else holds."""

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        """Run on buffers, and leave each result in its own, on the device that made it.

        An output's buffer is blank, or has the result's type and shape. It may be an input's, which donates its memory
        as a KV cache does: the result is as if all inputs were read first, and is made in place if the runtime can.

        This one goes through the host. A runner that can bind memory overrides it, and a wrapper forwards it.
        """
        results = self.run({name: buffer.on_host() for name, buffer in inputs.items()})
        for name, buffer in outputs.items():
            result = results[name]
            # The next runner may bind it by its address, and `Buffer.write` writes into it.
            buffer.hold(result.copy() if isinstance(result, np.ndarray) and not result.flags.carray else result)

    def writable(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> dict[str, Buffer]:
        """The outputs whose present memory a run may write into. Any other donated one needs new memory."""
        readers: dict[Buffer, list[str]] = {}
        for name, buffer in inputs.items():
            readers.setdefault(buffer, []).append(name)
        return {name: b for name, b in outputs.items() if b not in readers or readers[b] == [self.in_place.get(name)]}


class SelfPlacing(Executable):
    """For a runtime that chooses a device for each operator by itself."""

    devices: Mapping[Origin, str]  # Those that it tells.
    in_float16: Container[Origin]  # Operators whose float32 is computed in float16.
