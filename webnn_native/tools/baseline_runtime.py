"""The baseline runtime on a model's own file, which shares nothing with our importers."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.onnxruntime.session import import_runtime, original_session_class
from ..errors import NotSupportedError, OperationError
from ..file_changes import stamps_of
from ..importers.source import Source
from ..ir.data_types import Array
from ..model import Model
from .targets import Run, Target


class FileNode(NamedTuple):
    op: str
    label: str
    outputs: Sequence[str]


class BaselineRuntime(ABC):
    name: str
    format: str
    precision = "exact"  # That at which it runs this file.

    def __init__(self, source: Source) -> None:
        self.source = source
        self.model = source.path if source.content is None else source.content

    @abstractmethod
    def nodes(self) -> list[FileNode]:
        """The file's operators that the outputs depend on, in order."""

    @abstractmethod
    def census(self) -> tuple[list[str], list[tuple[str, int]]]:
        """Those operators and the ones in their subgraphs, and the type and element count of each constant."""

    @abstractmethod
    def load(self) -> None:
        """Import the runtime, which `start` would otherwise do."""

    def start(self, feeds: Mapping[str, Array], names: Sequence[str], threads: int | None, optimized: bool) -> Run:
        """A call that gives any values of the model, by name.

        Raises `NotSupportedError` if the runtime is missing or cannot load the file. The call raises `OperationError`.
        """
        try:
            run = self._start(feeds, names, threads, optimized)
        except ImportError as error:
            raise NotSupportedError("it is not installed") from error
        except Exception as error:  # The runtimes' exceptions have no common base.
            raise NotSupportedError(f"it cannot load this file: {error}") from error

        def checked() -> Mapping[str, Any]:
            try:
                return run()
            except Exception as error:
                raise OperationError(f"it rejects these inputs: {error}") from error

        return checked

    @abstractmethod
    def _start(self, feeds: Mapping[str, Array], names: Sequence[str], threads: int | None, optimized: bool) -> Run: ...


def baseline_runtime_for(target: Target | Source) -> BaselineRuntime | None:
    """None if there is no file, as for a graph, or if it has changed since it was loaded."""
    source = target._source if isinstance(target, Model) else target
    if not isinstance(source, Source) or stamps_of(source.files) != source.stamps:
        return None
    if (head := source.content) is None:
        try:
            with source.path.open("rb") as file:
                head = file.read(8)
        except OSError:  # It has been moved since it was loaded.
            return None
    return _LiteRt(source) if head[4:8] == b"TFL3" else _OnnxRuntime(source)


class _OnnxRuntime(BaselineRuntime):
    name, format = "stock ONNX Runtime", "ONNX"

    def load(self) -> None:
        import_runtime()

    def nodes(self) -> list[FileNode]:
        file = self._file()
        return [
            FileNode(node.op_type, node.name or node.output[0], [name for name in node.output if name in file.needed])
            for node in file.nodes
        ]

    def census(self) -> tuple[list[str], list[tuple[str, int]]]:
        from ..importers.onnx.tensors import type_name

        file = self._file()
        nodes, weights = list(file.nodes), [(t.type, math.prod(t.shape)) for t in file.initializers.values()]
        for node in nodes:  # The list grows by each subgraph that is met.
            for attribute in node.attribute:
                nodes += attribute.g.node
                held = [attribute.t] if attribute.HasField("t") else attribute.g.initializer
                weights += [(type_name(tensor.data_type), math.prod(tensor.dims)) for tensor in held]
        return [node.op_type for node in nodes], weights

    def _file(self) -> Any:
        from ..importers.onnx.file import read_file

        return read_file(self.source.path, self.source.chosen_outputs, self.source.content)

    def _start(self, feeds: Mapping[str, Array], names: Sequence[str], threads: int | None, optimized: bool) -> Run:
        runtime = import_runtime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads or 0
        # Otherwise its threads spin after each run, and slow down whatever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimized:  # Its optimisers change some answers, where the meaning of the file is wanted.
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = self.model if isinstance(self.model, bytes) else str(self.model)
        if self.source.chosen_outputs is not None or not set(names) <= self.source.describe_outputs(None).keys():
            folder = str(self.source.path.parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
            model = self._ending_at(names)
        session = original_session_class()(model, options, ["CPUExecutionProvider"])
        booleans = {found.name for found in session.get_inputs() if found.type == "tensor(bool)"}
        taken = {found.name for found in (*session.get_inputs(), *session.get_overridable_initializers())}
        given = {name: feed.astype(bool) if name in booleans else feed for name, feed in feeds.items() if name in taken}
        fetched = list(names)
        return lambda: dict(zip(fetched, session.run(fetched, given)))

    def _ending_at(self, names: Sequence[str]) -> bytes:
        import onnx

        from ..importers.onnx.structure import live_nodes

        model = onnx.load_from_string(self.model if isinstance(self.model, bytes) else self.model.read_bytes())
        graph = model.graph
        nodes, needed = live_nodes(graph.node, list(names))
        inputs = [found for found in graph.input if found.name in needed]
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        for field, kept in (("node", nodes), ("input", inputs), ("output", outputs)):
            graph.ClearField(field)
            getattr(graph, field).extend(kept)
        return model.SerializeToString()


class _LiteRt(BaselineRuntime):
    name, format = "stock LiteRT", "TFLite"

    def __init__(self, source: Source) -> None:
        from ..importers.tflite.file import read_file

        super().__init__(source)
        file = read_file(source.path, source.content)
        self._signature = file.signature_for(source.chosen_outputs)
        self._subgraphs, self._subgraph = file.subgraphs, file.subgraphs[self._signature.subgraph]
        self._operators, self._needed = self._subgraph.needed_for(self._signature.outputs.values())
        # Beside quantised weights it quantises float activations as it runs, where we compute in float32.
        is_hybrid = any(
            subgraph.tensors[operator.outputs[0]].type == "float32"
            and operator.code.endswith(("CONV", "CONV_2D", "FULLY_CONNECTED", "LSTM", "MATMUL"))
            and any(subgraph.tensors[index].is_quantized for index in operator.inputs if index >= 0)
            for subgraph in file.subgraphs
            for operator in subgraph.operators
            if operator.outputs
        )
        self.precision = "int8" if is_hybrid else "exact"

    def load(self) -> None:
        importlib.import_module("ai_edge_litert.interpreter")

    def nodes(self) -> list[FileNode]:
        names = [[self._subgraph.tensors[index].name for index in operator.outputs] for operator in self._operators]
        return [FileNode(operator.code, found[0], found) for operator, found in zip(self._operators, names)]

    def census(self) -> tuple[list[str], list[tuple[str, int]]]:
        operators, called = list(self._operators), {self._signature.subgraph}
        tensors = [self._subgraph.tensors[index] for index in self._needed if index >= 0]
        for operator in operators:  # The list grows by each subgraph that is met.
            for name, index in operator.options.items():
                if name.endswith("subgraph_index") and index not in called and 0 <= index < len(self._subgraphs):
                    called.add(index)
                    operators += self._subgraphs[index].operators
                    tensors += self._subgraphs[index].tensors
        return [found.code for found in operators], [(t.type, math.prod(t.shape)) for t in tensors if t.data.size]

    def _start(self, feeds: Mapping[str, Array], names: Sequence[str], threads: int | None, optimized: bool) -> Run:
        from ai_edge_litert.interpreter import Interpreter

        for name, variable in self.source.variables.items():
            if name in feeds and not np.array_equal(feeds[name], variable.initial.array(), equal_nan=True):
                raise NotSupportedError("it can only begin with the initial state; call reset_state() first")
        signature, tensors = self._signature, self._subgraph.tensors
        indices = {tensor.name: index for index, tensor in enumerate(tensors)} | dict(signature.outputs)
        inner = any(indices[name] not in self._subgraph.outputs for name in names)
        if inner and optimized:
            raise NotSupportedError("it cannot stop at inner values")
        where = {"model_content": self.model} if isinstance(self.model, bytes) else {"model_path": str(self.model)}
        interpreter = Interpreter(**where, num_threads=threads, experimental_preserve_all_tensors=inner)
        # Its Python class reaches subgraphs other than the first only through a signature's own inputs and outputs.
        native, graph = interpreter._interpreter, signature.subgraph
        given = {
            index: np.asarray(feeds.get(name, np.zeros(tensors[index].shape))).astype(tensors[index].type)
            for name, index in signature.inputs.items()
        }
        for index, array in given.items():
            if array.shape != tensors[index].shape:
                native.ResizeInputTensor(index, np.array(array.shape, np.int32), False, graph)
        native.AllocateTensors(graph)

        def run() -> dict[str, Array]:
            for index, array in given.items():
                native.SetTensor(index, array, graph)
            native.Invoke(graph)
            return {name: native.GetTensor(indices[name], graph) for name in names}

        return run
