"""Running a compiled model in the caller's memory."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import OperationError
from ...ir import dims
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Graph, Origin
from ...passes.analysis.ranges import LARGEST_SIZE
from ...runtime.buffer import Buffer
from ...runtime.executable import HostExecutable
from .library import tensor_over


class Request(HostExecutable):
    """One run at a time, which is all that a model compiled for one stream does. A run releases the GIL."""

    def __init__(self, compiled: Any, graph: Graph, lent: object, narrow_types: Mapping[Origin, str]) -> None:
        self.compiled, self.narrow_types, self._lent = compiled, narrow_types, lent
        self._request, self._lock = compiled.create_infer_request(), threading.Lock()
        self._inputs = list(graph.inputs)
        self._bound: dict[int, weakref.ref[Array]] = {}  # By port, counting the inputs and then the outputs.
        self._outputs = {name: (value.shape, STORAGE[value.data_type]) for name, value in graph.outputs.items()}
        self._sources = dims.name_sources({name: value.shape for name, value in graph.inputs.items()})
        counts = [node.options["count"] for node in graph.nodes if node.op == "_arange"]
        values = [dim for node in graph.nodes if node.op == "_dimensions" for dim in node.options["values"]]
        self._sizes_as_data = {dim for dim in (*counts, *values) if not isinstance(dim, int)}

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        results = self._results(inputs, {})
        self._infer(inputs, results, remembers=False)
        return results

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        given = {name: buffer.host_memory() for name, buffer in self.writable(inputs, outputs).items()}
        arrays = {name: buffer.on_host() for name, buffer in inputs.items()}
        results = self._results(arrays, given)
        self._infer(arrays, results, remembers=True)
        for name, buffer in outputs.items():
            buffer.hold(results[name])

    def _results(self, inputs: Mapping[str, Array], targets: Mapping[str, Array | None]) -> dict[str, Array]:
        sizes = {name: inputs[source].shape[axis] for name, (source, axis) in self._sources.items()}
        for dim in self._sizes_as_data:
            if abs(size := dims.evaluate(dim, sizes)) > LARGEST_SIZE:
                raise OperationError(f"OpenVINO computes with sizes of up to {LARGEST_SIZE}, and {dim} is {size}")
        shapes: dict[dims.Shape, list[int]] = {}  # A decoder has dozens of outputs of one shape.
        results = {}
        for name, (shape, dtype) in self._outputs.items():
            if shape not in shapes:
                shapes[shape] = [dims.evaluate(dim, sizes) for dim in shape]
            target = targets.get(name)
            results[name] = np.empty(shapes[shape], dtype) if target is None else target
        return results

    def _infer(self, inputs: Mapping[str, Array], results: Mapping[str, Array], remembers: bool) -> None:
        """A decoder dispatches on the same dozens of arrays for each token, and those are bound only once."""
        request, count = self._request, len(self._inputs)
        with self._lock:
            try:
                for port, array in enumerate((*map(inputs.__getitem__, self._inputs), *results.values())):
                    if (bound := self._bound.pop(port, None)) is None or bound() is not array:
                        if port < count:
                            request.set_input_tensor(port, tensor_over(array))
                        else:
                            request.set_output_tensor(port - count, tensor_over(array))
                    if remembers:
                        self._bound[port] = weakref.ref(array)
                request.infer(share_outputs=True)
            except RuntimeError as error:
                raise OperationError(f"OpenVINO failed: {error}") from error
