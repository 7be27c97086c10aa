"""The `onnxruntime` backend."""

import functools
from dataclasses import replace

import numpy as np

from ...errors import NotSupportedError, OperationError, WebNNError
from ...ir.graph import Graph
from ...ops.ir_builder import IRBuilder
from ...passes.target import Target
from ...runtime.executable import Executable
from ..base import Backend, Settings, probe_graph
from . import providers
from .cpu import compile_for_cpu
from .cpu_table import CPU_TARGET, target_for_old_releases
from .directml_table import DIRECTML_TARGET
from .probed_table import probed_target
from .session import import_runtime, is_old_release
from .webgpu_table import webgpu_target


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    option_names = providers.OPTION_NAMES
    float16_devices = ("npu",)

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self._provider = _provider_beyond_the_cpu(device, settings)
        on_webgpu = self._provider is not None and self._provider.name == providers.WEBGPU
        # WebGPU closes the device with its last session, and opening it again takes far longer than a small build.
        self._holding_the_device = self.compile(probe_graph()) if on_webgpu else None
        self.target = _cpu_target() if self._provider is None else _target_of(self._provider, settings)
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
                provider.compile(probe_graph(), settings)
        except WebNNError as error:
            return f"a trial on the {device.upper()} failed: {error}"
        return None

    def compile(self, graph: Graph) -> Executable:
        if self._provider is None:
            return compile_for_cpu(graph, self.settings)
        return self._provider.compile(graph, self.settings)


def _provider_beyond_the_cpu(device: str, settings: Settings) -> providers.Provider | None:
    if device == "cpu" and not settings.options:
        return None
    provider = providers.find_provider(device, settings)
    return None if provider.name == providers.CPU else provider


def _cpu_target() -> Target:
    return target_for_old_releases() if is_old_release() else CPU_TARGET


def _target_of(provider: providers.Provider, settings: Settings) -> Target:
    if provider.name == providers.DIRECTML:
        return DIRECTML_TARGET
    if provider.name == providers.WEBGPU:
        return webgpu_target(_has_float16(provider, settings))
    return probed_target(functools.partial(provider.compile, settings=replace(settings, threads=1)))


def _has_float16(provider: providers.Provider, settings: Settings) -> bool:
    """A shader is compiled when it first runs, so only a run tells."""
    b = IRBuilder()
    y = b.cast(b.input("x", [4]), "float16")
    try:
        provider.compile(b.finish({"y": y}), settings).run({"x": np.zeros(4, np.float32)})
    except (NotSupportedError, OperationError):
        return False
    return True
