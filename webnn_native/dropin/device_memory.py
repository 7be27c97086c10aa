"""Memory on a GPU that a client binds by its address, as Optimum does on CUDA. ONNX Runtime copies it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.onnxruntime.session import import_runtime
from ..errors import NotSupportedError
from ..importers.onnx.header import tensor_type_proto
from ..ir.data_types import Array
from . import probes
from .values import HostValue, element_number, ort_value

_PROVIDERS = {"cann": "CANNExecutionProvider", "cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


class DeviceValue(HostValue):
    def __init__(self, device_type: str, device_id: int, dtype: np.dtype[Any], shape: Sequence[int], address: int):
        self._device, self._dtype, self._shape = (device_type, device_id), dtype, list(shape)
        self._copier = _copier(provider_of(device_type), device_id, element_number(dtype))
        self._place = device_type, device_id, element_number(dtype), self._shape, address

    def numpy(self) -> Array:
        array = np.empty(self._shape, self._dtype)
        self._copy(self._place, self._place_of(array))
        return array

    def update_inplace(self, array: Array) -> None:
        self._copy(self._place_of(array), self._place)

    def for_client(self) -> Any:
        """A copy: Python cannot make an `OrtValue` over a device's address."""
        return ort_value(self.numpy(), *self._device)

    def shape(self) -> list[int]:
        return list(self._shape)

    @property
    def _content(self) -> Array:
        """Enough to tell the type by, with no copy from the device."""
        return np.empty(0, self._dtype)

    def device_name(self) -> str:
        return self._device[0]

    def _place_of(self, array: Array) -> tuple[Any, ...]:
        return "cpu", 0, *self._place[2:4], array.ctypes.data

    def _copy(self, source: tuple[Any, ...], target: tuple[Any, ...]) -> None:
        if 0 not in self._shape:
            binding = self._copier.io_binding()
            binding.bind_input("x", *source)
            binding.bind_output("x", *target)
            binding.synchronize_inputs()
            self._copier.run_with_iobinding(binding)
            binding.synchronize_outputs()


def provider_of(device_type: str) -> str:
    """The one that can reach such memory. Raises `NotSupportedError` if it is not installed."""
    try:
        available = import_runtime().get_available_providers()
    except ImportError:
        available = []
    if (provider := _PROVIDERS.get(device_type)) not in available:
        raise NotSupportedError(f"no installed ONNX Runtime reaches memory on {device_type!r}; bind it on the 'cpu'")
    return str(provider)


@functools.cache
def _copier(provider: str, device_id: int, element_type: int) -> Any:
    types = {"x": tensor_type_proto(element_type)}
    return probes.passing_session(types, providers=[(provider, {"device_id": device_id})])
