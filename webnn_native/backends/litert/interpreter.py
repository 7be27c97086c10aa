"""Runs a file on LiteRT's `Interpreter`, which releases the GIL. Two threads using one at once get wrong answers."""

import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ...errors import InvalidStateError, OperationError
from ...ir.data_types import Array
from ...runtime import forking
from ...runtime.buffer import Buffer
from ...runtime.executable import HostExecutable
from ..logs import without_chatter


def open_interpreter(path: Path, threads: int, delegates: Sequence[Any] = ()) -> Any:
    """The delegates have taken their operators. XNNPACK takes what it can of the rest once tensors are allocated."""
    from ai_edge_litert.interpreter import Interpreter

    try:
        return Interpreter(str(path), num_threads=threads, experimental_delegates=list(delegates))
    except (RuntimeError, ValueError) as error:
        raise OperationError(f"LiteRT could not compile the graph: {error}") from error


class Orphaned:
    """Stands in a forked child for a runner that would wait for ever for XNNPACK's threads."""

    def __getattr__(self, name: str) -> NoReturn:
        raise InvalidStateError("this graph was built before the process forked; build or load it again in the child")


class Interpreted(HostExecutable):
    """`inputs` and `outputs` name the file's own, in their order."""

    def __init__(self, interpreter: Any, threads: int, inputs: Collection[str], outputs: Collection[str]) -> None:
        self._interpreter = interpreter
        try:
            with without_chatter():
                interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT could not compile the graph: {error}") from error
        self._inputs = {name: found["index"] for name, found in zip(inputs, interpreter.get_input_details())}
        self._outputs = {name: found["index"] for name, found in zip(outputs, interpreter.get_output_details())}
        self._lock = threading.Lock()
        if threads > 1:
            forking.after_fork(self)

    def forked(self) -> None:
        forking.abandon(self._interpreter)
        self._interpreter, self._lock = Orphaned(), threading.Lock()

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        with self._lock:
            self._invoke(inputs)
            return {name: np.asarray(self._interpreter.get_tensor(index)) for name, index in self._outputs.items()}

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        """The interpreter has memory of its own, so a result may overwrite even the input that donated its buffer."""
        with self._lock:
            self._invoke({name: buffer.on_host() for name, buffer in inputs.items()})
            for name, buffer in outputs.items():
                result, memory = self._interpreter.tensor(self._outputs[name])(), buffer.host_memory()
                if memory is None or memory.shape != result.shape:
                    memory = np.empty_like(result)
                np.copyto(memory, result)
                buffer.hold(memory)
            del result  # LiteRT refuses to run while a view of its memory lives.

    def _prepare(self, inputs: dict[str, Array]) -> None:
        """Called before the inputs are copied in."""

    def _invoke(self, inputs: dict[str, Array]) -> None:
        try:
            self._prepare(inputs)
            for name, index in self._inputs.items():
                # NumPy has two names for a 64-bit integer. LiteRT knows one, and ONNX Runtime returns the other.
                array = inputs[name]
                self._interpreter.set_tensor(index, array.view(array.dtype.name) if array.itemsize == 8 else array)
            self._interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise OperationError(f"LiteRT failed: {error}") from error


def undelegated(interpreter: Any) -> dict[int, str]:
    """The operators that run on TFLite's own kernels, by their place in the file."""
    # A delegate's nodes are listed after those that they replace, so they win here as the makers of their outputs.
    makers = {tensor: operator for operator in interpreter._get_ops_details() for tensor in operator["outputs"]}
    pending, reached = [found["index"] for found in interpreter.get_output_details()], {}
    while pending:
        operator = makers.get(pending.pop())
        if operator is not None and operator["index"] not in reached:
            reached[operator["index"]] = operator["op_name"]
            pending.extend(operator["inputs"])
    return {index: name for index, name in reached.items() if name != "DELEGATE"}
