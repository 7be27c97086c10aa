"""The `onnxruntime` backend."""

import functools
import os
from typing import Any

from ...errors import NotSupportedError, OperationError, WebNNError
from ...ir.graph import Graph
from ..base import Backend, Executable, Settings, trial_graph
from ..gpu import why_no_gpu
from .cpu import compile_for_cpu
from .cpu_table import CPU_TABLE
from .session import Session, import_runtime, prepare
from .webgpu_table import WEBGPU_TABLE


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
        if self.device == "cpu":
            return compile_for_cpu(graph, self.settings)
        prepared = prepare(graph, self.settings)
        _use_webgpu(prepared.options, self.settings.power_preference)
        try:
            return Session(prepared, None)
        except OperationError as error:
            if "fallback to CPU EP has been explicitly disabled" in str(error):
                raise NotSupportedError("the WebGPU provider does not take all of these operators") from error
            raise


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
