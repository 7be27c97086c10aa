"""Buffers that stay in a model's `MLState` between predictions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...ir.data_types import STORAGE, Array
from ...runtime.buffer import Buffer, Device
from .feeds import lasting_zeros


class _Part(NamedTuple):
    state: Any  # An `MLState`, which has all the states of its model.
    name: str
    data_type: str


class StateMemory(Device):
    """That of one compiled model. Its functions share it."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def upload(self, array: Array, handle: _Part) -> _Part:
        given = lasting_zeros(array.shape, "float32")
        given[...] = array
        handle.state.write_state(handle.name, given)
        return handle

    def download(self, handle: _Part) -> Array:
        return np.array(handle.state.read_state(handle.name), STORAGE[handle.data_type], order="C")

    def parts(self, buffers: Mapping[str, Buffer], types: Mapping[str, str], are_donated: bool) -> dict[str, _Part]:
        """One state with the contents of these buffers, by its names. It is their own if they may be overwritten."""
        held = {name: buffer.on(self) for name, buffer in buffers.items() if buffer.device is self}
        is_whole = len(held) == len(buffers) and len({id(part.state) for part in held.values()}) == 1
        if are_donated and is_whole and all(part.name == name for name, part in held.items()):
            return held
        state = self._model.make_state()
        return {name: self.upload(buffer.read(), _Part(state, name, types[name])) for name, buffer in buffers.items()}
