"""Runs a `.tflite` file on the GPU or an NPU."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import NotSupportedError, OperationError
from ...formats.tflite.emitter import SIGNATURE
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph
from ...runtime.buffer import Buffer, Device
from ...runtime.executable import HostExecutable
from ..access import Access
from .logs import for_good, prime

NPU_LIBRARIES = ("dispatch_library_path", "compiler_plugin_path")

_OPENING = threading.Lock()


class _Memory(Device):
    """The GPU's buffers. They are packed in row-major order, so any model of the environment takes any of them."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def upload(self, array: Array, handle: Any) -> Any:
        with self._access(), _running():
            _write(handle, array)
        return handle

    def download(self, handle: Any) -> Array:
        with self._access(), _running():
            return _read(handle, **handle.get_tensor_details())


class _Environment:
    """LiteRT's hold on a device. Its models share a queue."""

    def __init__(self, environment: Any) -> None:
        self.access = Access("LiteRT's accelerator", one_at_a_time=True)
        self.environment, self.memory = for_good(environment), _Memory(self.access)


class Accelerated(HostExecutable):
    """`CompiledModel`, which reaches the GPU and the NPU, and holds the GIL."""

    def __init__(self, path: Path, graph: Graph, device: str, half: bool, given: Mapping[str, Any]) -> None:
        from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

        with _OPENING:
            shared = _environment(device, *(os.fspath(given.get(key, "")) for key in NPU_LIBRARIES))
        # An NPU's compiler chooses the layout of each model's buffers, so those are not handed from one to another.
        self._access, self._memory = shared.access, shared.memory if device == "gpu" else None
        self._graph = graph
        options = Options(getattr(HardwareAccelerator, device.upper()), gpu_options=GpuOptions(enforce_f32=not half))
        with self._access():
            # `options` leaves out the CPU, so compiling fails unless the device takes every operator. With the CPU
            # allowed it would succeed, and report full acceleration, even where there is no such device.
            try:
                self._model = CompiledModel.from_file(str(path), environment=shared.environment, options=options)
            except RuntimeError as error:
                raise NotSupportedError("LiteRT could not compile these operators for the device") from error
            if not self._model.is_fully_accelerated():
                raise NotSupportedError("LiteRT left some of these operators on the CPU")
        self._own_buffers: tuple[dict[str, Any], dict[str, Any]] | None = None

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        with self._access(), _running():
            feeds, results = self._own_buffers = self._own_buffers or (
                {name: self._new_input(name) for name in self._graph.inputs},
                {name: self._new_output(name) for name in self._graph.outputs},
            )
            for name, buffer in feeds.items():
                _write(buffer, inputs[name])
            self._model.run_by_name(SIGNATURE, feeds, results)
            return {
                name: _read(results[name], STORAGE[value.data_type], value.sizes)
                for name, value in self._graph.outputs.items()
            }

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        if (memory := self._memory) is None:
            return super().dispatch(inputs, outputs)
        with self._access(), _running():
            feeds = {
                name: inputs[name].on(memory, functools.partial(self._new_input, name)) for name in self._graph.inputs
            }
            kept = {name: b.on(memory) for name, b in self.writable(inputs, outputs).items() if b.device is memory}
            results = {name: kept.get(name) or self._new_output(name) for name in self._graph.outputs}
            self._model.run_by_name(SIGNATURE, feeds, results)
        for name, buffer in outputs.items():
            buffer.hold_on(memory, results[name], self._graph.outputs[name].sizes)

    def _new_input(self, name: str) -> Any:
        prime(buffer := self._model.create_input_buffer_by_name(SIGNATURE, name))
        return buffer

    def _new_output(self, name: str) -> Any:
        return self._model.create_output_buffer_by_name(SIGNATURE, name)

    def __del__(self) -> None:
        if hasattr(self, "_access"):
            self._access.release(self)


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise OperationError(f"LiteRT failed: {error}") from error


def _write(buffer: Any, array: Array) -> None:
    # LiteRT does not know NumPy's second name for a type, such as `longlong` for int64.
    buffer.write(array.view(array.dtype.name))


def _read(buffer: Any, dtype: Any, shape: Sequence[int]) -> Array:
    return buffer.read(math.prod(shape), np.dtype(dtype)).reshape(shape)


@functools.cache
def _environment(device: str, dispatch_library_path: str, compiler_plugin_path: str) -> _Environment:
    """Shared, because each one opens the device anew."""
    from ai_edge_litert import environment

    home = str(Path(environment.__file__).parent)
    if device == "gpu":  # Given no folder, it finds an NPU vendor's compiler, and tries to load that at each build.
        compiler_plugin_path = dispatch_library_path = str(Path(__file__).parent)
    options = environment.EnvironmentOptions(home, compiler_plugin_path, dispatch_library_path)
    return _Environment(environment.Environment.create(options=options))
