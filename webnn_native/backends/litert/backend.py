"""The `tflite` backend."""

import copy
import ctypes
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil

from ...cache.folders import from_cache_or_temporary, in_temporary_folder
from ...errors import OperationError, WebNNError
from ...formats.tflite.table import TFLITE_TARGET
from ...ir.graph import Graph
from ...passes.support import Support
from ...passes.target import TRANSFORMER_FUSIONS
from ...runtime.executable import Executable
from ..base import Backend, Settings, probe_graph
from ..gpu import why_no_gpu
from .accelerated import NPU_LIBRARIES, Accelerated
from .gpu_table import GPU_TARGET
from .interpreter import Interpreted

if TYPE_CHECKING:
    from .packed import Packer

CPU_TARGET = replace(
    TFLITE_TARGET,
    kernels={**TFLITE_TARGET.kernels, "_gelu_tanh": Support(("float32",), max_rank=6)},
    fusions=TRANSFORMER_FUSIONS,
    cancels_movement=True,
    compresses_weights=False,  # Without an integer kernel they would be dequantised at each run.
)
# Quantising activations at run time is XNNPACK's. An NPU takes floats, or integers with fixed scales.
NPU_TARGET = replace(
    TFLITE_TARGET,
    kernels={op: support for op, support in TFLITE_TARGET.kernels.items() if not op.endswith("_dynamic")},
    compresses_weights=False,
)

_MODEL = "model.tflite"


class TfliteBackend(Backend):
    name = "tflite"
    option_names = (*NPU_LIBRARIES, "delegate", "delegate_options")
    float16_devices = ("gpu", "npu")

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self.target = {"cpu": CPU_TARGET, "gpu": GPU_TARGET, "npu": NPU_TARGET}[device]
        self._has_many_shapes = False
        self._packer: Packer | None = None
        self._threads = settings.threads or _usable_cores()

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        try:
            import ai_edge_litert.interpreter  # noqa: F401
        except ImportError as error:
            return f"{error}; install it with: pip install ai-edge-litert"
        if device == "cpu":
            return None
        if device == "npu" and not settings.options:
            return "an NPU needs its vendor's libraries or delegate, named in backend_options"
        if device == "gpu" and (reason := why_no_gpu()):
            return reason
        try:
            cls(device, replace(settings, cache_dir=None)).compile(probe_graph())
        except WebNNError as error:
            return f"a trial on the {device.upper()} failed: {error}"
        return None

    def for_many_shapes(self) -> Self:
        sharing = copy.copy(self)
        sharing._has_many_shapes, sharing._packer = True, None
        return sharing

    def compile(self, graph: Graph) -> Executable:
        from ...formats.tflite import flatbuffer
        from ...formats.tflite.subgraph import emit
        from . import packed

        subgraph = emit(graph)
        shared = packed.SharedWeights(subgraph)
        is_worth_packing = self._has_many_shapes or self.settings.cache_dir is not None
        packs = self.device == "cpu" and is_worth_packing and shared.nbytes >= packed.LEAST_BYTES

        def write(folder: Path) -> None:
            flatbuffer.write_subgraph(subgraph, folder / _MODEL, list(shared.numbers))

        def load(folder: Path) -> Executable:
            if not packs:
                return self._load(folder / _MODEL, graph)
            self._packer = self._packer or packed.Packer(self.settings, self._threads)
            return self._packer.load(folder / _MODEL, graph, shared)

        # A file for every shape that came by would push all else out of the cache.
        if self._has_many_shapes:
            return in_temporary_folder(write, load)
        return from_cache_or_temporary(graph, self.settings.cache_dir, ("tflite",), write, load)

    def _load(self, path: Path, graph: Graph) -> Executable:
        from ai_edge_litert.interpreter import load_delegate

        given = self.settings.options
        try:
            if self.device == "cpu":
                return Interpreted(path, graph, self._threads)
            if self.device == "npu" and "delegate" in given:
                ctypes.CDLL(os.fspath(given["delegate"]))  # LiteRT prints a traceback for one that does not load.
                delegate = load_delegate(os.fspath(given["delegate"]), given.get("delegate_options"))
                return Interpreted(path, graph, self._threads, [delegate])
            return Accelerated(path, graph, self.device, self.in_float16, given)
        except (OSError, RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT could not compile the graph: {error}") from error


def _usable_cores() -> int:
    """XNNPACK's threads wait for one another by spinning, so one too many for the cores slows them all."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical
