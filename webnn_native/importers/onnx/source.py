"""An ONNX file as a source."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path

import onnx

from ...errors import NotSupportedError
from ...ir import data_types, dims
from ...ir.graph import Graph, SourceGraph, Value
from ...signature import OPAQUE
from ..builder import ImportBuilder
from ..optimization_record import recorded_precisions
from ..plan import Host, Translation, names_of
from ..source import MAX_DECIDING_ELEMENTS, NeedsValues, Source, inner_type
from . import structure
from .file import read_file
from .node import as_operand, empty_tensor
from .partition import Recorded, Section, partition, with_inner
from .recorder import Recorder
from .tensors import Tensor, held_tensor, without_sizes
from .translate import Obstacles, Translator


class OnnxSource(Source):
    is_onnx = True

    def __init__(self, model: Path | bytes, outputs: Sequence[str] | None, name: str = "model.onnx") -> None:
        """`name` stands for a model from bytes in messages."""
        path, content = (model, None) if isinstance(model, Path) else (Path(name), model)
        self.file = file = read_file(path, outputs, content)
        super().__init__(
            path,
            file.files,
            file.inputs,
            file.outputs,
            metadata=file.metadata,
            cut_inputs=file.cut_inputs,
            chosen_outputs=file.chosen_outputs,
            content=content,
            defaults=file.defaults,
        )

    def add_operators(self, b: ImportBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        return _as_values(b, self._walk(Recorder(b, ()), inputs, None))

    def _translate_into(
        self, b: ImportBuilder, inputs: Mapping[str, Value], host: Host | None, distrusted: Collection[Hashable]
    ) -> Translation:
        recorder = Recorder(b, distrusted)
        outputs = self._walk(recorder, inputs, host)
        if not (_live_steps(recorder, outputs.values()) or self._foreign_ends(outputs)):
            return self._as_graph(b, _as_values(b, outputs))
        results = {name: recorder.hold(tensor) for name, tensor in outputs.items()}
        # A condition on the inputs' sizes is checked before the run. One on sizes from data is checked on the way.
        late = {found: origin for found, origin in b.conditions.items() if found.names() & recorder.names.keys()}
        early = {found: origin for found, origin in b.conditions.items() if found not in late}
        section, parameters = Section(b.nodes, recorder.steps, late), list(b.inputs.values())
        steps = with_inner(item for item in section.live(results.values()) if isinstance(item, Recorded))
        return Translation(
            SourceGraph(Graph(b.inputs, [], results), section.origins(), early, self.files),
            {name: tensor.type for name, tensor in outputs.items()},
            body=partition(b, section, parameters, sorted(names_of(parameters)), list(results.values())),
            on_host={step.origin: _reason(step) for step in steps if step.origin is not None},
        )

    def _walk(self, recorder: Recorder, inputs: Mapping[str, Value], host: Host | None) -> dict[str, Tensor]:
        """The model's outputs. Without a host, they need none of the recorder's steps."""
        b, translator = recorder.b, Translator(self.file, recorder, host, bool(names_of(inputs.values())))
        b.precisions = b.precisions or recorded_precisions(self.metadata)
        tensors = translator.run({name: self._tensor(b, name, value) for name, value in inputs.items()})
        b.label = ""
        outputs = {name: tensor for name in self.file.outputs if (tensor := tensors[name]) is not None}
        obstacles = translator.unrunnable
        if host is None:
            is_whole = len(outputs) == len(self.file.outputs)
            steps = _live_steps(recorder, outputs.values()) if is_whole else recorder.steps
            hosted = [step for step in steps if step.origin is not None]
            causes = [step for step in hosted if step.why is not None]
            for step in causes or hosted:
                assert step.origin is not None
                obstacles.setdefault(f"{step.origin.op} {step.why or ''}".strip(), []).append(step.origin.label)
            obstacles.update(self._foreign_ends(outputs))
        if obstacles:
            listed = "; ".join(f"{what} ({len(names)}, such as {names[0]!r})" for what, names in obstacles.items())
            cut = self._cut(tensors, translator.hosted)
            advice = f"load with outputs={cut} to cut the model before that" if cut else "there is nothing to cut"
            if host is None:
                raise NotSupportedError(
                    f"{self.path} uses what WebNN cannot express: {listed}. Model.run does it on the host, unless the "
                    f"context has fallback=False. For one graph, {advice}"
                )
            raise NotSupportedError(f"{self.path} uses what nothing here can run: {listed}. {host.advice}{advice}")
        if translator.deciding_inputs:
            raise NeedsValues(frozenset(translator.deciding_inputs))
        return outputs

    def _tensor(self, b: ImportBuilder, name: str, value: Value) -> Tensor:
        type = self.inputs[name].type
        if value.data_type == OPAQUE:
            return held_tensor(b, type, value, without_sizes(self.file.described.get(name, onnx.TypeProto())))
        if value.data_type not in data_types.ALL:
            return held_tensor(b, type, value)
        if 0 in value.shape:
            return empty_tensor(type, value.shape)
        if value.weight is not None:
            return Tensor(type, value.shape, weight=value.weight)
        count = dims.product(value.shape)
        may_decide = count <= MAX_DECIDING_ELEMENTS if isinstance(count, int) else value.rank == 1
        return Tensor(type, value.shape, operand=b.operand(value), decided_by=frozenset([name]) if may_decide else None)

    def _foreign_ends(self, outputs: Mapping[str, Tensor]) -> Obstacles:
        found: Obstacles = {}
        for kind, ends in (("input", self.inputs), ("output", outputs)):
            for name, end in ends.items():
                if inner_type(end.type) not in data_types.ALL:
                    found.setdefault(f"an {kind} of {end.type}", []).append(name)
        return found

    def _cut(self, tensors: Mapping[str, Tensor | None], hosted: set[str]) -> list[str]:
        """The last values that are computed from the inputs without the host."""
        behind = hosted | {name for name, tensor in tensors.items() if tensor is None}
        read = []
        for node in self.file.nodes:
            names = sorted(structure.names_read(node))
            if not behind.isdisjoint([*names, *node.output]):
                behind.update(filter(None, node.output))
                read += names
        return [
            name
            for name in dict.fromkeys([*read, *self.file.outputs])
            if name not in behind and name not in self.inputs and (tensor := tensors.get(name))
            if tensor.operand is not None and tensor.decided_by != frozenset()
        ]


def _live_steps(recorder: Recorder, outputs: Collection[Tensor]) -> list[Recorded]:
    if not recorder.steps:
        return []
    values = [*(t.held for t in outputs if t.held), *(t.operand._value for t in outputs if t.operand is not None)]
    section = Section(recorder.b.nodes, recorder.steps, recorder.b.conditions)
    live = section.live([*values, *recorder.names_in(outputs)])
    return [item for item in live if isinstance(item, Recorded)]


def _reason(step: Recorded) -> str:
    assert step.origin is not None
    if step.why is None:
        return "its shapes depend on data, or cannot be followed"
    return f"WebNN has no {step.origin.op} {step.why}".strip()


def _as_values(b: ImportBuilder, outputs: Mapping[str, Tensor]) -> dict[str, tuple[Value, str]]:
    return {
        name: (Value(t.shape, inner_type(t.type)) if t.is_empty else as_operand(b, t)._value, t.type)
        for name, t in outputs.items()
    }
