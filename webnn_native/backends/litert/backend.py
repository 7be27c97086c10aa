"""The `tflite` backend."""

import copy
import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ...cache.folders import from_cache_or_temporary, in_temporary_folder
from ...cache.store import size_limit
from ...errors import OperationError, WebNNError
from ...formats.tflite.subgraph import Subgraph, emit
from ...formats.tflite.table import COUNTING, TFLITE_TARGET
from ...ir.graph import Graph
from ...ir.weights import Weight
from ...machine import has_float16_arithmetic
from ...passes.optimize.precision.half_range import within_float16
from ...passes.support import Support
from ...passes.target import TRANSFORMER_FUSIONS
from ...runtime.executable import Executable
from ..base import Backend, Settings, probe_graph
from ..gpu import only_software_gpu, webgpu_is_proven, why_no_gpu
from ..logs import without_chatter
from .accelerated import NPU_LIBRARIES, Accelerated
from .delegate import load_delegate, on_delegate
from .gpu_table import GPU_TARGET
from .interpreter import Interpreted, open_interpreter
from .resizable import Interface, LoadedAtFirstRun, Resizing
from .written import WrittenWeights

if TYPE_CHECKING:
    from .packed import Packer

CPU_TARGET = replace(
    TFLITE_TARGET,
    kernels={
        **TFLITE_TARGET.kernels,
        **COUNTING,
        "_gelu_tanh": Support(("float32",), max_rank=6),
    },
    fusions=TRANSFORMER_FUSIONS,
    cancels_movement=True,
    compresses_weights=False,  # Without an integer kernel they would be dequantised at each run.
)
# Quantising activations at run time is XNNPACK's. An NPU takes floats, or integers with fixed scales.
NPU_TARGET = replace(
    TFLITE_TARGET,
    kernels={op: support for op, support in TFLITE_TARGET.kernels.items() if not op.endswith("_dynamic")},
    compresses_weights=False,
)

_DECODER_SHAPES = 16
_MODEL = "model.tflite"
# With this in a file, XNNPACK computes in float16 on a processor that has the instructions.
_ALLOWS_FLOAT16 = {"reduced_precision_support": "fp16accfp16"}


class TfliteBackend(Backend):
    name = "tflite"
    _is_for_tokens = False
    option_names = (*NPU_LIBRARIES, "delegate", "delegate_options")
    float16_devices = ("gpu", "npu")
    takes_empty_operands = False

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self.target = {"cpu": CPU_TARGET, "gpu": GPU_TARGET, "npu": NPU_TARGET}[device]
        self.takes_dynamic_dimensions = device == "cpu"
        self.proven = device == "cpu" or (device == "gpu" and webgpu_is_proven())
        self.is_software = device == "gpu" and only_software_gpu()
        self.in_float16 = (
            self.precision == "float16" and has_float16_arithmetic() if device == "cpu" else self.in_float16
        )
        if self.in_float16 and self.target is not None:
            self.target = within_float16(self.target)
        self._has_many_shapes = False
        self._packer: Packer | None = None
        self._written: WrittenWeights | None = None  # Those of the last shape.

    @property
    def _threads(self) -> int:
        return self.settings.threads or _usable_cores()

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        if device != "npu" and settings.options:
            return cls.missing("npu", settings) or f'{list(settings.options)} are for an NPU; pass device="npu"'
        if device == "npu" and not settings.options:
            return "an NPU needs its vendor's libraries or delegate, named in backend_options"
        if device == "gpu" and (reason := why_no_gpu()):
            return reason
        try:
            import ai_edge_litert.interpreter  # noqa: F401
        except ImportError as error:
            return f"{error}; install it with: pip install ai-edge-litert"
        if device == "cpu":
            return None
        try:
            if "delegate" in settings.options:  # It may take only integers, so no one graph would tell.
                load_delegate(settings.options)
            else:
                cls(device, replace(settings, cache_dir=None)).compile(probe_graph())
        except WebNNError as error:
            return f"a trial on the {device.upper()} failed: {error}"
        return None

    def for_many_shapes(self) -> Self:
        sharing = copy.copy(self)
        sharing._has_many_shapes, sharing._packer, sharing._written = True, None, None
        return sharing

    def for_token_steps(self) -> Self:
        stepping = copy.copy(self)
        stepping._is_for_tokens = True
        return stepping

    def compile(self, graph: Graph) -> Executable:
        from . import packed

        subgraph = emit(graph)
        if graph.dimension_names():
            return self._resizable(subgraph)
        shared = packed.SharedWeights(subgraph)
        is_worth_packing = self._has_many_shapes or self.settings.cache_dir is not None
        packs = (
            self.device == "cpu" and is_worth_packing and shared.nbytes >= packed.LEAST_BYTES and not self.in_float16
        )

        def load(folder: Path) -> Executable:
            if not packs:
                return self._load(folder / _MODEL, subgraph)
            self._packer = self._packer or packed.Packer(self.settings, self._threads)
            if self._has_many_shapes:
                self._written = WrittenWeights(folder / _MODEL, shared.numbers)
            return self._packer.load(folder / _MODEL, graph, shared)

        write = functools.partial(self._write, subgraph, list(shared.numbers), {})
        # A file for every shape that came by would push all else out of the cache. A decoder has only a few.
        if self._has_many_shapes and not (self._is_for_tokens and _DECODER_SHAPES * shared.nbytes < size_limit()):
            return in_temporary_folder(write, load)
        return from_cache_or_temporary(graph, self.settings.cache_dir, self._cache_key, write, load)

    @property
    def _cache_key(self) -> tuple[str, ...]:
        return "tflite", repr(self.device == "cpu" and self.in_float16)

    def _resizable(self, subgraph: Subgraph) -> Executable:
        interface = Interface.of(subgraph)

        def load(sizes: Mapping[str, int]) -> Executable:
            return from_cache_or_temporary(
                subgraph.graph,
                self.settings.cache_dir,
                self._cache_key,
                functools.partial(self._write, subgraph, [], sizes),
                lambda folder: Resizing(open_interpreter(folder / _MODEL, self._threads), self._threads, interface),
            )

        return LoadedAtFirstRun(interface, load)

    def _write(self, subgraph: Subgraph, first: list[Weight], sizes: Mapping[str, int], folder: Path) -> None:
        from ...formats.tflite import flatbuffer

        metadata = _ALLOWS_FLOAT16 if self.device == "cpu" and self.in_float16 else {}
        read = self._written.stored_bytes if self._written else Weight.stored_bytes
        flatbuffer.write_subgraph(subgraph, folder / _MODEL, first, metadata, sizes, read)

    def _load(self, path: Path, subgraph: Subgraph) -> Executable:
        given = self.settings.options
        if self.device == "cpu":
            return Interpreted(open_interpreter(path, self._threads), self._threads, subgraph.inputs, subgraph.outputs)
        if self.device == "npu" and "delegate" in given:
            return on_delegate(path, subgraph, self._threads, given)
        try:
            with without_chatter():
                return Accelerated(path, subgraph.graph, self.device, self.in_float16, given)
        except (OSError, RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT could not compile the graph: {error}") from error


def _usable_cores() -> int:
    """XNNPACK's threads wait for one another by spinning, so one too many for the cores slows them all."""
    import psutil

    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical
