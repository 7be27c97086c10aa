"""A loaded ONNX model."""

from __future__ import annotations

import asyncio
import collections
import os
import threading
import uuid
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .builder import MLGraphBuilder
from .compile.builds import MAX_BUILDS_KEPT
from .context import MLContext, create_context
from .graph import MLGraph, warn_of_rebuilding
from .ir import arrays
from .ir.data_types import Array
from .ops import MLOperand
from .ops.call import Call
from .placement import Placement
from .signature import MLOperandDescriptor, UnmetCondition, check_names

if TYPE_CHECKING:
    from .importers.onnx.source import Source, Translation

MAX_UNPICKLED_KEPT = 4


def load_onnx(
    path: str | os.PathLike[str],
    context: MLContext | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
) -> Model:
    """Load an ONNX model, to run on `context` (a default one, if None).

    `dims` fixes named dimensions. `outputs` may name inner values, which cuts off the rest of the model. Raises
    `OperationError` for a file that is not a readable model, and `NotSupportedError`, which lists every operator in
    the way, for one that WebNN cannot express.
    """
    from .importers.onnx.source import Source

    call = Call(None, "load_onnx", "")
    if not isinstance(path, str | os.PathLike):
        call.fail(f"path must be the path of an .onnx file; got {type(path).__name__}")
    if not isinstance(context, MLContext | None):
        call.fail(f"context must be an MLContext, from create_context(); got {type(context).__name__}")
    names = None if outputs is None else call.check_items("outputs", outputs)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        call.fail(f"outputs must be a list of one or more names; got {outputs!r}")
    return Model(Source.read(Path(path).absolute(), names).with_dims(dims), context or create_context())


class Model:
    """An ONNX model on a context, from `load_onnx`. It may be run from any thread.

    It pickles as its path and its context's options, so a worker process loads the same files.
    """

    def __init__(self, source: Source, context: MLContext) -> None:
        self._source = source
        self._context = context
        self._token = uuid.uuid4().hex  # Tells a worker that two pickles are of one model.
        self._lock = threading.Lock()
        self._warnings: set[type[Warning]] = set()
        self._last: MLGraph | None = None
        self._general: MLGraph | None = None
        self._specific: collections.OrderedDict[Hashable, MLGraph] = collections.OrderedDict()
        self._specific_count = 0
        # One translation that keeps the named dimensions serves every run, unless it could not be made.
        self._translation, self._why_specific = source.try_in_general(MLGraphBuilder(context))
        self._keeps_names = source.may_keep_names
        self._outputs = {
            name: MLOperandDescriptor(*found) for name, found in source.describe_outputs(self._translation).items()
        }
        self._boolean_inputs = [name for name, declared in source.inputs.items() if declared.type == "bool"]
        self._boolean_outputs = [name for name, found in self._outputs.items() if found.data_type == "bool"]

    @property
    def inputs(self) -> dict[str, MLOperandDescriptor]:
        """The inputs as the model declares them. A dimension is a number, a name, or None if it may be anything."""
        return {name: MLOperandDescriptor(found.shape or (), found.type) for name, found in self._source.inputs.items()}

    @property
    def outputs(self) -> dict[str, MLOperandDescriptor]:
        """The outputs, by name."""
        return dict(self._outputs)

    @property
    def placement(self) -> Placement:
        """Where each operator of the last run went, labelled with its ONNX node's name. It is empty before a run."""
        return Placement(()) if self._last is None else self._last.placement

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Build whatever these inputs need, and run it. Inputs are taken as by `MLContext.compute`, and bool too."""
        given = self._feeds(inputs)
        try:
            graph = self._general_graph() or self._specific_graph(given)
            results = self._context.compute(graph, given)
        except UnmetCondition as unmet:
            # The translation assumed something of the sizes. ONNX may still define a result for these.
            try:
                graph = self._specific_graph(given, str(unmet))
            except TypeError as error:
                raise TypeError(f"{unmet}; {error}") from None
            results = self._context.compute(graph, given)
        self._last = graph
        for name in self._boolean_outputs:
            results[name] = results[name].view(bool)
        return results

    async def run_async(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """`run`, on a worker thread."""
        return await asyncio.to_thread(self.run, inputs)

    def build(self, dims: Mapping[str, int] | None = None, *, inputs: Mapping[str, ArrayLike] | None = None) -> MLGraph:
        """The model as a graph, in which bool is uint8. `dims` fixes named dimensions, and the rest stay named.

        `inputs` is example data instead. It fixes every shape, and the value of any input that decides one.
        """
        source, builder = self._source.with_dims(dims), MLGraphBuilder(self._context)
        if inputs is not None:
            return _compile(source.translate_for(builder, source.read_inputs(self._feeds(inputs))))
        translation, obstacle = source.try_in_general(builder)
        if translation is None:
            raise TypeError(
                f"{source.path} cannot be built for all shapes at once: {obstacle}. Give dims, or example inputs"
            )
        return _compile(translation)

    def apply(self, builder: MLGraphBuilder, inputs: Mapping[str, MLOperand]) -> dict[str, MLOperand]:
        """Add the model to a graph that is being built: an operand for each input, and one back for each output.

        bool is uint8. An input that decides a shape has to be a constant.
        """
        if not isinstance(builder, MLGraphBuilder):
            raise TypeError(f"apply: builder must be an MLGraphBuilder; got {type(builder).__name__}")
        check_names(inputs, self._source.inputs, "input", self._source.cut_inputs)
        return self._source.apply(builder, inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._source
        return _unpickle, (self._token, str(source.path), source.fixed, source.chosen_outputs, self._context._arguments)

    def __repr__(self) -> str:
        return f"<Model {self._source.path.name} {list(self._source.inputs)} -> {list(self._outputs)}>"

    def _feeds(self, inputs: Any) -> Any:
        if (
            not (self._boolean_inputs or self._source.cut_inputs)
            and type(inputs) is dict
            and inputs.keys() == self._source.inputs.keys()
        ):
            return inputs
        check_names(inputs, self._source.inputs, "input", self._source.cut_inputs)
        given = {name: inputs[name] for name in self._source.inputs}
        for name in self._boolean_inputs:
            array = arrays.as_array(given[name], f"input {name!r}")
            if array.dtype.kind == "f":
                raise TypeError(f"input {name!r} must be bool; got {array.dtype.name}")
            given[name] = np.asarray(array != 0).view(np.uint8)
        return given

    def _general_graph(self) -> MLGraph | None:
        if self._general is None and self._translation is not None:
            with self._lock:
                if self._general is None:
                    self._general = _compile(self._translation, self._warnings)
        return self._general

    def _specific_graph(self, inputs: Mapping[str, ArrayLike], why: str = "") -> MLGraph:
        """A build for the values of the inputs that decide shapes, and if need be for these shapes alone."""
        given = self._source.read_inputs(inputs)
        with self._lock:
            graph = None
            # So a decoder that is an `If` on "is there a cache" is built twice, and not for each token.
            if not why and self._keeps_names:
                try:
                    graph = self._kept_graph(given, keep_names=True)
                except TypeError:
                    self._keeps_names = False
            graph = graph or self._kept_graph(given, keep_names=False, why=why or self._why_specific)
        if self._specific_count > MAX_BUILDS_KEPT:
            warn_of_rebuilding(self._warnings, why or self._why_specific)
        return graph

    def _kept_graph(self, inputs: Mapping[str, Array], keep_names: bool, why: str = "") -> MLGraph:
        graph = self._specific.get(self._source.key(inputs, keep_names))
        if graph is None:
            translation = self._source.translate_for(MLGraphBuilder(self._context), inputs, keep_names)
            graph = _compile(translation, self._warnings)
            graph._note = why or graph._note
            self._specific_count += 1
        key = self._source.key(inputs, keep_names)  # Translating may have found more inputs that decide shapes.
        self._specific[key] = graph
        self._specific.move_to_end(key)
        if len(self._specific) > MAX_BUILDS_KEPT:
            self._specific.popitem(last=False)
        return graph


_unpickled: collections.OrderedDict[Hashable, Model] = collections.OrderedDict()
_unpickling = threading.Lock()


def _unpickle(
    token: str, path: str, dims: dict[str, int], outputs: Sequence[str] | None, arguments: dict[str, Any]
) -> Model:
    """A pool sends the model again with each task, so a worker keeps the last few that it has loaded."""
    key = token, os.getpid()  # A runtime's threads do not survive a fork.
    with _unpickling:
        model = _unpickled.pop(key, None) or load_onnx(path, create_context(**arguments), dims=dims, outputs=outputs)
        model._token, _unpickled[key] = token, model
        if len(_unpickled) > MAX_UNPICKLED_KEPT:
            _unpickled.popitem(last=False)
    return model


def _compile(translation: Translation, warnings: set[type[Warning]] | None = None) -> MLGraph:
    builder = translation.builder
    assert isinstance(builder, MLGraphBuilder)
    return builder._context._adopt(
        MLGraph(
            builder._context,
            translation.graph,
            [node.origin for node in builder._nodes],
            builder._conditions,
            builder._files,
            warnings,
        )
    )
