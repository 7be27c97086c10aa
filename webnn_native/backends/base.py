"""What a backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import OperationError
from ..ir.data_types import Array
from ..ir.graph import Graph
from ..ops import Builder
from ..passes.support import Table


@dataclass(frozen=True)
class Settings:
    """The options of `create_context` that backends act on."""

    precision: str | None = None
    power_preference: str = "default"
    threads: int | None = None
    cache_dir: Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


class DeviceLost(OperationError):
    """The device is gone for good. The context that meets this becomes lost."""


class Executable(ABC):
    """A compiled graph. It may be run from several threads at once, on checked, contiguous arrays."""

    @abstractmethod
    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """The outputs, in memory that nothing else holds."""

    def run_into(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        for name, result in self.run(inputs).items():
            np.copyto(outputs[name], result)


class Backend(ABC):
    """One runtime on one device."""

    name: str
    # None for a backend that takes any graph as it was built, with no passes.
    table: Table | None
    takes_named_dimensions = False
    # False until it has run on its real hardware. "auto" then checks its first answer against the CPU's.
    proven = True
    option_names: tuple[str, ...] = ()

    def __init__(self, device: str, settings: Settings) -> None:
        self.device = device
        self.settings = settings

    @classmethod
    @abstractmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        """Why the backend cannot run on `device` here, and what would fix that; None if it can."""

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Compile a graph of nodes that the table covers. Raises `NotSupportedError` if the device still refuses it."""

    def for_many_shapes(self) -> Self:
        """The backend for one graph's builds at many shapes, which may share what does not depend on the shape."""
        return self

    def computes_in(self, data_type: str) -> str:
        return data_type


def trial_graph() -> Graph:
    """The least that a device must be able to compile before it is believed to be there."""
    b = Builder()
    y = b.relu(b.input("x", [1, 4, 4, 4]))
    return Graph(b._inputs, b._nodes, {"y": y._value})
