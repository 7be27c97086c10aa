"""The `coreml` backend."""

import copy
import functools
import platform
import shutil
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import platformdirs

from ...cache.folders import from_cache_or_temporary
from ...errors import OperationError
from ...formats.mil import package
from ...formats.mil.flexible import Ranged
from ...formats.mil.library import coremltools, why_unusable
from ...formats.mil.table import CORE_ML_TARGET, core_ml_target
from ...ir.fingerprint import fingerprint
from ...ir.graph import Graph, Origin
from ...machine import macos_release
from ...passes.legalize.state import states_of
from ...passes.optimize.dead_code import prune
from ...passes.optimize.precision.half_operators import computed_in_float16
from ...runtime.executable import Executable
from ..base import DEVICES, Backend, Settings
from .dynamic import InFunctions, InRanges
from .predictor import Predictor, devices_present

_OLDEST_MACOS = 14
_MACOS_WITH_STATES = 15  # And with weights in blocks, and several functions.
_COMPUTE_UNITS = {"cpu": "CPU_ONLY", "gpu": "CPU_AND_GPU", "npu": "CPU_AND_NE"}
_HARDWARE = {"gpu": "GPU", "npu": "Neural Engine"}


class _CompilerError(Exception):
    """Not yet an `OperationError`, for which the cache would take the blame, and compile again."""


class CoreMLBackend(Backend):
    name = "coreml"
    target = CORE_ML_TARGET
    takes_dynamic_dimensions = True
    takes_empty_operands = False
    float16_devices = DEVICES
    proven = False

    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(device, settings)
        self._is_recent = recent = macos_release() >= _MACOS_WITH_STATES
        self._for_neural_engine = device == "npu" and self.in_float16
        self._expected: Sequence[Mapping[str, int]] = ()
        self.takes_dynamic_dimensions = recent or device != "npu"  # The hint that it needs comes with macOS 15.
        self.target = core_ml_target(
            blocks=recent,
            states=recent and self.in_float16,
            half=self.in_float16,
            neural_engine=self._for_neural_engine,
        )
        if not recent and self.precision == "int4":  # They would take 8 bits all the same, and be scaled at every run.
            self.precision = "int8"

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        if macos_release() < _OLDEST_MACOS:
            release = platform.mac_ver()[0]
            needs = f"it needs macOS {_OLDEST_MACOS} or later" + (f", and this is {release}" if release else "")
            return f'{needs}; graph.export("model.mlpackage") writes a Core ML model on Linux too'
        if reason := why_unusable():
            return reason
        try:
            present = device == "cpu" or device in devices_present()
        except (AttributeError, RuntimeError) as error:  # The first, if coremltools could not load its native part.
            return f"coremltools cannot reach Core ML: {error}"
        return None if present else f"Core ML finds no {_HARDWARE[device]}"

    def expecting(self, sizes: Sequence[Mapping[str, int]]) -> Self:
        expecting = copy.copy(self)
        expecting._expected, expecting.takes_dynamic_dimensions = sizes, self._is_recent
        return expecting

    def compile(self, graph: Graph) -> Executable:
        is_dynamic, pruned = bool(graph.dimension_names()), prune(graph)
        # An input that nothing reads may still tell a dimension's size.
        graph = Graph(graph.inputs, pruned.nodes, pruned.outputs) if is_dynamic else pruned
        halved = computed_in_float16(graph, keep_widened=self.device != "npu") if self.in_float16 else set()
        load = functools.partial(self._load, halved)
        if not is_dynamic:
            return load([graph], None)[0]
        package.check_dynamic_dimensions(graph)
        return InFunctions(graph, halved, load, self._expected) if self._expected else InRanges(graph, halved, load)

    def _load(self, halved: set[Origin], graphs: Sequence[Graph], ranges: Ranged | None) -> list[Predictor]:
        ct, graph = coremltools(), graphs[0]
        options: dict[str, Any] = {"compute_units": ct.ComputeUnit[_COMPUTE_UNITS[self.device]]}
        if ranges and self.device == "npu":  # Without it, the Neural Engine runs only a range's default.
            options["optimization_hints"] = {"reshapeFrequency": ct.ReshapeFrequency.Infrequent}
        form = package.Form(halved, self._for_neural_engine, ranges, states={} if ranges else _states(graph, halved))

        def write(folder: Path) -> None:
            # Core ML compiles into the user's temporary folder under the package's name, which other threads and
            # processes must not have.
            source = folder / f"{uuid.uuid4().hex}.mlpackage"
            package.write(graphs, source, form)
            try:
                ct.models.utils.compile_model(str(source), str(folder / "model.mlmodelc"))
            except RuntimeError as error:
                raise _CompilerError(error) from error
            shutil.rmtree(source)

        def load(folder: Path) -> Predictor:
            return Predictor(folder / "model.mlmodelc", graph, form, options)

        # Precision goes by the user's operators, which the graph's own digest knows nothing of.
        precisions = "".join("h" if node.origin in halved else "f" for each in graphs for node in each.nodes)
        # Any default will do for a range, so that is left out.
        rest = repr((form.neural_engine, ranges and sorted(ranges.bounds.items()), [*map(fingerprint, graphs[1:])]))
        key = (self.name, ct.__version__, platform.mac_ver()[0], precisions, rest)
        # macOS keeps what it makes for the GPU and the Neural Engine by the model's path, with no limit. A new path
        # for each build would fill the disk, so there is a cache here even when the context has none.
        cache_dir = self.settings.cache_dir or platformdirs.user_cache_path("webnn-native", appauthor=False)
        try:
            first = from_cache_or_temporary(graph, cache_dir, key, write, load, needs_files=True)
        except _CompilerError as error:
            raise OperationError(f"Core ML could not compile the graph: {error}") from error
        return [first, *(first.sibling(graph, package.function_name(i)) for i, graph in enumerate(graphs) if i)]


def _states(graph: Graph, halved: set[Origin]) -> dict[str, str]:
    """Core ML's are float16, and a function needs an output besides."""
    in_float16 = {node.outputs[0] for node in graph.nodes if node.origin in halved or node.data_type == "float16"}
    states = {output: name for output, name in states_of(graph).items() if graph.outputs[output] in in_float16}
    return states if len(states) < len(graph.outputs) else {}
