"""LiteRT's two ways of running a file. Either gives wrong answers, with no error, if two threads use it at once."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import NotSupportedError, OperationError
from ...ir.data_types import Array
from ...ir.graph import Graph
from ...runtime.executable import Executable


class Interpreted(Executable):
    """`Interpreter`, which releases the GIL. It runs on the CPU through XNNPACK, or wholly on a vendor's delegate."""

    def __init__(self, path: Path, graph: Graph, threads: int | None, delegates: Sequence[Any] = ()) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if delegates else OpResolverType.AUTO
        self._interpreter: Any = Interpreter(
            str(path),
            num_threads=threads,
            experimental_delegates=list(delegates),
            experimental_op_resolver_type=resolver,
        )
        self._interpreter.allocate_tensors()
        if delegates and (left := undelegated(self._interpreter)):
            raise NotSupportedError(f"the delegate does not take {', '.join(sorted(set(left)))}")
        self._inputs = {
            name: found["index"] for name, found in zip(graph.inputs, self._interpreter.get_input_details())
        }
        self._outputs = {
            name: found["index"] for name, found in zip(graph.outputs, self._interpreter.get_output_details())
        }
        self._lock = threading.Lock()

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        with self._lock:
            self._invoke(inputs)
            return {name: np.asarray(self._interpreter.get_tensor(index)) for name, index in self._outputs.items()}

    def run_into(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        with self._lock:
            self._invoke(inputs)
            for name, index in self._outputs.items():
                np.copyto(outputs[name], self._interpreter.tensor(index)())

    def _invoke(self, inputs: dict[str, Array]) -> None:
        try:
            for name, index in self._inputs.items():
                # NumPy has two names for a 64-bit integer. LiteRT knows one, and ONNX Runtime returns the other.
                array = inputs[name]
                self._interpreter.set_tensor(index, array.view(array.dtype.name) if array.itemsize == 8 else array)
            self._interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT failed: {error}") from error


def undelegated(interpreter: Any) -> list[str]:
    """The operators that run on TFLite's own kernels."""
    # A delegate's nodes are listed after those that they replace, so they win here as the makers of their outputs.
    makers = {tensor: operator for operator in interpreter._get_ops_details() for tensor in operator["outputs"]}
    pending, reached = [found["index"] for found in interpreter.get_output_details()], {}
    while pending:
        operator = makers.get(pending.pop())
        if operator is not None and operator["index"] not in reached:
            reached[operator["index"]] = operator["op_name"]
            pending.extend(operator["inputs"])
    return [name for name in reached.values() if name != "DELEGATE"]
