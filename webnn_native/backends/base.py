"""What a backend provides."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ..ir.graph import Graph, Origin
from ..ops.ir_builder import IRBuilder
from ..passes.target import Target
from ..runtime.executable import Executable

DEVICES = ("cpu", "gpu", "npu")
PRECISIONS = ("exact", "float16", "bfloat16", "int8", "int4")


@dataclass(frozen=True)
class Settings:
    """The options of `create_context` that backends act on."""

    precision: str | None = None
    power_preference: str = "default"
    threads: int | None = None
    cache_dir: Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


class Backend(ABC):
    """One runtime on one device."""

    name: str
    # None for a backend that takes any graph as it was built, with no passes.
    target: Target | None
    takes_dynamic_dimensions = False
    takes_empty_operands = True  # In operators that only move or map elements, when a dynamic dimension is 0.
    # False until it has run on its real hardware. "auto" then checks its first answer against the CPU's.
    proven = True
    is_software = False  # A GPU that is emulated on the CPU, which the user has allowed.
    # Whether a run whose int64 does not fit int32 falls back. So it must, on one that stands in for the CPU's others.
    defers_wide_inputs = False
    most_nodes: int | None = None  # For a runtime whose compiler takes more than linear time. Longer graphs are cut.
    widest_step: int | None = None  # The most tokens that its `_cached_attention` takes at once.
    option_names: tuple[str, ...] = ()
    float16_devices: tuple[str, ...] = ()  # Where the runtime can be told to compute all of float32 in float16.

    def __init__(self, device: str, settings: Settings) -> None:
        self.device = device
        self.settings = settings
        # The one place that settles the precision. An NPU may have nothing wider than float16.
        self.precision = settings.precision or ("float16" if device == "npu" else "exact")
        allows_float16 = self.precision == "float16" or (device == "npu" and self.precision != "exact")
        self.in_float16 = allows_float16 and device in self.float16_devices

    def __str__(self) -> str:
        return f"{self.name} on the {self.device.upper()}"

    @classmethod
    @abstractmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        """Why the backend cannot run on `device` here, and what would fix that; None if it can."""

    @classmethod
    def is_only_for_checking(cls) -> bool:
        """Whether its runtime here is too slow for "auto" and "fastest" to try."""
        return False

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Compile a graph that is legal for the target. Raises `NotSupportedError` if the device still refuses it."""

    def for_many_shapes(self) -> Self:
        """The backend for one graph's builds at many shapes, which may share what does not depend on the shape."""
        return self

    def expecting(self, sizes: Sequence[Mapping[str, int]]) -> Self:
        """The backend for a graph in which these dimensions take only these sizes, and the others seldom change."""
        return self

    def for_token_steps(self) -> Self:
        """The backend for a decoder's step, whose cache keeps its capacity, is donated, and has no padding in it."""
        return self

    def in_float32(self) -> Self:
        """For a graph that float16 gets wrong."""
        whole = copy.copy(self)
        whole.precision, whole.settings = "exact", replace(self.settings, precision="exact")
        return whole

    def on_one_thread(self) -> Self:
        alone = copy.copy(self)
        alone.settings = replace(self.settings, threads=1)
        return alone

    def narrow_types(self, executable: Executable) -> Mapping[Origin, str]:
        """The operators for which the runtime itself chose fewer bits, in what `compile` returned."""
        return {}

    def computes_in(self, data_type: str) -> str:
        return "float16" if self.in_float16 and data_type == "float32" else data_type


def probe_graph() -> Graph:
    """The least that a device must be able to compile before it is believed to be there."""
    b = IRBuilder()
    y = b.relu(b.input("x", [1, 4, 4, 4]))
    return b.finish({"y": y})
