"""Between ONNX Runtime's `OrtValue`s, addresses in the host's memory, and arrays."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.onnxruntime.session import import_runtime
from ..ir.data_types import Array
from . import probes
from .description import tensor_type


class HostValue:
    """Stands for an `OrtValue` where Python cannot make one: of strings, a sequence or a map, or with no runtime."""

    def __init__(self, content: Any) -> None:
        self._content = content

    def numpy(self) -> Any:
        return self._content

    def shape(self) -> list[int]:
        return list(self._content.shape)

    def data_type(self) -> str:
        return _type_of(self._content)

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and not any(isinstance(item, dict) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, array: Array) -> None:
        np.copyto(self._content, array)

    def for_client(self) -> Any:
        """A real `OrtValue` over the same memory, if there can be one."""
        if not _has_ort_value(self._content):
            return self
        kind = import_runtime().OrtValue
        if self._content.dtype.isbuiltin == 1:
            return kind.ortvalue_from_numpy(self._content)
        bits = self._content.view(f"u{self._content.itemsize}")
        return kind.ortvalue_from_numpy_with_onnx_type(bits, element_number(self._content.dtype))


def is_ort_value(value: Any) -> bool:
    return hasattr(value, "device_name") and hasattr(value, "numpy")


def ort_value(content: Any, device_type: str = "cpu", device_id: int = 0) -> Any:
    """One that owns a copy. One that only borrowed the array would let its `numpy()` outlive the memory."""
    if not _has_ort_value(content):
        return HostValue(content)
    runtime = import_runtime()
    if device_type != "cpu":
        return runtime.OrtValue.ortvalue_from_numpy(content, device_type, device_id)
    kind = content.dtype.type if content.dtype.isbuiltin == 1 else element_number(content.dtype)
    value = runtime.OrtValue.ortvalue_from_shape_and_type(list(content.shape), kind)
    np.copyto(_view_of(value, content.dtype), content)
    return value


def _has_ort_value(content: Any) -> bool:
    try:
        import_runtime()
    except ImportError:
        return False
    return isinstance(content, np.ndarray) and content.dtype.kind not in "OSU"


def content_of(value: Any, declared_type: bytes | None = None) -> Any:
    """What an `OrtValue` holds, in the form that `run` takes. It may be a view of the value's memory."""
    if isinstance(value, HostValue):
        return value.numpy()
    if not value.has_value():
        return None
    if not value.is_tensor():  # Python can read a sequence or a map only as a session's output.
        return _reader(declared_type).run(None, {"x": value})[0]
    try:
        return value.numpy()
    except RuntimeError:  # A type that NumPy itself lacks, such as bfloat16.
        if value.device_name().lower() != "cpu":
            raise
        return _view_of(value, dtype_of(value.element_type()))


def write_into(value: Any, array: Array) -> None:
    if array.dtype.isbuiltin != 1 and not isinstance(value, HostValue) and value.device_name().lower() == "cpu":
        np.copyto(_view_of(value, array.dtype), array)
    elif array.size:
        value.update_inplace(np.require(array, requirements="C"))


def at_address(address: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise ValueError("buffer_ptr is a null pointer")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, dtype).reshape(shape)


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """`element_type` is NumPy's type, or ONNX's number for it."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    from onnx.helper import tensor_dtype_to_np_dtype

    return _whole_bytes(tensor_dtype_to_np_dtype(element_type))


def element_number(dtype: np.dtype[Any]) -> int:
    from onnx.helper import np_dtype_to_tensor_dtype

    return np_dtype_to_tensor_dtype(_whole_bytes(dtype))


def _whole_bytes(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.name.removeprefix("u").partition("_")[0] in ("int2", "int4", "float4", "float6"):
        raise TypeError(f"ONNX Runtime packs {dtype.name} and NumPy does not, so pass an array to `run` instead")
    return dtype


def _view_of(value: Any, dtype: np.dtype[Any]) -> Array:
    return at_address(value.data_ptr(), dtype, value.shape())


@functools.cache
def _reader(declared_type: bytes) -> Any:
    return probes.passing_session({"x": declared_type})


def _type_of(content: Any) -> str:
    if isinstance(content, list):
        return f"seq({_type_of(content[0]) if content else ''})"
    if isinstance(content, dict):
        return f"map({'string' if isinstance(next(iter(content), 0), str) else 'int64'},tensor(float))"
    return tensor_type("string" if content.dtype.kind in "OSU" else content.dtype.name)
