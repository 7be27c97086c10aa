"""A model of any format with a recipe, which is applied to each of its translations."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ..autotune.candidates import Candidates
from ..compile.translated import TranslatedModel
from ..export.model import as_onnx, converted
from ..importers.builder import ImportBuilder
from ..importers.onnx.editable import EditableModel, EditedSource
from ..importers.optimization_record import recorded_precisions, write_record
from ..importers.plan import Host, Piece, Translation
from ..importers.source import Declared, Source
from ..ir.graph import Graph, SourceGraph, Value
from ..passes.rewriter import Rewriter
from ..signature import MLOperandDescriptor
from ..warner import Warner
from .onnx_file import limits_of, with_float_weights_fenced, with_halved_scales, with_recipe, with_unique_labels
from .operators import Limits, Structure, graphs_of
from .recipe import GATES, ROUNDED, Recipe
from .rewriting import apply_recipe

_WITH_WEIGHTS = ("Conv", "Gather", "Gemm", "MatMul", "MatMulNBits")


def prepared(source: Source, outputs: Mapping[str, MLOperandDescriptor], fed: Set[str]) -> Source:
    """The source that recipes are made for. Those of its defaults that are `fed` count as inputs."""
    if not source.is_onnx and not isinstance(source, QuantizedSource):
        return source
    model = replace(as_onnx(source, outputs), overridden=frozenset(fed & source.defaults.keys()))
    return EditedSource(with_unique_labels(model), source.path.name)


def structure_of(source: Source, example: Mapping[str, Any], candidates: Candidates) -> Structure:
    """Of a `prepared` source, as it is translated for inputs like these."""
    file = source.model if isinstance(source, EditedSource) else None
    fed = {name: file.weights[name].array() for name in file.overridden & file.weights.keys()} if file else {}
    model = TranslatedModel(source.with_defaults_fed(fed), candidates, Warner())
    translation = model.general or model.translate_for({**fed, **example})
    nodes = [node for graph in graphs_of(translation) for node in graph.nodes]
    return Structure(translation, limits_of(file, nodes) if file else Limits())


class QuantizedSource(Source):
    """The `original` is a `prepared` one."""

    report: Mapping[str, Any] | None = None  # What is saved with it.

    def __init__(self, original: Source, recipe: Recipe, backend: str | None, home: Path | None) -> None:
        self._original, self.recipe, self._backend = original, recipe, backend
        self._precisions = {**recipe.precisions, **recorded_precisions(original.metadata)}
        gates = {GATES: Declared("float32", (len(recipe.gated),))} if recipe.gated else {}
        super().__init__(
            original.path,
            original.files,
            original.inputs | gates,
            {name: found and original._with_fixed(found) for name, found in original._declared_outputs.items()},
            metadata={**original.metadata, **write_record(self._precisions, backend)},
            cut_inputs=original.cut_inputs,
            defaults=original.defaults,
        )
        self.variables, self.stamps, self.home = original.variables, original.stamps, home
        if self.defaults and recipe.treatments:  # A weight that has been replaced can no longer be given.
            kept = {info.name for info in self.model.header.graph.input}
            self.defaults = {name: found for name, found in self.defaults.items() if name in kept}

    @property
    def model(self) -> EditableModel:
        """As it is saved."""
        precisions = self._precisions
        if isinstance(self._original, EditedSource):
            model = with_recipe(self._original.model, self.recipe)
        else:
            model = converted(self)
            labels = {node.name: node.name.rpartition("#")[0] for node in model.nodes if node.op_type in _WITH_WEIGHTS}
            precisions = {name: precisions[label] for name, label in labels.items() if label in precisions}
        added = [node.name for node in model.nodes if node.op_type == "QuantizeLinear" and ROUNDED in node.name]
        record = write_record(precisions | dict.fromkeys(added, "exact"), self._backend, self.report)
        model = with_float_weights_fenced(model) if added else model
        return with_halved_scales(replace(model, metadata={**model.metadata, **record}))

    @property
    def content(self) -> bytes:
        return self.model.by_value()

    @content.setter
    def content(self, nothing: bytes | None) -> None:
        pass

    def with_defaults_fed(self, names: Collection[str]) -> Self:
        widened = super().with_defaults_fed(names)
        widened._original = self._original.with_defaults_fed(names)
        return widened

    def add_operators(self, b: ImportBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        b.precisions = self._precisions
        outputs = self._original.add_operators(b, inputs)
        graph = apply_recipe(Graph({}, b.nodes, {name: value for name, (value, _) in outputs.items()}), self.recipe)
        b.discard_from(0)
        for node in graph.nodes:
            b.keep(node)
        return {name: (graph.outputs[name], type) for name, (_, type) in outputs.items()}

    def _translate_into(
        self, b: ImportBuilder, inputs: Mapping[str, Value], host: Host | None, distrusted: Collection[Hashable]
    ) -> Translation:
        b.precisions, gates = self._precisions, inputs.get(GATES)
        own = {name: value for name, value in inputs.items() if name != GATES}
        translation = self._original._translate_into(b, own, host, distrusted)
        source, body = translation.source, translation.body
        if body is None:
            source = self._applied(source, apply_recipe(source.graph, self.recipe, gates))
        else:
            steps = [self._in_piece(step, gates) if isinstance(step, Piece) else step for step in body.steps]
            graphs = (step.source.graph for step in steps if isinstance(step, Piece))
            seen = {name: v for graph in graphs for name, v in graph.outputs.items() if name in self.recipe.watched}
            source = self._applied(source, replace(source.graph, outputs={**source.graph.outputs, **seen}))
            body = body._replace(steps=steps, results=[*body.results, *seen.values()])
        types = {name: value.data_type for name, value in source.graph.outputs.items()}
        return translation._replace(source=source, body=body, output_types={**types, **translation.output_types})

    def _applied(self, source: SourceGraph, graph: Graph) -> SourceGraph:
        dropped = {key for key, treatment in self.recipe.treatments.items() if treatment.passes_on is not None}
        return replace(source, graph=graph, origins=[o for o in source.origins if (o.label, o.op) not in dropped])

    def _in_piece(self, piece: Piece, gates: Value | None) -> Piece:
        """Later steps know its results by their values, so those stay."""
        before, b = piece.source.graph, Rewriter()
        graph = apply_recipe(before, self.recipe, gates)
        for node in graph.nodes:
            b.keep(node)
        origins = {value: node.origin for node in graph.nodes for value in node.outputs}
        for name, value in before.outputs.items():
            if (new := graph.outputs[name]) is not value:
                b.origin = origins[new]
                b.identity(b.operand(new))
                b.redirect_last((value,))
        source = self._applied(piece.source, b.finish({**graph.outputs, **before.outputs}, graph.inputs))
        return piece._replace(source=source, inputs={**piece.inputs, **({} if gates is None else {GATES: gates})})
