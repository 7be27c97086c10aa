"""Serves every size of a graph's dynamic dimensions from one interpreter, and so from one copy of the weights.

A new shape only resizes the inputs. Sizes that operators need as operands, such as a reshape's, are fed as more inputs.
Such an operator runs outside XNNPACK, but it only moves data.
"""

import contextvars
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...formats.tflite.subgraph import Subgraph
from ...ir import dims
from ...ir.data_types import Array
from ...ir.dims import Shape
from ...runtime.buffer import Buffer
from ...runtime.executable import Executable, HostExecutable
from .interpreter import Interpreted


class Interface(NamedTuple):
    inputs: Mapping[str, Shape]
    outputs: Collection[str]
    fed_sizes: Sequence[tuple[Shape, Shape]]  # The shape and the formulas of each input after the graph's own.

    @classmethod
    def of(cls, subgraph: Subgraph) -> "Interface":
        fed = [(tensor.shape, tensor.formulas or ()) for tensor in subgraph.fed_sizes()]
        return cls({name: tensor.shape for name, tensor in subgraph.inputs.items()}, list(subgraph.outputs), fed)

    def sizes(self, inputs: Mapping[str, Array | Buffer]) -> dict[str, int]:
        return {size: inputs[name].shape[axis] for size, (name, axis) in dims.name_sources(self.inputs).items()}


class Resizing(Interpreted):
    def __init__(self, interpreter: Any, threads: int, interface: Interface) -> None:
        super().__init__(interpreter, threads, interface.inputs, interface.outputs)
        self._interface = interface
        self._size_inputs = [found["index"] for found in interpreter.get_input_details()[len(interface.inputs) :]]
        self._shapes: list[tuple[int, ...]] | None = None
        self._fed_sizes: list[Array] = []

    def _prepare(self, inputs: dict[str, Array]) -> None:
        if (shapes := [inputs[name].shape for name in self._inputs]) != self._shapes:
            self._shapes = None  # Until all has gone well.
            for index, shape in zip(self._inputs.values(), shapes):
                if shape:  # On Arm, resizing a scalar crashes.
                    self._interpreter.resize_tensor_input(index, shape)
            self._interpreter.allocate_tensors()
            sizes = self._interface.sizes(inputs)
            self._fed_sizes = [
                np.array([dims.evaluate(formula, sizes) for formula in formulas], np.int32).reshape(dims.numbers(shape))
                for shape, formulas in self._interface.fed_sizes
            ]
            self._shapes = shapes
        for index, array in zip(self._size_inputs, self._fed_sizes):
            self._interpreter.set_tensor(index, array)


class LoadedAtFirstRun(HostExecutable):
    """The file needs sizes at which the graph is valid, and only a run's inputs are sure to be such."""

    def __init__(self, interface: Interface, load: Callable[[Mapping[str, int]], Executable]) -> None:
        self._interface = interface
        self._load: Callable[[Mapping[str, int]], Executable] | None = load
        self._context = contextvars.copy_context()  # It has the model's name, for the cache.
        self._loaded: Executable
        self._lock = threading.Lock()

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return self._for(inputs).run(inputs)

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        self._for(inputs).dispatch(inputs, outputs)

    def _for(self, inputs: Mapping[str, Array | Buffer]) -> Executable:
        if self._load is not None:
            with self._lock:
                if self._load is not None:
                    self._loaded = self._context.run(self._load, self._interface.sizes(inputs))
                    self._load = None
        return self._loaded
