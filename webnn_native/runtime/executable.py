"""The one interface of everything that runs: a backend's compiled graph, a plan, and whatever wraps them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Mapping
from types import MappingProxyType

import numpy as np

from ..errors import OperationError
from ..ir.data_types import Array
from ..ir.graph import Origin
from .buffer import Buffer

Buffers = Mapping[str, Buffer]


class DeviceLost(OperationError):
    """The device is gone for good. The context that meets this becomes lost."""


class Executable(ABC):
    """It may be run from several threads at once, on checked, contiguous arrays."""

    output_names: Collection[str]  # Needed unless `run` is overridden.
    # About how much memory it holds that other executables of its graph do not share. 0 if that is not known.
    held_bytes = 0
    # From each output that the runtime can make in an input's memory, to that input.
    in_place: Mapping[str, str] = MappingProxyType({})
    # What a runtime keeps on its own CPU kernels because the device does not take it, each with the cause.
    left_to_the_cpu: Mapping[Origin, str] = MappingProxyType({})

    @abstractmethod
    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        """Run on buffers, and leave each result in its own, on the device that made it.

        An output's buffer is blank, or has the result's type and shape. It may be an input's, which donates its memory
        as a KV cache does: the result is as if all inputs were read first, and is made in place if the runtime can.
        """

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """The outputs, in memory that nothing else holds. A runner overrides this if it has a shorter way."""
        outputs = {name: Buffer() for name in self.output_names}
        self.dispatch({name: Buffer(array) for name, array in inputs.items()}, outputs)
        return {name: buffer.on_host() for name, buffer in outputs.items()}

    def writable(self, inputs: Buffers, outputs: Buffers) -> dict[str, Buffer]:
        """The outputs whose present memory a run may write into. Any other donated one needs new memory."""
        readers: dict[Buffer, list[str]] = {}
        for name, buffer in inputs.items():
            readers.setdefault(buffer, []).append(name)
        return {name: b for name, b in outputs.items() if b not in readers or readers[b] == [self.in_place.get(name)]}


class HostExecutable(Executable):
    """For a runtime that takes and gives arrays on the host."""

    @abstractmethod
    def run(self, inputs: dict[str, Array]) -> dict[str, Array]: ...

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        results = self.run({name: buffer.on_host() for name, buffer in inputs.items()})
        for name, buffer in outputs.items():
            result = results[name]
            # The next runner may bind it by its address, and `Buffer.write` writes into it.
            buffer.hold(result.copy() if isinstance(result, np.ndarray) and not result.flags.carray else result)


class SelfPlacing(HostExecutable):
    """For a runtime that chooses a device for each operator by itself."""

    devices: Mapping[Origin, str]  # Those that it tells.
    in_float16: Container[Origin]  # Operators whose float32 is computed in float16.
