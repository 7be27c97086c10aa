"""The `onnxruntime` backend."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from ...errors import NotSupportedError
from ...formats.onnx.transformer import in_place_outputs
from ...ir.graph import Graph
from ...passes.target import Target
from ...runtime.executable import Executable
from ..base import Backend, Settings, probe_graph
from ..gpu import only_software_gpu, webgpu_is_proven
from . import providers
from .cpu import compile_for_cpu
from .cpu_table import CPU_TARGET, target_for_old_releases
from .session import import_runtime, is_old_release
from .vendors import CPU, CUDA, DIRECTML, WEBGPU, asks_for_float16
from .webgpu_trials import MOST_QUERIES_WITHOUT_TILES, WebGpuDevice


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    option_names = providers.OPTION_NAMES
    float16_devices = ("npu",)

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self._provider = _provider_beyond_the_cpu(device, settings)
        on_webgpu = self._provider is not None and self._provider.name == WEBGPU
        # WebGPU closes the device with its last session, and opening it again takes far longer than a small build.
        self._holding_the_device = self.compile(probe_graph()) if on_webgpu else None
        self.target = _cpu_target() if self._provider is None else self._provider_target(self._provider)
        self.takes_dynamic_dimensions = self._provider is None or self._provider.traits.takes_dynamic_dimensions
        self.most_nodes = 5000 if self._provider is None else None
        self.is_software = on_webgpu and only_software_gpu()
        # The fused kernels, float16 and graph capture have run on no real GPU.
        self.proven = self._provider is None or (self.is_software and webgpu_is_proven())
        self.in_float16 |= self._provider is not None and asks_for_float16(self._provider.options)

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
        return None if provider is None else provider.why_it_fails(settings)

    def compile(self, graph: Graph) -> Executable:
        if self._provider is not None:
            return self._provider.compile(graph, self.settings)
        session = compile_for_cpu(graph, self.settings)
        session.in_place = in_place_outputs(graph)
        return session

    def for_token_steps(self) -> Self:
        if self._provider is None or self.target is None:
            return self
        stepping = copy.copy(self)
        stepping.target = self._provider.with_cached_attention(self.target)
        if self._provider.name == WEBGPU and not self._webgpu.attends_in_tiles:
            stepping.widest_step = MOST_QUERIES_WITHOUT_TILES
        return stepping

    def in_float32(self) -> Self:
        """WebGPU's table drops a guard for float16, which has to come back."""
        whole = super().in_float32()
        if self._provider is not None and self._provider.name == WEBGPU and self.target is not None:
            kernels = {**self.target.kernels, **whole._provider_target(self._provider).kernels}
            whole.target = replace(self.target, kernels=kernels)
        return whole

    def _provider_target(self, provider: providers.Provider) -> Target:
        trial = functools.partial(provider.compile, settings=replace(self.settings, threads=1))
        if provider.name != WEBGPU:
            return _target_of(provider, trial)
        from .webgpu_table import webgpu_target

        device = self._webgpu = WebGpuDevice(trial)
        return webgpu_target(device.has_float16, lambda: device.attends_in_tiles, self.precision)


def _provider_beyond_the_cpu(device: str, settings: Settings) -> providers.Provider | None:
    if device == "cpu" and not settings.options:
        return None
    provider = providers.find_provider(device, settings)
    return None if provider.name == CPU else provider


def _cpu_target() -> Target:
    return target_for_old_releases() if is_old_release() else CPU_TARGET


def _target_of(provider: providers.Provider, compile: Callable[[Graph], Executable]) -> Target:
    from .cuda_table import cuda_target
    from .directml_table import DIRECTML_TARGET
    from .probed_table import probed_target

    if provider.name == DIRECTML:
        return DIRECTML_TARGET
    return cuda_target(compile) if provider.name == CUDA else probed_target(compile)
