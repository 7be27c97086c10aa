"""The `coreml` backend."""

import platform
import shutil
from pathlib import Path

from ...cache.folders import from_cache_or_temporary
from ...errors import OperationError
from ...formats.mil import package
from ...formats.mil.library import coremltools, why_unusable
from ...formats.mil.table import CORE_ML_TARGET
from ...ir.graph import Graph
from ...passes.optimize.dead_code import prune
from ...runtime.executable import Executable
from ..base import DEVICES, Backend, Settings
from .predictor import Predictor, devices_present

_OLDEST_MACOS = 14
_COMPUTE_UNITS = {"cpu": "CPU_ONLY", "gpu": "CPU_AND_GPU", "npu": "CPU_AND_NE"}
_HARDWARE = {"gpu": "GPU", "npu": "Neural Engine"}


class CoreMLBackend(Backend):
    name = "coreml"
    target = CORE_ML_TARGET
    float16_devices = DEVICES
    proven = False

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        release = platform.mac_ver()[0]
        if not release or int(release.partition(".")[0]) < _OLDEST_MACOS:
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

        def write(folder: Path) -> None:
            source = folder / "model.mlpackage"
            package.write(graph, source, half=self.in_float16)
            try:
                ct.models.utils.compile_model(str(source), str(folder / "model.mlmodelc"))
            except RuntimeError as error:
                raise OperationError(f"Core ML could not compile the graph: {error}") from error
            shutil.rmtree(source)

        def load(folder: Path) -> Predictor:
            return Predictor(folder / "model.mlmodelc", graph, units, self.in_float16)

        # Precision goes by the user's operators, which the graph's own digest knows nothing of.
        halved = package.computed_in_float16(graph) if self.in_float16 else set()
        precisions = "".join("h" if node.origin in halved else "f" for node in graph.nodes)
        key = (self.name, ct.__version__, platform.mac_ver()[0], precisions)
        return from_cache_or_temporary(graph, self.settings.cache_dir, key, write, load, needs_files=True)
