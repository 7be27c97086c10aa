"""Runs a model that Core ML has compiled."""

import copy
import functools
import importlib
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import OperationError
from ...formats.mil.features import features_of
from ...formats.mil.library import coremltools
from ...formats.mil.package import Form, function_name, node_named
from ...ir import dims
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph, Origin
from ...passes.specialize import with_sizes
from ...runtime.executable import Buffers, Executable, SelfPlacing
from .feeds import lasting_zeros
from .state import StateMemory

_DEVICES = {"MLCPUComputeDevice": "cpu", "MLGPUComputeDevice": "gpu", "MLNeuralEngineComputeDevice": "npu"}


def devices_present() -> set[str | None]:
    found = importlib.import_module("coremltools.models.compute_device").MLComputeDevice.get_all_compute_devices()
    return {_DEVICES.get(type(device).__name__) for device in found}


class Predictor(SelfPlacing):
    """`compiled` is the `.mlmodelc` that has `graph`. It has to stay, since Core ML reads the weights from it."""

    _first: "Predictor"

    def __init__(self, compiled: Path, graph: Graph, form: Form, options: Mapping[str, Any]) -> None:
        self._compiled, self._options, self._function = compiled, options, function_name(0)
        self.in_float16, self.in_place = form.in_float16, form.states
        self._lock = threading.Lock()  # A model takes one prediction at a time.
        self._take(graph)
        self._model = self._loaded()
        self._state_memory = StateMemory(self._model)
        self.held_bytes = sum(file.stat().st_size for file in compiled.rglob("*"))

    def sibling(self, graph: Graph, function: str) -> "Predictor":
        """Another function of the same model, with the same states. It is loaded at its first run."""
        other = copy.copy(self)
        other._options, other._function, other._model = {**self._options, "function_name": function}, function, None
        other._first = self  # Whose life keeps the files.
        other._take(graph)
        return other

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return Executable.run(self, inputs) if self.in_place else self._predict(inputs, None)

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        if not self.in_place:
            return super().dispatch(inputs, outputs)
        names = {output: self._features.inputs[name].name for output, name in self.in_place.items()}
        pasts = {names[output]: inputs[name] for output, name in self.in_place.items()}
        types = {names[output]: self._graph.outputs[output].data_type for output in names}
        writable = self.writable(inputs, outputs)
        parts = self._state_memory.parts(pasts, types, all(writable.get(o) is pasts[names[o]] for o in names))
        given = {name: inputs[name].on_host() for name in self._fed}
        results = self._predict(given, next(iter(parts.values())).state)
        for name, buffer in outputs.items():
            if name in names:
                buffer.hold_on(self._state_memory, parts[names[name]], self._graph.outputs[name].sizes)
            else:
                buffer.hold(results[name])

    def _take(self, graph: Graph) -> None:
        self._graph, self._features, self.output_names = graph, features_of(graph), graph.outputs.keys()
        self._fed = {name: f for name, f in self._features.inputs.items() if name not in self.in_place.values()}
        self._sources = dims.name_sources({name: value.shape for name, value in graph.inputs.items()})
        placeholder = self._features.placeholder
        self._feeds = {placeholder.name: lasting_zeros((1,), "float32")} if placeholder else {}

    def _loaded(self) -> Any:
        try:
            return coremltools().models.CompiledMLModel(str(self._compiled), **self._options)
        except RuntimeError as error:
            raise OperationError(f"Core ML could not load the graph: {error}") from error

    def _predict(self, inputs: Mapping[str, Array], state: Any) -> dict[str, Array]:
        sizes = {size: inputs[name].shape[axis] for size, (name, axis) in self._sources.items()}
        with self._lock:
            self._model = self._model or self._loaded()
            for name, feature in self._fed.items():
                shape, feed = with_sizes(feature.shape, sizes), self._feeds.get(feature.name)
                if feed is None or feed.shape != shape:
                    # `predict` takes float16 as float32, and would make a temporary array of it.
                    data_type = "int32" if feature.data_type == "int32" else "float32"
                    self._feeds[feature.name] = feed = lasting_zeros(shape, data_type)
                feed[...] = inputs[name].reshape(shape)
            try:
                results = self._model.predict(self._feeds, state)
            except RuntimeError as error:
                raise OperationError(f"Core ML failed to run the graph: {error}") from error
        return {name: self._output(results, name, sizes) for name in self._graph.outputs if name not in self.in_place}

    def _output(self, results: dict[str, Array], name: str, sizes: Mapping[str, int]) -> Array:
        value = self._graph.outputs[name]
        if value.weight is not None:  # On its way through Core ML it could be rounded.
            return value.weight.array().copy()
        # Results are copies, but float16 comes as float32, and rows may be padded.
        result = results[self._features.outputs[name].name]
        return np.ascontiguousarray(result, STORAGE[value.data_type]).reshape(with_sizes(value.shape, sizes))

    @functools.cached_property
    def devices(self) -> Mapping[Origin, str]:  # type: ignore[override]
        """For each operator, the device that has most of its estimated cost.

        Loading the plan is slow and holds the GIL, so it waits until someone asks.
        """
        plans = importlib.import_module("coremltools.models.compute_plan").MLComputePlan
        try:
            plan = plans.load_from_path(str(self._compiled), self._options["compute_units"])
        except (RuntimeError, ValueError):  # Before macOS 14.4 there are no plans, and the cache may have been cleared.
            return {}
        makers = {value: node for node in self._graph.nodes for value in node.outputs}
        named = {self._features.outputs[name].name: makers.get(value) for name, value in self._graph.outputs.items()}
        costs: dict[Origin, Counter[str]] = {}
        for operation in plan.model_structure.program.functions[self._function].block.operations:
            name = operation.outputs[0].name
            node = named.get(name) or node_named(name, self._graph, self._features)
            usage = plan.get_compute_device_usage_for_mlprogram_operation(operation)
            if node and usage and (device := _DEVICES.get(type(usage.preferred_compute_device).__name__)):
                cost = plan.get_estimated_cost_for_mlprogram_operation(operation)
                costs.setdefault(node.origin, Counter())[device] += cost.weight if cost else 0
        return {origin: by_device.most_common(1)[0][0] for origin, by_device in costs.items()}
