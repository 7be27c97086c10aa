"""The `onnxruntime` backend."""

import functools
from dataclasses import replace

import numpy as np

from ...errors import NotSupportedError, OperationError, WebNNError
from ...ir.graph import Graph
from ...ops import Builder
from ...passes.support import Table
from ..base import Backend, Executable, Settings, trial_graph
from . import providers
from .cpu import compile_for_cpu
from .cpu_table import TUNED_CPU_TABLE, table_for_old_releases
from .directml_table import DIRECTML_TABLE
from .probed_table import trial_table
from .session import import_runtime, is_old_release
from .webgpu_table import webgpu_table


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    option_names = providers.OPTION_NAMES

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self._provider = _provider_beyond_the_cpu(device, settings)
        on_webgpu = self._provider is not None and self._provider.name == providers.WEBGPU
        # WebGPU closes the device with its last session, and opening it again takes far longer than a small build.
        self._holding_the_device = self.compile(trial_graph()) if on_webgpu else None
        self.table = _cpu_table() if self._provider is None else _table_of(self._provider, settings)
        # Any other provider would need the CPU's for the arithmetic on shapes.
        self.takes_named_dimensions = self._provider is None
        self.proven = self._provider is None or on_webgpu

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        try:
            import_runtime()
        except ImportError as error:
            return f'{error}; install it with: pip install "onnxruntime>=1.23"'
        try:
            provider = _provider_beyond_the_cpu(device, settings)
        except NotSupportedError as error:
            return str(error)
        try:
            if provider is not None:
                provider.compile(trial_graph(), settings)
        except WebNNError as error:
            return f"a trial on the {device.upper()} failed: {error}"
        return None

    def computes_in(self, data_type: str) -> str:
        in_half = self.device == "npu" and self.settings.precision != "exact"
        return "float16" if in_half and data_type == "float32" else data_type

    def compile(self, graph: Graph) -> Executable:
        if self._provider is None:
            return compile_for_cpu(graph, self.settings)
        return self._provider.compile(graph, self.settings)


def _provider_beyond_the_cpu(device: str, settings: Settings) -> providers.Provider | None:
    if device == "cpu" and not settings.options:
        return None
    provider = providers.find_provider(device, settings)
    return None if provider.name == providers.CPU else provider


def _cpu_table() -> Table:
    return table_for_old_releases() if is_old_release() else TUNED_CPU_TABLE


def _table_of(provider: providers.Provider, settings: Settings) -> Table:
    if provider.name == providers.DIRECTML:
        return DIRECTML_TABLE
    if provider.name == providers.WEBGPU:
        return webgpu_table(_has_float16(provider, settings))
    return trial_table(functools.partial(provider.compile, settings=replace(settings, threads=1)))


def _has_float16(provider: providers.Provider, settings: Settings) -> bool:
    """A shader is compiled when it first runs, so only a run tells."""
    b = Builder()
    y = b.cast(b.input("x", [4]), "float16")
    try:
        provider.compile(Graph(b._inputs, b._nodes, {"y": y._value}), settings).run({"x": np.zeros(4, np.float32)})
    except (NotSupportedError, OperationError):
        return False
    return True
