"""Lets LiteRT read an array in place.

Its Python API wraps host memory only at rank 1, which a model then refuses. Its C API takes any tensor's type, and that
is copied from one of the model's own buffers, so nothing here depends on the layout of LiteRT's structures.
"""

import ctypes
import functools
import mmap
import weakref
from pathlib import Path
from typing import Any

from ...ir.data_types import Array

_ALIGNMENT = 64
_OVERREAD_BYTES = 16
_TYPE_WORDS = 128  # Several times the size of a LiteRtRankedTensorType.
_POINTER = ctypes.c_void_p


def wrap(array: Array, like: Any) -> Any:
    """A buffer of the type and shape of `like`, over `array`, which has to outlive it. None if it has to be copied."""
    from ai_edge_litert.tensor_buffer import TensorBuffer

    start = array.ctypes.data
    # XNNPACK may read a little past the end, which must not reach another page.
    if start % _ALIGNMENT or -(start + array.nbytes) % mmap.PAGESIZE < _OVERREAD_BYTES or not (library := _library()):
        return None
    name = _python("PyCapsule_GetName", _POINTER, ctypes.py_object)(like.capsule)
    own = _python("PyCapsule_GetPointer", _POINTER, ctypes.py_object, _POINTER)(like.capsule, name)
    tensor_type, handle = (ctypes.c_uint64 * _TYPE_WORDS)(), _POINTER()
    if library.LiteRtGetTensorBufferTensorType(
        _POINTER(own), tensor_type
    ) or library.LiteRtCreateTensorBufferFromHostMemory(
        tensor_type, _POINTER(start), ctypes.c_size_t(array.nbytes), None, ctypes.byref(handle)
    ):
        return None
    buffer = TensorBuffer(_python("PyCapsule_New", ctypes.py_object, _POINTER, _POINTER, _POINTER)(handle, name, None))
    weakref.finalize(buffer, library.LiteRtDestroyTensorBuffer, handle).atexit = False
    return buffer


@functools.cache
def _python(function: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((function, ctypes.pythonapi))


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Only for the release that this was checked on, since the C API is not stable."""
    import ai_edge_litert

    path = Path(ai_edge_litert.__file__).with_name("libLiteRt.so")
    return ctypes.CDLL(str(path)) if ai_edge_litert.__version__.startswith("2.4.") and path.exists() else None
