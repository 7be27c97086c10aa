"""Runs a model that Core ML has compiled."""

import functools
import importlib
import threading
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import OperationError
from ...formats.mil.features import features_of
from ...formats.mil.library import coremltools
from ...formats.mil.package import node_named
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph, Origin
from ...runtime.executable import SelfPlacing
from .feeds import lasting_zeros

_DEVICES = {"MLCPUComputeDevice": "cpu", "MLGPUComputeDevice": "gpu", "MLNeuralEngineComputeDevice": "npu"}


def devices_present() -> set[str | None]:
    found = importlib.import_module("coremltools.models.compute_device").MLComputeDevice.get_all_compute_devices()
    return {_DEVICES.get(type(device).__name__) for device in found}


class Predictor(SelfPlacing):
    """`compiled` is the `.mlmodelc` of `graph`. It has to stay, since Core ML reads the weights from it."""

    def __init__(self, compiled: Path, graph: Graph, compute_units: Any, in_float16: Container[Origin]) -> None:
        self._compiled, self._compute_units = compiled, compute_units
        self._graph, self._features, self.in_float16 = graph, features_of(graph), in_float16
        self._lock = threading.Lock()  # A model takes one prediction at a time.
        try:
            self._model = coremltools().models.CompiledMLModel(str(compiled), compute_units)
        except RuntimeError as error:
            raise OperationError(f"Core ML could not load the graph: {error}") from error
        # `predict` takes float16 as float32, and would make a temporary array of it.
        self._feeds = {
            feature.name: lasting_zeros(feature.shape, "int32" if feature.data_type == "int32" else "float32")
            for feature in filter(None, (*self._features.inputs.values(), self._features.placeholder))
        }
        self.held_bytes = sum(file.stat().st_size for file in compiled.rglob("*"))

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            with self._lock:
                for name, feature in self._features.inputs.items():
                    self._feeds[feature.name][...] = inputs[name].reshape(feature.shape)
                results = self._model.predict(self._feeds)
        except RuntimeError as error:
            raise OperationError(f"Core ML failed to run the graph: {error}") from error
        return {name: self._output(results, name) for name in self._graph.outputs}

    def _output(self, results: dict[str, Array], name: str) -> Array:
        value = self._graph.outputs[name]
        if value.weight is not None:  # On its way through Core ML it could be rounded.
            return value.weight.array().copy()
        # Results are copies, but float16 comes as float32, and rows may be padded.
        result = results[self._features.outputs[name].name]
        return np.ascontiguousarray(result, STORAGE[value.data_type]).reshape(value.sizes)

    @functools.cached_property
    def devices(self) -> Mapping[Origin, str]:  # type: ignore[override]
        """For each operator, the device that has most of its estimated cost.

        Loading the plan is slow and holds the GIL, so it waits until someone asks.
        """
        plans = importlib.import_module("coremltools.models.compute_plan").MLComputePlan
        try:
            plan = plans.load_from_path(str(self._compiled), self._compute_units)
        except (RuntimeError, ValueError):  # Before macOS 14.4 there are no plans, and the cache may have been cleared.
            return {}
        makers = {value: node for node in self._graph.nodes for value in node.outputs}
        named = {self._features.outputs[name].name: makers.get(value) for name, value in self._graph.outputs.items()}
        costs: dict[Origin, Counter[str]] = {}
        for operation in plan.model_structure.program.functions["main"].block.operations:
            name = operation.outputs[0].name
            node = named.get(name) or node_named(name, self._graph, self._features)
            usage = plan.get_compute_device_usage_for_mlprogram_operation(operation)
            if node and usage and (device := _DEVICES.get(type(usage.preferred_compute_device).__name__)):
                cost = plan.get_estimated_cost_for_mlprogram_operation(operation)
                costs.setdefault(node.origin, Counter())[device] += cost.weight if cost else 0
        return {origin: by_device.most_common(1)[0][0] for origin, by_device in costs.items()}
