"""Runs on weights that XNNPACK has packed into a file, which every shape of a graph and every process can map.

XNNPACK finds a packed weight by its buffer's number alone, and a wrong one gives wrong answers with no error. So the
constants of the operators that pack get the same numbers at every shape, and the file is named by their content and by
all else that packing depends on.

Each model still has its own copy of the weights on disk. The schema's `ExternalBuffer` could point to one file, but
LiteRT 2.4 reads such a buffer into private memory.
"""

import functools
import math
import shutil
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ...cache.folders import HeldFolder, from_cache, in_temporary_folder
from ...errors import OperationError
from ...formats.tflite.emitter import Tensor
from ...formats.tflite.subgraph import Subgraph
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph
from ...ir.weights import Weight, content_key
from ...passes.analysis.memory import scratch_bytes
from ...runtime import forking
from ...runtime.buffer import Buffer
from ...runtime.executable import Executable, HostExecutable
from ..base import Settings
from ..logs import without_chatter
from .host_buffers import wrap
from .interpreter import Orphaned
from .logs import for_good, prime

# Below this, sharing saves less than it costs: the runner that it needs holds the GIL.
LEAST_BYTES = 4 << 20

_PACKING = frozenset({"BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"})
_PACKED = "packed.xnnpack"
_HEADER_BYTES = 64


class SharedWeights:
    """The weights of a subgraph that XNNPACK may pack."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.numbers: dict[Weight, int] = {}
        self._uses: list[Any] = []
        for operator in subgraph.operators:
            tensors = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]
            weights = [tensor.weight for tensor in tensors if tensor.weight and not tensor.shapes_depend_on_it]
            if operator.code in _PACKING and weights:
                numbers = [self.numbers.setdefault(weight, len(self.numbers)) for weight in weights]
                options = {name: value for name, value in operator.options.items() if name != "padding"}
                self._uses.append((operator.code, options, numbers, [_described(tensor) for tensor in tensors]))

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.numbers)

    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr((self._uses, [content_key(weight) for weight in self.numbers])).encode())


def _described(tensor: Tensor) -> tuple[Any, ...]:
    parameters = tensor.quantization and [np.asarray(part).tolist() for part in tensor.quantization]
    scales = tensor.row_scales or (tensor.block_scales and tensor.block_scales.weight)
    key = scales and content_key(scales)
    return tensor.type, tensor.weight and not tensor.shapes_depend_on_it and tensor.shape, parameters, key


class _Folder(HeldFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._header = self._read_header()

    def is_unchanged(self) -> bool:
        """XNNPACK marks a file that lacked a weight. The next load would rewrite it, under those who have it mapped."""
        return self._read_header() == self._header

    def _read_header(self) -> bytes | None:
        try:
            with (self.path / _PACKED).open("rb") as file:
                return file.read(_HEADER_BYTES)
        except OSError:
            return None


class Packer:
    def __init__(self, settings: Settings, threads: int) -> None:
        self._settings, self._threads = settings, threads
        self._temporary: weakref.WeakValueDictionary[str, _Folder] = weakref.WeakValueDictionary()

    def load(self, model: Path, graph: Graph, shared: SharedWeights) -> Executable:
        """`model` has the shared weights in its first buffers."""

        def load(folder: Path) -> "_Compiled":
            return _Compiled(model, folder / _PACKED, graph, self._threads)

        def write(folder: Path) -> None:
            # XNNPACK aborts the process if it cannot write, so the room is checked first.
            _check_room(folder, shared.nbytes + shared.nbytes // 4)
            load(folder).close()

        key = shared.key()
        if executable := from_cache(None, self._settings.cache_dir, ("xnnpack", key), write, load):
            return executable
        folder = self._temporary.get(key)
        if folder is None or not folder.is_unchanged():
            folder = self._temporary[key] = in_temporary_folder(write, _Folder, needs_files=True)
        executable = load(folder.path)
        executable.folder = folder
        return executable


def _check_room(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(f"the packed weights need {size >> 20} MB, and the disk has {free >> 20} MB free")


class _Compiled(HostExecutable):
    """`CompiledModel` on the CPU, the only runner that takes a file of packed weights."""

    folder: _Folder | None = None

    def __init__(self, path: Path, packed: Path, graph: Graph, threads: int) -> None:
        from ai_edge_litert.compiled_model import CompiledModel, CpuOptions, HardwareAccelerator, Options

        cpu = CpuOptions(num_threads=threads, xnnpack_weight_cache_path=str(packed))
        self._input_names = list(graph.inputs)
        self.held_bytes = scratch_bytes(graph)
        self._results = [
            (name, math.prod(v.sizes) * STORAGE[v.data_type].itemsize, STORAGE[v.data_type], v.sizes)
            for name, v in graph.outputs.items()
        ]
        try:
            with without_chatter():
                options = Options(HardwareAccelerator.CPU, cpu_options=cpu)
                self._model = CompiledModel.from_file(str(path), environment=_environment(), options=options)
            self._inputs, self._outputs = self._model.create_input_buffers(0), self._model.create_output_buffers(0)
            prime(self._outputs[0])
        except (RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT could not compile the graph: {error}") from error
        self._shared: dict[str, tuple[Array, Any]] = {}  # The array that each input last had, and LiteRT's view of it.
        self._lock = threading.Lock()
        if threads > 1:
            forking.after_fork(self)

    def forked(self) -> None:
        forking.abandon(self._model)
        self._model, self._lock = Orphaned(), threading.Lock()

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return self._run(inputs, shares=False)

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        results = self._run({name: buffer.on_host() for name, buffer in inputs.items()}, shares=True)
        for name, buffer in outputs.items():
            buffer.hold(results[name])

    def _run(self, inputs: dict[str, Array], shares: bool) -> dict[str, Array]:
        try:
            with self._lock:
                bound = [
                    (shares and self._sharing(name, inputs[name], own)) or _filled(own, inputs[name])
                    for name, own in zip(self._input_names, self._inputs)
                ]
                self._model.run_by_index(0, bound, self._outputs)
                return {
                    name: buffer.read(size, np.uint8).view(dtype).reshape(shape)
                    for (name, size, dtype, shape), buffer in zip(self._results, self._outputs)
                }
        except (RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT failed: {error}") from error

    def _sharing(self, name: str, array: Array, own: Any) -> Any:
        """LiteRT's buffer over the array's own memory, or None if it has to be copied."""
        if name not in self._shared or self._shared[name][0] is not array:
            self._shared[name] = array, wrap(array, own)
        return self._shared[name][1]

    def close(self) -> None:
        self._model.close()


def _filled(buffer: Any, array: Array) -> Any:
    buffer.write(array.reshape(-1).view(np.uint8))  # As bytes, because its methods lack some of the types.
    return buffer


@functools.cache
def _environment() -> Any:
    from ai_edge_litert.environment import Environment, EnvironmentOptions

    # Pointed at a folder with no libraries, it leaves the vendors' unloaded.
    nowhere = str(Path(__file__).parent)
    return for_good(Environment.create(EnvironmentOptions(None, nowhere, nowhere)))
