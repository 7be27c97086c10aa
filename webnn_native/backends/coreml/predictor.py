"""Runs a model that Core ML has compiled."""

import importlib
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import OperationError
from ...formats.mil.features import features_of
from ...formats.mil.library import coremltools
from ...formats.mil.package import computed_in_float16, node_named
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph, Origin
from ...runtime.executable import SelfPlacing

_DEVICES = {"MLCPUComputeDevice": "cpu", "MLGPUComputeDevice": "gpu", "MLNeuralEngineComputeDevice": "npu"}


def devices_present() -> set[str | None]:
    found = importlib.import_module("coremltools.models.compute_device").MLComputeDevice.get_all_compute_devices()
    return {_DEVICES.get(type(device).__name__) for device in found}


class Predictor(SelfPlacing):
    """`compiled` is the `.mlmodelc` of `graph`. It has to stay, since Core ML reads the weights from it."""

    def __init__(self, compiled: Path, graph: Graph, compute_units: Any, half: bool) -> None:
        self._graph, self._features = graph, features_of(graph)
        self._lock = threading.Lock()  # A model takes one prediction at a time.
        try:
            self._model = coremltools().models.CompiledMLModel(str(compiled), compute_units)
        except RuntimeError as error:
            raise OperationError(f"Core ML could not load the graph: {error}") from error
        self.in_float16 = computed_in_float16(graph) if half else set()
        self.devices = self._read_plan(compiled, compute_units)

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        # `predict` asks for writable memory, though it only reads, and takes float16 as float32.
        feeds = {
            feature.name: np.require(
                inputs[name], "int32" if feature.data_type == "int32" else "float32", ("C", "A", "W")
            ).reshape(feature.shape)
            for name, feature in self._features.inputs.items()
        }
        if (placeholder := self._features.placeholder) is not None:
            feeds[placeholder.name] = np.zeros(placeholder.shape, placeholder.data_type)
        try:
            with self._lock:
                results = self._model.predict(feeds)
        except RuntimeError as error:
            raise OperationError(f"Core ML failed to run the graph: {error}") from error
        # Results are copies, but float16 comes as float32, and rows may be padded.
        return {
            name: np.ascontiguousarray(results[self._features.outputs[name].name], STORAGE[value.data_type]).reshape(
                value.sizes
            )
            for name, value in self._graph.outputs.items()
        }

    def _read_plan(self, compiled: Path, compute_units: Any) -> dict[Origin, str]:
        """For each operator, the device that has most of its estimated cost."""
        plans = importlib.import_module("coremltools.models.compute_plan").MLComputePlan
        try:
            plan = plans.load_from_path(str(compiled), compute_units)
        except (RuntimeError, ValueError):  # Before macOS 14.4 there are no plans.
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
