"""The `coreai` backend."""

import platform
import shutil
from pathlib import Path
from typing import Any

import platformdirs

from ...cache.folders import from_cache_or_temporary
from ...errors import NotSupportedError
from ...formats.coreai import asset
from ...formats.coreai.library import RELEASE, ai, runtime, why_unusable
from ...formats.coreai.precision import halved_operators, in_float16
from ...formats.coreai.table import CORE_AI_CPU_TARGET, CORE_AI_TARGET
from ...ir.graph import Graph
from ...machine import macos_release
from ...passes.legalize.state import states_of
from ...runtime.executable import Executable
from ..base import DEVICES, Backend, Settings
from .function import Function

OLDEST_MACOS = 27
_HARDWARE = {"gpu": "GPU", "npu": "Neural Engine"}


class CoreAIBackend(Backend):
    name = "coreai"
    target = CORE_AI_TARGET
    takes_dynamic_dimensions = True
    proven = False  # On Apple's hardware. The runtime in the Python package is tested.
    takes_empty_operands = False
    float16_devices = DEVICES

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self._is_the_systems = runtime.SpecializationOptions.is_supported()
        self.proven = not self._is_the_systems
        self.takes_dynamic_dimensions = device != "npu"  # The Neural Engine runs only fixed shapes.
        if device == "cpu" and not self.in_float16:
            self.target = CORE_AI_CPU_TARGET

    @classmethod
    def is_only_for_checking(cls) -> bool:
        return macos_release() < OLDEST_MACOS

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        if device != "cpu" and macos_release() < OLDEST_MACOS:
            return f"the {_HARDWARE[device]} needs macOS {OLDEST_MACOS} or later"
        if (reason := why_unusable()) or device == "cpu":
            return reason
        if not runtime.SpecializationOptions.is_supported():
            return "coreai-core is set to use its own CPU runtime; unset USE_LOCAL_COREAI, and set USE_OS_COREAI=1"
        present = str(_compute_unit(device)) in map(str, runtime.ComputeUnitKind.available_kinds())
        return None if present else f"Core AI finds no {_HARDWARE[device]}"

    def compile(self, graph: Graph) -> Executable:
        # Any name may be a graph's, and not any a function's.
        inputs, outputs = (
            {f"{kind}{i}": name for i, name in enumerate(names)}
            for kind, names in (("x", graph.inputs), ("y", graph.outputs))
        )
        declared = Graph(
            {own: graph.inputs[name] for own, name in inputs.items()},
            graph.nodes,
            {own: graph.outputs[name] for own, name in outputs.items()},
        )
        states = states_of(declared)
        halved = halved_operators(graph, keep_widened=self.device != "npu") if self.in_float16 else set()
        written = in_float16(declared, halved, states) if halved else declared

        def write(folder: Path) -> None:
            asset.write(written, folder / "model.aimodel", states)
            if not self._is_the_systems:  # Apple's `executable()` does this at each load, into a temporary folder.
                (folder / "model.aimodelx").mkdir()
                ai.AIModelAsset.load(folder / "model.aimodel")._write_odix(folder / "model.aimodelx")
                shutil.rmtree(folder / "model.aimodel")

        def load(folder: Path) -> Function:
            path = folder / ("model.aimodel" if self._is_the_systems else "model.aimodelx")
            return Function(path, self._options(), declared, inputs | outputs, states, halved, self.device)

        # Precision goes by the user's operators, which the graph's own digest knows nothing of.
        precisions = "".join("h" if node.origin in halved else "f" for node in graph.nodes)
        key = (self.name, RELEASE, platform.mac_ver()[0], str(self._is_the_systems), precisions)
        cache_dir = self.settings.cache_dir
        if self._is_the_systems:  # It keeps what it specialises for each asset, so the same graph gets the same asset.
            cache_dir = cache_dir or platformdirs.user_cache_path("webnn-native", appauthor=False)
        try:
            return from_cache_or_temporary(graph, cache_dir, key, write, load, needs_files=self._is_the_systems)
        except RuntimeError as error:
            raise NotSupportedError(f"Core AI could not compile it: {error}") from error

    def _options(self) -> Any:
        if not self._is_the_systems:
            return None
        if self.device == "cpu":
            return runtime.SpecializationOptions.cpu_only()
        return runtime.SpecializationOptions.from_preferred_compute_unit_kind(_compute_unit(self.device))


def _compute_unit(device: str) -> Any:
    return runtime.ComputeUnitKind.gpu() if device == "gpu" else runtime.ComputeUnitKind.neural_engine()
