"""The `openvino` backend."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ... import _native
from ...cache.folders import from_cache
from ...errors import NotSupportedError, OperationError, WebNNError
from ...ir.dims import NeedsNumber
from ...ir.graph import Graph, Origin
from ...runtime.executable import Executable
from ..base import Backend, Settings, probe_graph
from . import kernel_caches, library, precision, snippets
from .model import write_model
from .request import Request
from .table import BFLOAT16_TARGET, TARGET

_MAX_NAMED_RANK = 6  # Above it, kernels for any shape may read the wrong elements. Those for one shape are right.
_BLOB = "compiled.blob"
# How many activations share a scale, all in one row. It is OpenVINO's default, and so its best-tested kernel.
_QUANTIZATION_GROUP = 32


class OpenVinoBackend(Backend):
    name = "openvino"
    option_names = ("config",)
    defers_wide_inputs = True
    float16_devices = ("gpu", "npu")

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self.target = BFLOAT16_TARGET if device == "cpu" and precision.has_bfloat16() else TARGET
        self.takes_dynamic_dimensions = device != "npu"
        self.proven = device == "cpu"
        self._device_name = library.find_device(device, settings.power_preference)
        self._own_config = settings.options.get("config", {})
        if not isinstance(self._own_config, Mapping):
            raise TypeError(f"backend_options: config must be a dict of properties; got {self._own_config!r}")

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        if reason := library.why_unusable():
            return reason
        if library.find_device(device, settings.power_preference) is None:
            return f"OpenVINO finds no Intel {device.upper()}; it needs the device's driver"
        if device == "npu" and settings.precision == "exact":
            return 'an Intel NPU computes in float16, which precision="exact" forbids'
        try:
            if device != "cpu":
                cls(device, replace(settings, cache_dir=None)).compile(probe_graph())
        except WebNNError as error:
            return f"a trial on the {device.upper()} failed: {error}"
        return None

    def compile(self, graph: Graph) -> Executable:
        if graph.dimension_names() and any(node.rank > _MAX_NAMED_RANK for node in graph.nodes):
            raise NeedsNumber(f"OpenVINO takes dynamic dimensions only up to rank {_MAX_NAMED_RANK}")
        config = self._config(graph)

        def write(folder: Path) -> None:
            request = self._compile(graph, config)  # It holds the weights that were lent, which the export reads.
            (folder / _BLOB).write_bytes(request.compiled.export_model().getbuffer())

        def load(folder: Path) -> Request:
            blob = np.asarray(_native.map_file(folder / _BLOB, 0, (folder / _BLOB).stat().st_size))
            core, tensor = kernel_caches.core_for(self.device), library.tensor_over(blob)
            try:
                return self._request(core.import_model(tensor, self._device_name, config), graph, blob)
            except RuntimeError as error:
                raise OperationError(f"OpenVINO could not load the compiled graph: {error}") from error

        key = ("openvino", str(self._device_name), library.import_runtime().__version__, repr(config))
        return from_cache(graph, self.settings.cache_dir, key, write, load) or self._compile(graph, config)

    def narrow_types(self, executable: Executable) -> Mapping[Origin, str]:
        assert isinstance(executable, Request)
        return executable.narrow_types

    def _compile(self, graph: Graph, config: dict[str, Any]) -> Request:
        model, lent = write_model(
            graph,
            rounds_float16=config.get("INFERENCE_PRECISION_HINT") == "f32",
            integer_kernels=precision.may_use_integer_kernels(graph, self.device),
        )
        try:
            return self._request(self._compile_model(model, config), graph, lent)
        except RuntimeError as error:
            if self.device != "cpu":  # The table is the CPU's, and a device may lack a part of it.
                raise NotSupportedError(f"OpenVINO could not compile it: {error}") from error
            raise OperationError(f"OpenVINO could not compile the graph: {error}") from error

    def _compile_model(self, model: Any, config: dict[str, Any]) -> Any:
        core = kernel_caches.core_for(self.device)
        try:
            return core.compile_model(model, self._device_name, config)
        except RuntimeError as error:
            if self.device != "cpu" or "snippets" not in str(error):
                raise
        # Its kernel generator takes on some graphs that it then fails on, such as two gemms with scalar addends.
        return core.compile_model(model, self._device_name, config | {"SNIPPETS_MODE": "DISABLE"})

    def _request(self, compiled: Any, graph: Graph, lent: object) -> Request:
        return Request(compiled, graph, lent, precision.narrow_types(graph, compiled, self.device))

    def _config(self, graph: Graph) -> dict[str, Any]:
        """Left alone, OpenVINO computes in bfloat16 or float16, and quantises activations and caches to 8 bits."""
        config: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if self.device != "npu":
            floats = "f16" if self.in_float16 else "bf16" if precision.wants_bfloat16(graph) else "f32"
            group = _QUANTIZATION_GROUP if precision.may_quantize_rows(graph) else 0
            config |= {
                "EXECUTION_MODE_HINT": "ACCURACY" if floats == "f32" and not group else "PERFORMANCE",
                "INFERENCE_PRECISION_HINT": floats,
                "KV_CACHE_PRECISION": floats,
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(group),
            }
        if self.device == "cpu":
            # Pinned, every model would take the same first cores, however busy they are.
            config |= {"NUM_STREAMS": "1", "ENABLE_CPU_PINNING": False}
            config["CPU_RUNTIME_CACHE_CAPACITY"] = str(kernel_caches.capacity(graph))
            if snippets.crashes_on(graph):
                config["SNIPPETS_MODE"] = "DISABLE"
            if self.settings.threads:
                config |= {"INFERENCE_NUM_THREADS": self.settings.threads, "ENABLE_HYPER_THREADING": True}
        return config | dict(self._own_config)
