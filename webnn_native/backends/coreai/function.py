"""Runs an asset's function, and keeps its state with the runtime between runs."""

import functools
import threading
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import OperationError
from ...formats.coreai.asset import FUNCTION
from ...formats.coreai.library import runtime
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph, Origin
from ...runtime.buffer import Buffer, Device
from ...runtime.executable import Buffers, Executable, SelfPlacing
from ..logs import without_chatter_on_the_descriptor
from .waiting import awaited


@dataclass
class _State:
    array: Any  # An `NDArray`.


class _StateMemory(Device):
    """The runtime's memory for tensors of one type, which it may hold in a narrower one."""

    def __init__(self, declared: str, held: str) -> None:
        self._declared, self._held = declared, held

    def upload(self, array: Array, handle: _State | None) -> _State:
        handle = handle or _State(None)
        handle.array = runtime.NDArray(array.astype(self._held, copy=False))
        return handle

    def download(self, handle: _State) -> Array:
        return np.array(handle.array.numpy(), self._declared, order="C")


# A cache passes between the executables of one model, and moves unless they have the same device.
_state_memory = functools.cache(_StateMemory)


class Function(SelfPlacing):
    """`graph` and `states` have the function's names, and `names` gives the caller's for each."""

    def __init__(
        self,
        path: Path,
        options: Any,
        graph: Graph,
        names: Mapping[str, str],
        states: Mapping[str, str],
        in_float16: Container[Origin],
        device: str,
    ) -> None:
        self._model = awaited(lambda: runtime.AIModel.load(path, options))
        with without_chatter_on_the_descriptor():
            self._function = self._model.load_function(FUNCTION)
        self._lock = threading.Lock()
        self._inputs = {own: names[own] for own in graph.inputs if own not in states.values()}
        self._outputs = {own: names[own] for own in graph.outputs if own not in states}
        self._states = {
            names[output]: (own, _state_memory(STORAGE[graph.inputs[own].data_type].name, self._held_type(own)))
            for output, own in states.items()
        }
        self.output_names = [names[own] for own in graph.outputs]
        self.in_place = {names[output]: names[own] for output, own in states.items()}
        self.in_float16 = in_float16
        # Another compute unit is only a preference, and the runtime does not tell what it made of that.
        self.devices = {node.origin: device for node in graph.nodes if device == "cpu"}
        self.held_bytes = sum(file.stat().st_size for file in path.rglob("*"))

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return Executable.run(self, inputs)

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        writable, handles = self.writable(inputs, outputs), dict[str, _State]()
        for name, (_, memory) in self._states.items():
            past = inputs[self.in_place[name]]
            handles[name] = (past if writable.get(name) is past else Buffer(past.read())).on(memory)
        given = {own: runtime.NDArray(inputs[name].on_host()) for own, name in self._inputs.items()}
        state = {own: handles[name].array for name, (own, _) in self._states.items()}
        try:
            with self._lock:
                results = awaited(lambda: self._function(given, state))
        except RuntimeError as error:
            raise OperationError(f"Core AI failed to run the graph: {error}") from error
        # One result may be a view of another, of a weight or of the state.
        arrays = {name: np.array(results[own].numpy(), order="C") for own, name in self._outputs.items()}
        for name, buffer in outputs.items():
            if name in handles:
                buffer.hold_on(self._states[name][1], handles[name], tuple(handles[name].array.shape))
            else:
                buffer.hold(arrays[name])

    def _held_type(self, state: str) -> str:
        return self._function.desc.state_descriptor(state).dtype
