"""The `onnxruntime` backend."""

import functools
import os
from types import ModuleType
from typing import Any

from ...errors import NotSupportedError, OperationError, WebNNError
from ...ir.data_types import Array
from ...ir.graph import Graph
from ...ir.weights import Weight
from ..base import Backend, Executable, Settings, trial_graph
from ..gpu import why_no_gpu
from .cpu_table import CPU_TABLE
from .webgpu_table import WEBGPU_TABLE

_DISABLED_OPTIMIZERS = [
    "SkipLayerNormFusion",  # The fused kernel is slower than the two that it replaces.
]
# ONNX Runtime folds constants too. It may transpose or widen a weight, but not blow a small constant up.
_LEAST_FOLDING_LIMIT = 16 << 20


def import_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self.table = CPU_TABLE if device == "cpu" else WEBGPU_TABLE
        # On a GPU the runtime would need its CPU provider for the arithmetic on shapes.
        self.takes_named_dimensions = device == "cpu"

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        try:
            import_runtime()
        except ImportError as error:
            return f'{error}; install it with: pip install "onnxruntime>=1.23"'
        if device != "gpu":
            return None if device == "cpu" else "it has no provider for an NPU"
        if reason := why_no_gpu():
            return reason
        try:
            cls(device, settings).compile(trial_graph())
        except ImportError as error:
            return f"{error}; install it with: pip install onnxruntime-ep-webgpu"
        except WebNNError as error:
            return f"a trial on the GPU failed: {error}"
        return None

    def compile(self, graph: Graph) -> Executable:
        from .model import write_model

        runtime = import_runtime()
        files: dict[str, Array] = {}

        def lend(weight: Weight) -> tuple[str, int]:
            """Each weight poses as a file of its own, which the runtime is handed in memory."""
            name = f"weight{len(files)}"
            files[name] = weight.stored_bytes()
            return name, 0

        model = write_model(graph, lend)
        sizes = [data.size for data in files.values()]
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Failures arrive as exceptions.
        options.intra_op_num_threads = self.settings.threads or 0
        if files:
            options.add_external_initializers_from_files_in_memory(list(files), list(files.values()), sizes)
        for key, value in {
            # From release 1.31 on; earlier ones ignore it, and copy.
            "session.use_external_initializer_file_buffers_directly": 1,
            # Otherwise idle threads spin for 50 ms after each run, and slow down whatever the program does next.
            "session.force_spinning_stop": 1,
            # Otherwise a matmul with dequantised weights has its other operand quantised to int8.
            "session.qdq_matmulnbits_accuracy_level": 1,
            "optimization.constant_folding_max_output_size_in_bytes": max(
                _LEAST_FOLDING_LIMIT, 2 * max(sizes, default=0)
            ),
        }.items():
            options.add_session_config_entry(key, str(value))
        if self.device == "gpu":
            _use_webgpu(options, self.settings.power_preference)
        try:
            session = runtime.InferenceSession(
                model.proto.SerializeToString(),
                options,
                providers=["CPUExecutionProvider"] if self.device == "cpu" else None,
                disabled_optimizers=_DISABLED_OPTIMIZERS,
                enable_fallback=False,
            )
        except Exception as error:  # Its exceptions have no common base.
            if "fallback to CPU EP has been explicitly disabled" in str(error):
                raise NotSupportedError("the WebGPU provider does not take all of these operators") from error
            raise OperationError(f"ONNX Runtime could not compile the graph: {error}") from error
        return _Session(session, model.output_names, list(files.values()))


def _use_webgpu(options: Any, power_preference: str) -> None:
    # Left to itself, the runtime puts on the CPU whatever the provider lacks, or everything if that fails to start.
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(
        [_webgpu_device()], {} if power_preference == "default" else {"powerPreference": power_preference}
    )


@functools.cache
def _webgpu_device() -> Any:
    import onnxruntime_ep_webgpu as plugin

    runtime = import_runtime()
    # The plug-in looks for a GPU on the PCI bus, which containers often hide. `why_no_gpu` has already made sure.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    try:
        runtime.register_execution_provider_library("webnn_native.webgpu", plugin.get_library_path())
        return next(device for device in runtime.get_ep_devices() if device.ep_name == plugin.get_ep_name())
    except Exception as error:
        raise NotSupportedError(f"the WebGPU provider did not start: {error}") from error


class _Session(Executable):
    def __init__(self, session: Any, output_names: dict[str, str], lent: list[Array]) -> None:
        self._session = session
        self._output_names = output_names
        self._fetches = list(output_names.values())
        self._lent = lent  # The session reads this memory, but does not hold it.

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            return dict(zip(self._output_names, self._session.run(self._fetches, inputs)))
        except Exception as error:
            raise OperationError(f"ONNX Runtime failed: {error}") from error

    def run_into(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        try:
            binding = self._session.io_binding()
            for name, array in inputs.items():
                binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            for name, array in outputs.items():
                binding.bind_output(
                    self._output_names[name], "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
                )
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise OperationError(f"ONNX Runtime failed: {error}") from error
