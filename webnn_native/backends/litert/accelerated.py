"""Runs a `.tflite` file on the GPU or an NPU."""

import functools
import math
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import NotSupportedError, OperationError
from ...formats.tflite.emitter import SIGNATURE
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph
from ...runtime.executable import Executable

NPU_LIBRARIES = ("dispatch_library_path", "compiler_plugin_path")

# The models of an environment share its queue.
_LOCK = threading.Lock()


class Accelerated(Executable):
    """`CompiledModel`, which reaches the GPU and the NPU, and holds the GIL."""

    def __init__(self, path: Path, graph: Graph, device: str, half: bool, given: Mapping[str, Any]) -> None:
        from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

        environment = _environment(device, *(os.fspath(given.get(key, "")) for key in NPU_LIBRARIES))
        options = Options(getattr(HardwareAccelerator, device.upper()), gpu_options=GpuOptions(enforce_f32=not half))
        # `options` leaves out the CPU, so compiling fails unless the device takes every operator. With the CPU
        # allowed it would succeed, and report full acceleration, even where there is no such device.
        try:
            self._model = CompiledModel.from_file(str(path), environment=environment, options=options)
        except RuntimeError as error:
            raise NotSupportedError("LiteRT could not compile these operators for the device") from error
        if not self._model.is_fully_accelerated():
            raise NotSupportedError("LiteRT left some of these operators on the CPU")
        self._graph = graph
        self._inputs = {name: self._model.create_input_buffer_by_name(SIGNATURE, name) for name in graph.inputs}
        self._outputs = {name: self._model.create_output_buffer_by_name(SIGNATURE, name) for name in graph.outputs}

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            with _LOCK:
                for name, buffer in self._inputs.items():
                    # LiteRT does not know NumPy's second name for a type, such as `longlong` for int64.
                    buffer.write(inputs[name].view(inputs[name].dtype.name))
                self._model.run_by_name(SIGNATURE, self._inputs, self._outputs)
                return {
                    name: self._outputs[name]
                    .read(math.prod(value.sizes), STORAGE[value.data_type])
                    .reshape(value.sizes)
                    for name, value in self._graph.outputs.items()
                }
        except (RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT failed: {error}") from error


@functools.cache
def _environment(device: str, dispatch_library_path: str, compiler_plugin_path: str) -> Any:
    """Shared, because each one opens the device anew."""
    from ai_edge_litert import environment

    home = str(Path(environment.__file__).parent)
    if device == "gpu":  # Given no folder, it finds an NPU vendor's compiler, and tries to load that at each build.
        compiler_plugin_path = dispatch_library_path = str(Path(__file__).parent)
    return environment.Environment.create(
        options=environment.EnvironmentOptions(home, compiler_plugin_path, dispatch_library_path)
    )
