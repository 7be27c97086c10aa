"""Keeps float16 from changing an answer: a sum can overflow in it, or stop growing."""

import threading
from collections.abc import Callable, Mapping

import numpy as np

from ..errors import NotSupportedError
from ..ir.data_types import Array
from ..ir.graph import Graph
from ..runtime.executable import Buffers, Executable, HostExecutable
from ..runtime.program import Program
from .select import Feeds
from .tolerances import disagreement


class Float16WhileRight(HostExecutable):
    """Goes over to float32 on the same device, for good, if the first answer is wrong or a later one overflows.

    Later answers are looked at only where they come to the host anyway: those of `run`, and a decoder's logits.
    """

    def __init__(self, graph: Graph, program: Program, in_float32: Callable[[], Program]) -> None:
        self._sites, self._serving, self._in_float32 = program.sites, program.executable, in_float32
        self._half: Executable | None = program.executable
        self._whole: Program | None = None
        # A decoder's cache is judged by the logits that come of it.
        cache = {value for node in graph.nodes if node.op == "_cached_attention" for value in node.outputs[1:]}
        self._judged = [name for name, value in graph.outputs.items() if value not in cache]
        self._is_token_step = bool(cache)
        self._is_checked, self._lock = False, threading.Lock()

    def run(self, inputs: Feeds) -> Feeds:
        serving = self._serving
        results = serving.run(inputs)
        if serving is not self._half or (self._is_checked and _are_finite(results)):
            return results
        with self._lock:
            try:
                whole = self._whole or self._in_float32()
            except NotSupportedError:  # The device has room, or kernels, only for float16.
                if not _are_finite(results):
                    raise
                self._is_checked = True
                return results
            expected = whole.executable.run(inputs)
            if fault := disagreement(results, {name: expected[name] for name in self._judged}, ("float16",)):
                self._sites.update(whole.noting(f"not in float16, which {fault}").sites)
                self._serving, self._half = whole.executable, None
                return expected
            # If the infinities are the graph's own, they will come again.
            self._whole = None if _are_finite(results) else whole
            self._is_checked |= any(array.any() for array in inputs.values())  # Zeros show nothing.
            return results

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        serving = self._serving
        if serving is self._half and not self._is_checked:
            return super().dispatch(inputs, outputs)
        serving.dispatch(inputs, outputs)
        if serving is not self._half or not self._is_token_step:
            return None
        if not _are_finite({name: outputs[name].on_host() for name in self._judged}):
            super().dispatch(inputs, outputs)  # A step may run again, since it writes the same places in its cache.


def _are_finite(results: Mapping[str, Array]) -> bool:
    return all(np.isfinite(array).all() for array in results.values() if array.dtype.kind == "f")
