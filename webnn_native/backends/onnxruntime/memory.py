"""Tensors in a provider's own memory."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.data_types import Array
from ...runtime.buffer import Device
from ..access import Access
from ..base import Settings
from .session import Prepared, Session, session_options

_serials = itertools.count()


class DeviceValue:
    """An `OrtValue`, with the session whose allocator it came from, which has to outlive it."""

    def __init__(self, value: Any, data_type: str, maker: object, access: Access) -> None:
        self._access = access
        self.value, self.data_type, self._maker = value, data_type, maker
        self.serial = next(_serials)  # Unlike its address, never that of an earlier one.

    def __del__(self) -> None:
        self._access.release(self)


class ProviderMemory(Device):
    """Copies through a session with no nodes, whose output is its input, bound on the other side.

    `OrtValue.ortvalue_from_numpy` and `.numpy()` would not do: they open DirectML's first adapter whichever the
    session has, and some releases lack them for plug-ins.
    """

    def __init__(self, place: tuple[str, int], start: Callable[[Prepared], Session], access: Access) -> None:
        self._access = access
        self.place, self._start = place, start
        self._carriers: dict[str, Session] = {}

    def upload(self, array: Array, handle: DeviceValue | None) -> DeviceValue:
        with self._access():
            binding = self._carrier(array.dtype.name).new_binding(self.place)
            made = binding.run({"x": array}, {"x": handle.value} if handle else {})
            return handle or DeviceValue(made["x"], array.dtype.name, self, self._access)

    def zeros(self, shape: tuple[int, ...], data_type: str) -> DeviceValue:
        return self.upload(np.zeros(shape, data_type), None)

    def download(self, handle: DeviceValue) -> Array:
        with self._access():
            return self._carrier(handle.data_type).new_binding().run({"x": handle.value}, {})["x"].numpy()

    def _carrier(self, data_type: str) -> Session:
        if data_type not in self._carriers:
            prepared = Prepared(_model_without_nodes(data_type), session_options(Settings(threads=1)), {"x": "x"}, None)
            self._carriers.setdefault(data_type, self._start(prepared))
        return self._carriers[data_type]

    def __del__(self) -> None:
        self._access.release(self)


def _model_without_nodes(data_type: str) -> bytes:
    from onnx import helper

    from ...formats.onnx.emitter import ELEMENT_TYPES
    from ...formats.onnx.lowerings import OPSET

    of_any_shape = [helper.make_tensor_value_info("x", ELEMENT_TYPES[data_type], None)]
    graph = helper.make_graph([], "carrier", of_any_shape, of_any_shape)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)]).SerializeToString()
