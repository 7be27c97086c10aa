"""What a backend makes of a graph."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping

import numpy as np

from ..errors import OperationError
from ..ir.data_types import Array
from ..ir.graph import Origin


class DeviceLost(OperationError):
    """The device is gone for good. The context that meets this becomes lost."""


class Executable(ABC):
    """A compiled graph. It may be run from several threads at once, on checked, contiguous arrays."""

    # About how much memory it holds that other builds of its graph do not share. None if that is not known.
    held_bytes: int | None = None

    @abstractmethod
    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """The outputs, in memory that nothing else holds."""

    def run_into(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        for name, result in self.run(inputs).items():
            np.copyto(outputs[name], result)


class SelfPlacing(Executable):
    """For a runtime that chooses a device for each operator by itself."""

    devices: Mapping[Origin, str]  # Those that it tells.
    in_float16: Container[Origin]  # Operators whose float32 is computed in float16.
