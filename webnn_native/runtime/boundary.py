"""Converts the inputs and outputs of a graph that was narrowed to int32."""

from collections.abc import Container

from ..ir import arrays
from ..ir.data_types import Array
from ..ir.graph import Graph
from .executable import Executable


def converting(executable: Executable, declared: Graph, narrowed: Graph, saturating: Container[str]) -> Executable:
    """`executable` runs `narrowed`. The result takes and gives the types of `declared`."""
    inputs = {
        name: name in saturating
        for name, value in declared.inputs.items()
        if value.data_type != narrowed.inputs[name].data_type
    }
    outputs = {
        name: value.data_type
        for name, value in declared.outputs.items()
        if value.data_type != narrowed.outputs[name].data_type
    }
    return _Converting(executable, inputs, outputs) if inputs or outputs else executable


class _Converting(Executable):
    def __init__(self, executable: Executable, saturates: dict[str, bool], output_types: dict[str, str]) -> None:
        self._executable, self._saturates, self._output_types = executable, saturates, output_types

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        narrowed = {
            name: arrays.saturate(inputs[name])
            if saturates
            else arrays.convert(inputs[name], "int32", f"input {name!r}")
            for name, saturates in self._saturates.items()
        }
        results = self._executable.run(inputs | narrowed)
        for name, data_type in self._output_types.items():
            results[name] = arrays.convert(results[name], data_type, f"output {name!r}")
        return results
