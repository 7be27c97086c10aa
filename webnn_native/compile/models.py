"""A loaded model that is ready to run: its translations, each compiled when inputs first need it."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..errors import ValidationError
from ..importers.source import Source
from ..ir import arrays
from ..ir.data_types import Array
from ..ir.graph import Origin
from ..placement import Site
from ..signature import MLOperandDescriptor, UnmetCondition, check_names
from .candidates import Candidates
from .graphs import CompiledGraph
from .kept import KeptBuilds
from .warner import Warner

_Result = TypeVar("_Result")


class CompiledModel:
    def __init__(self, source: Source, candidates: Candidates) -> None:
        self._source, self.candidates, self._warn = source, candidates, Warner()
        self._lock = threading.Lock()
        self._last: CompiledGraph | None = None
        self._general: CompiledGraph | None = None
        self._specific: KeptBuilds[CompiledGraph] = KeptBuilds()
        # One translation that keeps the named dimensions serves every run, unless it could not be made.
        self._translation, self._why_specific = source.try_in_general()
        self._keeps_names = source.may_keep_names
        self.outputs = {
            name: MLOperandDescriptor(*found) for name, found in source.describe_outputs(self._translation).items()
        }
        self._boolean_inputs = [name for name, declared in source.inputs.items() if declared.type == "bool"]
        self._boolean_outputs = [name for name, found in self.outputs.items() if found.data_type == "bool"]

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        results = self._on_graph(CompiledGraph.run, inputs)
        for name in self._boolean_outputs:
            results[name] = results[name].view(bool)
        return results

    def warmup(self, inputs: Mapping[str, ArrayLike]) -> None:
        self._on_graph(CompiledGraph.warmup, inputs)

    def sites(self) -> list[tuple[Origin, Site]]:
        """Those of the last run."""
        return [] if self._last is None else self._last.sites()

    def read_inputs(self, inputs: Any) -> dict[str, Array]:
        """A user's inputs, checked, in the types that the model's graphs take."""
        return self._source.read_inputs(self._feeds(inputs))

    def _on_graph(self, action: Callable[[CompiledGraph, Any], _Result], inputs: Any) -> _Result:
        given = self._feeds(inputs)
        try:
            graph = self._general_graph() or self._specific_graph(given)
            result = action(graph, given)
        except UnmetCondition as unmet:
            # The translation assumed something of the sizes. The model may still define a result for these.
            try:
                graph = self._specific_graph(given, str(unmet))
            except ValidationError as error:
                raise ValidationError(f"{unmet}; {error}") from None
            result = action(graph, given)
        self._last = graph
        return result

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

    def _general_graph(self) -> CompiledGraph | None:
        if self._general is None and self._translation is not None:
            with self._lock:
                if self._general is None:
                    self._general = CompiledGraph(self._translation.source, self.candidates, self._warn)
        return self._general

    def _specific_graph(self, inputs: Mapping[str, ArrayLike], why: str = "") -> CompiledGraph:
        """A build for the values of the inputs that decide shapes, and if need be for these shapes alone."""
        given, graph = self._source.read_inputs(inputs), None
        # So a decoder that is an `If` on "is there a cache" is built twice, and not for each token.
        if not why and self._keeps_names:
            try:
                graph = self._kept_graph(given, keep_names=True)
            except ValidationError:
                self._keeps_names = False
        graph = graph or self._kept_graph(given, keep_names=False, why=why or self._why_specific)
        if self._specific.has_dropped_any:
            self._warn.of_rebuilding(why or self._why_specific)
        return graph

    def _kept_graph(self, inputs: Mapping[str, Array], keep_names: bool, why: str = "") -> CompiledGraph:
        def build() -> CompiledGraph:
            return CompiledGraph(
                self._source.translate_for(inputs, keep_names).source, self.candidates, self._warn, why
            )

        return self._specific.get(lambda: self._source.key(inputs, keep_names), build)
