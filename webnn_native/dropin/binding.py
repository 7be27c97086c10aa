"""I/O binding."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..backends.onnxruntime.session import import_runtime
from ..ir.data_types import Array
from .device_memory import DeviceValue, provider_of
from .grafts import divert, grafted
from .values import HostValue, at_address, content_of, dtype_of, is_ort_value, ort_value, write_into


class IOBinding:
    """As ONNX Runtime's. Inputs are read when it runs, not when they are bound."""

    def __init__(self, session: Any) -> None:
        self._input_names = [arg.name for arg in (*session._inputs_meta, *session._overridable_initializers)]
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Any] = {}  # An OrtValue, or the device of an output that gets new memory.
        self._results: dict[str, Any] = {}  # Of the latter, each made an OrtValue when one is first asked for.

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, _value_at(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"cannot bind {name!r}: the model's inputs are {self._input_names}")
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
        if buffer_ptr is None:
            if device_type != "cpu":
                provider_of(device_type)
            self.bind_ortvalue_output(name, (device_type, device_id))
        elif element_type is None or shape is None:
            raise ValueError(f"binding {name!r} to memory of your own needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, _value_at(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._targets[name] = ortvalue
        self._results.pop(name, None)

    def get_outputs(self) -> list[Any]:
        """In the order in which they were bound."""
        for name, result in self._results.items():
            if not is_ort_value(result):
                self._results[name] = ort_value(result, *self._targets[name])
        return [value.for_client() if isinstance(value, HostValue) else value for value in self._outputs()]

    def get_outputs_as_ortvaluevector(self) -> Any:
        vector = import_runtime().capi._pybind_state.OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(value._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [(content_of(value) if is_ort_value(value) else value).copy() for value in self._outputs()]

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
        return [value for value in found if type(value) is not tuple]

    def _deliver(self, results: Mapping[str, Any]) -> None:
        bound = {name: target for name, target in self._targets.items() if type(target) is not tuple}
        for name, target in bound.items():
            check_fits(name, results[name], target)
        # A client may ask for an output's OrtValue once, and read it after each run.
        kept = {name: value for name, value in self._results.items() if _is_room_for(results[name], value)}
        for name, target in (bound | kept).items():
            write_into(target, results[name])
        self._results = {name: result for name, result in results.items() if name not in bound} | kept


def check_fits(name: str, result: Array, target: Any) -> None:
    if not _is_room_for(result, target):
        made, room = f"{_type_name(result.dtype)} {list(result.shape)}", f"{target.data_type()} {target.shape()}"
        raise RuntimeError(f"output {name!r} is {made}, but is bound to {room}")


def _is_room_for(result: Any, target: Any) -> bool:
    if not (isinstance(result, np.ndarray) and is_ort_value(target) and target.is_tensor()):
        return False
    return (_type_name(result.dtype), list(result.shape)) == (target.data_type(), target.shape())


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return HostValue(np.empty(0, dtype)).data_type()


def accept_our_sessions() -> None:
    """Lets `onnxruntime.IOBinding(session)` take one of ours, on which it would fail. It is the same for any other."""
    if (runtime := sys.modules.get("onnxruntime")) is None or "__new__" in vars(original := runtime.IOBinding):
        return

    def choose(cls: type, session: Any = None, *args: Any, **kwargs: Any) -> type:
        return grafted(cls, IOBinding, original) if getattr(session, "_webnn_model", None) is not None else cls

    divert(original, choose)


def _value_at(device_type: str, device_id: int, element_type: Any, shape: Sequence[int], address: int) -> HostValue:
    if device_type == "cpu":
        return HostValue(at_address(address, dtype_of(element_type), shape))
    return DeviceValue(device_type, device_id, dtype_of(element_type), shape, address)
