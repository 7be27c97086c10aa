"""Checks and converts the integers that go into and come out of a runtime that lacks some of them."""

import threading
import warnings
from collections.abc import Callable, Container, Mapping

import numpy as np

from ..errors import FallbackWarning
from ..ir import arrays
from ..ir.data_types import Array
from ..ir.graph import Graph
from .buffer import Buffer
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
        self.held_bytes = executable.held_bytes

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        results = self._executable.run(inputs | {name: self._narrow(name, inputs[name]) for name in self._saturates})
        return results | {name: self._widen(name, results[name]) for name in self._output_types}

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        """Only the tensors that are converted cross to the host."""
        narrowed = {name: Buffer(self._narrow(name, inputs[name].on_host())) for name in self._saturates}
        results = {name: Buffer() for name in self._output_types}
        self._executable.dispatch({**inputs, **narrowed}, {**outputs, **results})
        for name, result in results.items():
            outputs[name].hold(self._widen(name, result.on_host()))

    def _narrow(self, name: str, array: Array) -> Array:
        return arrays.saturate(array) if self._saturates[name] else arrays.convert(array, "int32", f"input {name!r}")

    def _widen(self, name: str, array: Array) -> Array:
        return arrays.convert(array, self._output_types[name], f"output {name!r}")


class Limiting(Executable):
    """For an executable that is exact only while some inputs keep to a largest magnitude.

    A run that passes one goes to what `fall_back` compiles. Without that it is an `OverflowError`.
    """

    def __init__(
        self, executable: Executable, limits: Mapping[str, int], where: str, fall_back: Callable[[], Executable] | None
    ) -> None:
        self._executable, self._limits, self._where, self._fall_back = executable, limits, where, fall_back
        self._fallback: Executable | None = None
        self._lock = threading.Lock()
        self.held_bytes = executable.held_bytes

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        if (excess := self._excess(inputs)) is None:
            return self._executable.run(inputs)
        if self._fall_back is None:
            raise OverflowError(excess)
        with self._lock:
            if self._fallback is None:
                self._fallback = self._fall_back()
                warnings.warn(f"falling back to the CPU in runs like this one: {excess}", FallbackWarning, stacklevel=1)
        return self._fallback.run(inputs)

    def _excess(self, inputs: dict[str, Array]) -> str | None:
        for name, limit in self._limits.items():
            array = inputs[name]
            if int(array.min(initial=0)) < -limit or int(array.max(initial=0)) > limit:
                index = np.argwhere((array < -limit) | (array > limit))[0].tolist()
                return (
                    f"input {name!r} has the value {array[tuple(index)]} at index {index}, and {self._where} "
                    f"computes this graph exactly only from {-limit} to {limit}"
                )
        return None
