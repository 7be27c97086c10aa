"""Input arrays that Core ML is never the last to hold.

Core ML keeps a prediction's inputs for about a second, and then lets go of them on a queue of its own, without the
GIL. If that frees an array, the process crashes.
"""

import ctypes
import sys
import threading

import numpy as np

from ...ir.data_types import Array

# The first is never handed out, so it shows how many references an array has when nothing else holds it.
_ARRAYS: list[Array] = [np.zeros(0)]
_LOCK = threading.Lock()

# Core ML's queue may still be running while Python clears its modules at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_ARRAYS))


def lasting_zeros(shape: tuple[int, ...], data_type: str) -> Array:
    """The array is freed by a later call, once both its owner and Core ML have let go of it."""
    array = np.zeros(shape, data_type)
    with _LOCK:
        counts = list(map(sys.getrefcount, _ARRAYS))
        _ARRAYS[1:] = [*(held for held, count in zip(_ARRAYS, counts) if count > counts[0]), array]
    return array
