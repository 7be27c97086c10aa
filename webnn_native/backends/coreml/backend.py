"""The `coreml` backend."""

import platform
import shutil
import uuid
from pathlib import Path

import platformdirs

from ...cache.folders import from_cache_or_temporary
from ...errors import OperationError
from ...formats.mil import package
from ...formats.mil.library import coremltools, why_unusable
from ...formats.mil.table import CORE_ML_TARGET, CORE_ML_TARGET_WITH_BLOCKS
from ...ir.graph import Graph
from ...passes.optimize.dead_code import prune
from ...passes.optimize.precision.half_operators import computed_in_float16
from ...runtime.executable import Executable
from ..base import DEVICES, Backend, Settings
from .predictor import Predictor, devices_present

_OLDEST_MACOS, _MACOS_WITH_BLOCKS = 14, 15
_COMPUTE_UNITS = {"cpu": "CPU_ONLY", "gpu": "CPU_AND_GPU", "npu": "CPU_AND_NE"}
_HARDWARE = {"gpu": "GPU", "npu": "Neural Engine"}


class _CompilerError(Exception):
    """Not yet an `OperationError`, for which the cache would take the blame, and compile again."""


class CoreMLBackend(Backend):
    name = "coreml"
    target = CORE_ML_TARGET
    float16_devices = DEVICES
    proven = False

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        if _macos() >= _MACOS_WITH_BLOCKS:
            self.target = CORE_ML_TARGET_WITH_BLOCKS
        elif self.precision == "int4":  # Those weights would take 8 bits all the same, and be scaled at every run.
            self.precision = "int8"

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        if _macos() < _OLDEST_MACOS:
            release = platform.mac_ver()[0]
            needs = f"it needs macOS {_OLDEST_MACOS} or later" + (f", and this is {release}" if release else "")
            return f'{needs}; graph.export("model.mlpackage") writes a Core ML model on Linux too'
        if reason := why_unusable():
            return reason
        try:
            present = device == "cpu" or device in devices_present()
        except (AttributeError, RuntimeError) as error:  # The first, if coremltools could not load its native part.
            return f"coremltools cannot reach Core ML: {error}"
        return None if present else f"Core ML finds no {_HARDWARE[device]}"

    def compile(self, graph: Graph) -> Executable:
        ct, graph = coremltools(), prune(graph)
        units = ct.ComputeUnit[_COMPUTE_UNITS[self.device]]
        keep_widened = self.device != "npu"
        halved = computed_in_float16(graph, keep_widened) if self.in_float16 else set()

        def write(folder: Path) -> None:
            # Core ML compiles into the user's temporary folder under the package's name, which other threads and
            # processes must not have.
            source = folder / f"{uuid.uuid4().hex}.mlpackage"
            package.write(graph, source, half=self.in_float16, keep_widened=keep_widened)
            try:
                ct.models.utils.compile_model(str(source), str(folder / "model.mlmodelc"))
            except RuntimeError as error:
                raise _CompilerError(error) from error
            shutil.rmtree(source)

        def load(folder: Path) -> Predictor:
            return Predictor(folder / "model.mlmodelc", graph, units, halved)

        # Precision goes by the user's operators, which the graph's own digest knows nothing of.
        precisions = "".join("h" if node.origin in halved else "f" for node in graph.nodes)
        key = (self.name, ct.__version__, platform.mac_ver()[0], precisions)
        # macOS keeps what it makes for the GPU and the Neural Engine by the model's path, with no limit. A new path
        # for each build would fill the disk, so there is a cache here even when the context has none.
        cache_dir = self.settings.cache_dir or platformdirs.user_cache_path("webnn-native", appauthor=False)
        try:
            return from_cache_or_temporary(graph, cache_dir, key, write, load, needs_files=True)
        except _CompilerError as error:
            raise OperationError(f"Core ML could not compile the graph: {error}") from error


def _macos() -> int:
    """The major release, or 0 on another system."""
    return int(platform.mac_ver()[0].partition(".")[0] or 0)
