"""The `tflite` backend."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from ...errors import OperationError, WebNNError
from ...ir.graph import Graph
from ..base import Backend, Executable, Settings, trial_graph
from ..gpu import why_no_gpu
from .accelerated import NPU_LIBRARIES, Accelerated
from .executables import Interpreted
from .gpu_table import GPU_TABLE
from .tables import CPU_TABLE


class TfliteBackend(Backend):
    name = "tflite"
    option_names = (*NPU_LIBRARIES, "delegate", "delegate_options")

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self.table = GPU_TABLE if device == "gpu" else CPU_TABLE
        self._half = (
            device != "cpu" and (settings.precision or ("float16" if device == "npu" else "exact")) == "float16"
        )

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
            cls(device, settings).compile(trial_graph())
        except WebNNError as error:
            return f"a trial on the {device.upper()} failed: {error}"
        return None

    def computes_in(self, data_type: str) -> str:
        return "float16" if self._half and data_type == "float32" else data_type

    def compile(self, graph: Graph) -> Executable:
        from . import flatbuffer

        folder = Path(tempfile.mkdtemp(prefix="webnn-"))
        try:
            flatbuffer.write(graph, folder / "model.tflite")
            executable = self._load(folder / "model.tflite", graph)
        except (OSError, RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT could not compile the graph: {error}") from error
        finally:
            # The runtime has the file mapped, which is all that it needs. Windows keeps a mapped file until later.
            shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            weakref.finalize(executable, shutil.rmtree, folder, ignore_errors=True)
        return executable

    def _load(self, path: Path, graph: Graph) -> Executable:
        from ai_edge_litert.interpreter import load_delegate

        given, threads = self.settings.options, self.settings.threads or os.cpu_count()
        if self.device == "cpu":
            return Interpreted(path, graph, threads)
        if self.device == "npu" and "delegate" in given:
            return Interpreted(
                path, graph, threads, [load_delegate(os.fspath(given["delegate"]), given.get("delegate_options"))]
            )
        return Accelerated(path, graph, self.device, self._half, given)
