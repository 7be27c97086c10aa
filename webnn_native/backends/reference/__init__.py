"""The reference backend: NumPy on the graph as it was built."""

import numpy as np

from ... import kernels
from ...ir.data_types import Array
from ...ir.graph import Graph, Node, Value
from ...runtime.executable import Executable, HostExecutable
from ..base import Backend, Settings


class ReferenceBackend(Backend):
    name = "reference"
    target = None
    float16_devices = ("cpu",)

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        return None if device == "cpu" else "it runs only on the CPU"

    def compile(self, graph: Graph) -> Executable:
        return Interpreter(graph, rounds_to_half=self.in_float16)


class Interpreter(HostExecutable):
    def __init__(self, graph: Graph, rounds_to_half: bool) -> None:
        self._graph = graph
        self._rounds_to_half = rounds_to_half
        self._last_reader = {value: node for node in graph.nodes for value in node.inputs}
        for value in graph.outputs.values():
            self._last_reader.pop(value, None)

    def evaluate(self, node: Node, inputs: list[Array]) -> list[Array]:
        return kernels.evaluate(node, inputs)

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        arrays = {value: inputs[name] for name, value in self._graph.inputs.items()}

        def read(value: Value) -> Array:
            return arrays[value] if value.weight is None else value.weight.array()

        for node in self._graph.nodes:
            results = self.evaluate(node, [read(value) for value in node.inputs])
            arrays.update(zip(node.outputs, map(_through_half, results) if self._rounds_to_half else results))
            for value in node.inputs:
                if self._last_reader.get(value) is node:
                    arrays.pop(value, None)
        # A result may be a view of an input, a weight or another result.
        return {name: np.array(read(value), order="C") for name, value in self._graph.outputs.items()}


def _through_half(array: Array) -> Array:
    if array.dtype != np.float32:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float16).astype(np.float32)
