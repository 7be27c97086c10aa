"""I/O binding and `OrtValue`s. What is bound by its address must be in the host's memory."""

import ctypes
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..backends.onnxruntime.session import import_runtime
from ..errors import NotSupportedError
from ..ir.data_types import Array


class HostValue:
    """Stands for an `OrtValue` where ONNX Runtime is not installed."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def device_name(self) -> str:
        return "cpu"

    def update_inplace(self, array: Array) -> None:
        np.copyto(self._array, array)


def is_ort_value(value: Any) -> bool:
    return hasattr(value, "device_name") and hasattr(value, "numpy")


def ort_value(array: Array) -> Any:
    try:
        runtime = import_runtime()
    except ImportError:
        return HostValue(array)
    # One that only borrowed the array would let its `numpy()` outlive the memory.
    value = runtime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), array.dtype.type)
    if array.size:
        value.update_inplace(array)
    return value


class IOBinding:
    """As ONNX Runtime's, from `InferenceSession.io_binding`. Inputs are read when it runs, not when they are bound."""

    def __init__(self, input_names: Collection[str]) -> None:
        self._input_names = input_names
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Any] = {}  # An OrtValue, or None for an output that gets new memory.
        self._results: dict[str, Array] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(name, device_type)
        self.bind_cpu_input(name, _at_address(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"cannot bind {name!r}: the model's inputs are {list(self._input_names)}")
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(name, device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, None)
        elif element_type is None or shape is None:
            raise ValueError(f"binding {name!r} to memory of your own needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, HostValue(_at_address(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._targets[name] = ortvalue
        self._results.pop(name, None)

    def get_outputs(self) -> list[Any]:
        """In the order in which they were bound."""
        return [
            value if is_ort_value(value) and not isinstance(value, HostValue) else ort_value(_as_array(value))
            for value in self._outputs()
        ]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [_as_array(value).copy() for value in self._outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: a run ends before `run_with_iobinding` returns."""

    synchronize_outputs = synchronize_inputs

    def _outputs(self) -> list[Any]:
        found = (self._results.get(name, target) for name, target in self._targets.items())
        return [value for value in found if value is not None]

    def _deliver(self, results: Mapping[str, Array]) -> None:
        bound = {name: target for name, target in self._targets.items() if target is not None}
        for name, target in bound.items():
            room, result = target.numpy(), results[name]
            if (room.dtype, room.shape) != (result.dtype, result.shape):
                raise RuntimeError(
                    f"output {name!r} is {result.dtype} {list(result.shape)}, "
                    f"but is bound to {room.dtype} {list(room.shape)}"
                )
        for name, target in bound.items():
            target.update_inplace(results[name])
        self._results = {name: result for name, result in results.items() if name not in bound}


def _as_array(value: Any) -> Array:
    return value.numpy() if is_ort_value(value) else value


def _check_device(name: str, device_type: str) -> None:
    if device_type != "cpu":
        raise NotSupportedError(f"cannot bind {name!r} to memory on {device_type!r}; bind it on the 'cpu'")


def _at_address(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """`element_type` is NumPy's type, or ONNX's number for it."""
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        element_type = tensor_dtype_to_np_dtype(element_type)
    size = math.prod(shape) * np.dtype(element_type).itemsize
    if size and not address:
        raise ValueError("buffer_ptr is a null pointer")
    memory = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, element_type).reshape(shape)
