"""Bounds the kernels that the CPU plug-in keeps. It generates them anew for each shape, at about 250 KB a matmul.

They are held twice: by each compiled model, up to 5,000 of each kind, and by oneDNN, up to 1,024 in the process.
"""

import functools
import os
import threading
from typing import Any

import numpy as np

from ...ir.graph import Graph
from . import library

_KERNEL_BYTES = 256 << 10
_LEAST_KEPT, _MOST_KEPT = 64, 512

_VARIABLE = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_SHARED_CAPACITY = "32"
_setting = threading.Lock()


def capacity(graph: Graph) -> int:
    """How many of each kind a model keeps: enough for its nodes, or as many as weigh what its weights do."""
    affordable = sum(weight.nbytes for weight in graph.weights()) // _KERNEL_BYTES
    return min(max(_LEAST_KEPT, len(graph.nodes), affordable), _MOST_KEPT)


def core_for(device: str) -> Any:
    """The core with which to compile or import a model, so that no kernel is made before the limit is set."""
    if device == "cpu":
        _limit_shared_cache()
    return library.core()


@functools.cache
def _limit_shared_cache() -> None:
    """oneDNN reads the variable when it makes its first kernel. It is then unset, for PyTorch has a oneDNN too."""
    ov = library.import_runtime()
    with _setting:
        if _VARIABLE in os.environ:
            return
        os.environ[_VARIABLE] = _SHARED_CAPACITY
        try:
            x = ov.opset13.parameter([2, 2], np.float32)
            model = ov.Model([ov.opset13.matmul(x, x, False, False)], [x])
            config = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False, "INFERENCE_PRECISION_HINT": "f32"}
            library.core().compile_model(model, "CPU", config)
        finally:
            del os.environ[_VARIABLE]
