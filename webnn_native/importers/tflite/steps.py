"""Records what one graph cannot hold: branches and loops on data, and operators that run on the host.

It uses the ONNX importer's recorder and partitioner, so it is imported only for a model that has such a step.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from ...ir import dims
from ...ir.data_types import Array
from ...ir.graph import Graph, Origin, SourceGraph, Value
from ...ir.weights import Weight
from ..builder import ImportBuilder
from ..onnx.host_nodes import Inferred
from ..onnx.partition import Inside, Recorded, Section, partition, with_inner
from ..onnx.recorder import Mark, Recorder
from ..onnx.tensors import element_type
from ..plan import Body, Branch, Filled, HostStep, Loop, Slot, Translation, names_of
from .evaluation import Evaluator
from .node import Described, HostProgram
from .tensors import Unsupported

_HEADER = '<ir_version: 8, opset_import: ["": 18]>'

# Translates a subgraph for these arguments. It gives None if a result waits for values, or follows from an obstacle.
_Translate: TypeAlias = Callable[[Sequence[Value]], Sequence[Value] | None]


class _RecordedProgram(Recorded):
    """A host step that is a whole ONNX model already."""

    def reads(self) -> list[Slot]:
        return [*cast(HostStep, self.step).inputs.values(), *super().reads()]


class _Translated(NamedTuple):
    body: Body
    results: list[Described]  # As they are seen from outside.
    inside: Inside


class Steps:
    def __init__(self, b: ImportBuilder, evaluator: Evaluator, distrusted: Collection[Hashable]) -> None:
        self._b, self._evaluator, self._recorder = b, evaluator, Recorder(b, distrusted)
        self.names = self._recorder.names.keys()  # Of the sizes that depend on data.
        self.mark = self._recorder.mark

    def undo(self, mark: Mark) -> None:
        self._recorder.undo(mark)
        self._evaluator.rewind(mark.nodes)

    def program(self, origin: Origin, program: HostProgram, why: str) -> list[Value]:
        inputs = {name: self._held(value) for name, value in program.inputs.items()}
        start = self.mark()
        outputs = dict(zip(program.outputs, self._new_values(origin, list(program.outputs.values()))))
        model = onnx.parser.parse_model(f"{_HEADER} host () => () {{ {program.nodes} }}")
        for side, values in ((model.graph.input, inputs), (model.graph.output, outputs)):
            side.extend(helper.make_value_info(name, _type(value.data_type)) for name, value in values.items())
        constants: Mapping[str, Array] = {name: np.asarray(array) for name, array in program.constants.items()}
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
        types = {name: value.data_type for name, value in (inputs | outputs).items()}
        self._add(HostStep(model.SerializeToString(), inputs, outputs, types), [*outputs.values()], start, origin, why)
        self._recorder.steps[-1] = _RecordedProgram(*self._recorder.steps[-1])
        return [*outputs.values()]

    def branch(self, origin: Origin, condition: Value, sides: Sequence[_Translate]) -> list[Value] | None:
        """The results of the first side if the condition holds, and else those of the second."""
        yes, no = (self._body(self.mark(), [], side) for side in sides)
        if yes is None or no is None:
            return None
        start = self.mark()
        outputs = self._new_values(origin, list(map(_either, yes.results, no.results)))
        inside = Inside([*yes.inside.steps, *no.inside.steps], [*yes.inside.origins, *no.inside.origins])
        step = Branch(condition, (yes.body, no.body), outputs)
        self._add(step, outputs, start, origin, "with a condition that depends on data", inside)
        return outputs

    def loop(self, origin: Origin, condition: Value, carried: Sequence[Value], body: _Translate) -> list[Value] | None:
        """`body` gives the next condition and the next `carried`. Each size that it changes gets a name."""
        initial = [self._held(value) for value in carried]
        start, found = self.mark(), [_seen(value, set()) for value in carried]
        while True:
            parameters = self._new_values(Origin("", f"{origin.label}/carried"), [Described((), "int64"), *found])
            if (translated := self._body(start, parameters, lambda values: body(values[1:]))) is None:
                return None
            if (widened := list(map(_either, found, translated.results[1:]))) == found:
                break
            found = widened
            self.undo(start)
        start = self.mark()
        outputs = self._new_values(origin, found)
        sizes = sorted(names_of(outputs).difference(self._recorder.names_since(start)))
        step = Loop(None, condition, initial, [], [], translated.body, outputs, sizes)
        self._add(step, outputs, start, origin, "with a condition that depends on data", translated.inside)
        return outputs

    def translation(self, outputs: Mapping[str, tuple[Value, str]], files: Collection[Any]) -> Translation | None:
        """None if the outputs need no step after all."""
        b, results = self._b, {name: self._held(value) for name, (value, _) in outputs.items()}
        late = {found: origin for found, origin in b.conditions.items() if found.names() & self.names}
        early = {found: origin for found, origin in b.conditions.items() if found not in late}
        section, parameters = Section(b.nodes, self._recorder.steps, late), list(b.inputs.values())
        if not (steps := [step for step in with_inner(_live(section, results.values())) if step.origin is not None]):
            return None
        return Translation(
            SourceGraph(Graph(b.inputs, [], results), section.origins(), early, files),
            {name: type for name, (_, type) in outputs.items()},
            body=partition(b, section, parameters, sorted(names_of(parameters)), list(results.values())),
            on_host={s.origin: f"WebNN has no {s.origin.op} {s.why}".strip() for s in steps if s.origin is not None},
        )

    def _body(self, start: Mark, parameters: Sequence[Value], translate: _Translate) -> _Translated | None:
        defines, results = self._recorder.names_since(start), translate(parameters)
        held = [self._held(value) for value in results or ()]
        own, section = set(self._recorder.names_since(start)), self._recorder.take(start)
        self._evaluator.rewind(start.nodes)
        if results is None:
            return None
        return _Translated(
            partition(self._b, section, parameters, defines, held),
            [_seen(value, own) for value in held],
            Inside(_live(section, held), section.origins()),
        )

    def _held(self, value: Value) -> Value:
        """No node makes an empty value, so a step has to."""
        if value.weight is not None or 0 not in value.shape:
            return value
        if not names_of([value]):
            return Value.of(Weight.copying(np.zeros(value.sizes, value.data_type), value.data_type))
        empty = Value(value.shape, value.data_type)
        self._recorder.add(Filled(empty, None), [empty])
        return empty

    def _new_values(self, origin: Origin, found: Sequence[Described]) -> list[Value]:
        names = [f"{origin.label}/{index}" for index in range(len(found))]
        tensors = self._recorder.results(origin.op, names, [Inferred(_type(type), shape) for shape, type in found])
        return [self._recorder.hold(tensor) for tensor in tensors]

    def _add(
        self, step: Any, outputs: Sequence[Value], start: Mark, origin: Origin, why: str, inside: Inside | None = None
    ) -> None:
        self._recorder.add(step, outputs, self._recorder.names_since(start), origin, why, inside)


def _type(data_type: str) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(element_type(data_type), None)


def _live(section: Section, results: Collection[Value]) -> list[Recorded]:
    return [item for item in section.live(results) if isinstance(item, Recorded)]


def _seen(value: Value, own: set[str]) -> Described:
    """The value as it is known outside a body, whose `own` names mean nothing there."""
    return Described(tuple(None if dims.names_in(size) & own else size for size in value.shape), value.data_type)


def _either(a: Described, b: Described) -> Described:
    if len(a.shape) != len(b.shape) or a.data_type != b.data_type:
        raise Unsupported("with a result whose rank or type depends on data")
    return a._replace(shape=tuple(left if left == right else None for left, right in zip(a.shape, b.shape)))
