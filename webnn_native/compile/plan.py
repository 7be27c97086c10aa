"""A translation that has steps, ready to run: its pieces compiled, and chained with the steps on the host."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from ..autotune.candidates import Candidates
from ..backends.base import Backend
from ..backends.host import Host
from ..importers import plan
from ..importers.plan import Slot, Translation, WrongGuess
from ..ir import dims
from ..ir.data_types import STORAGE, Array
from ..ir.graph import Origin, Value
from ..ir.weights import Weight
from ..placement import Kind, Site
from ..runtime import control_flow
from ..runtime.control_flow import Along
from ..runtime.executable import Buffers, Executable
from ..runtime.host import as_in_onnx
from ..runtime.plan import Invocation, Plan
from ..signature import OPAQUE, Signature
from ..warner import Warner
from .graph import CompiledGraph

# No runtime lets its sessions share a thread pool. In a longer plan, the steps that would leave one idle have none.
_MOST_THREAD_POOLS = 4
_HEAVY = re.compile("attention|conv|gemm|gru|lstm|matmul")
_HEAVY_HOST_STEP_BYTES = 1 << 16  # It holds weights.


class CompiledPlan(Executable):
    def __init__(self, translation: Translation, candidates: Candidates, host: Host, warn: Warner, why: str) -> None:
        """`why` is for one that was translated for one set of shapes alone."""
        assert translation.body is not None
        self._translation, self._candidates, self._host, self._warn, self._why = (
            translation,
            candidates,
            host,
            warn,
            why,
        )
        self._inputs, self.output_names = translation.source.graph.inputs, translation.source.graph.outputs.keys()
        self._signature = Signature(self._inputs, translation.source.conditions)
        self._names: dict[Slot, str] = {value: f"input {name}" for name, value in self._inputs.items()}
        self._graphs: list[CompiledGraph] = []
        steps = [step for step in plan.walk(translation.body) if isinstance(step, plan.Piece | plan.HostStep)]
        self._is_long = len(steps) > _MOST_THREAD_POOLS
        warn.of_the_host(origin.op for origin in translation.on_host or ())
        self._plan = self._body(translation.body, self.output_names)

    @property
    def held_bytes(self) -> int:  # type: ignore[override]
        return sum(graph.held_bytes for graph in self._graphs)

    def run(self, inputs: Any) -> dict[str, Array]:
        """Takes inputs as a user gives them."""
        return {name: as_in_onnx(value) for name, value in super().run(self._signature.read(inputs)[0]).items()}

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        self._plan.dispatch({f"input {name}": buffer for name, buffer in inputs.items()}, outputs)

    def sites(self) -> list[tuple[Origin, Site]]:
        sites = {origin: site for graph in self._graphs for origin, site in graph.sites()}
        on_host = self._translation.on_host or {}
        sites.update((origin, Site(Kind.FALLBACK, why, "host", "cpu")) for origin, why in on_host.items())
        return [(origin, sites.get(origin, Site(Kind.UNUSED))) for origin in self._translation.source.origins]

    def _name(self, slot: Slot) -> str:
        return self._names.setdefault(slot, str(len(self._names)))

    def _named(self, slots: Iterable[Slot | None]) -> dict[str, Slot]:
        return {self._name(slot): slot for slot in slots if slot is not None}

    def _body(self, body: plan.Body, output_names: Iterable[str] | None = None) -> Plan:
        calls = list(map(self._call, body.steps))
        read = [*body.results, *(slot for call in calls for slot in call.inputs.values())]
        constants: dict[Hashable, Weight] = {s: s.weight for s in read if isinstance(s, Value) and s.weight is not None}
        outputs = _numbered(body.results) if output_names is None else dict(zip(output_names, body.results))
        return Plan(self._named([*body.parameters, *body.captured]), calls, outputs, constants)

    def _call(self, step: plan.Step) -> Invocation:
        match step:
            case plan.Piece(source, inputs, index_checks):
                is_light = self._is_long and not any(_HEAVY.search(node.op) for node in source.graph.nodes)
                candidates = self._candidates.with_each(Backend.on_one_thread) if is_light else self._candidates
                self._graphs.append(CompiledGraph(source, candidates, self._warn, self._why, index_checks))
                return Invocation(self._graphs[-1], inputs, source.graph.outputs)
            case plan.HostStep(inputs=inputs):
                reads = sorted(name for name, value in self._inputs.items() if value in inputs.values())
                is_light = self._is_long and len(step.model) < _HEAVY_HOST_STEP_BYTES
                threads = 1 if is_light else self._candidates.first.settings.threads
                return Invocation(self._host.compile(step, reads, threads), inputs, step.outputs)
            case plan.Filled(output, array):
                fill = _OnShapes(lambda inputs: {"0": self._empty(output, inputs) if array is None else array.copy()})
                return Invocation(fill, self._named(plan.names_of([output])), _numbered([output]))
            case plan.Measure():
                read: list[Slot] = [*step.guessed, *(value for value, _ in step.defines.values()), *step.sizes]
                measure = _OnShapes(functools.partial(self._measure, step))
                return Invocation(measure, self._named(read), self._named(step.defines))
            case plan.Branch(condition, bodies, outputs):
                branch = control_flow.If(self._name(condition), *map(self._body, bodies))
                read = [condition, *bodies[0].captured, *bodies[1].captured]
                return Invocation(branch, self._named(read), _numbered(outputs))
            case plan.Loop():
                return self._loop(step)

    def _loop(self, step: plan.Loop) -> Invocation:
        outputs, body = _numbered(step.outputs), step.body
        loop = control_flow.Loop(
            self._body(body),
            [self._name(value) for value in body.parameters],
            body.parameters[0].sizes,
            count=None if step.limit is None else self._name(step.limit),
            condition=None if step.condition is None else self._name(step.condition),
            carried={name: self._name(value) for name, value in zip(outputs, step.carried)},
            scanned=[Along(self._name(value), axis, backward) for value, axis, backward in step.scanned],
            stacked=[Along(name, *along) for name, along in zip(list(outputs)[len(step.carried) :], step.stacked)],
            empty=lambda name, inputs: self._empty(outputs[name], inputs),
        )
        scanned = [value for value, _, _ in step.scanned]
        read = [step.limit, step.condition, *step.carried, *scanned, *body.captured, *step.sizes]
        return Invocation(loop, self._named(read), outputs)

    def _sizes(self, names: Iterable[str], inputs: Buffers) -> dict[str, int]:
        """One that is not among the inputs counts something that never happened, so it is 0."""
        return {name: inputs[self._name(name)].shape[0] if self._name(name) in inputs else 0 for name in names}

    def _empty(self, value: Value, inputs: Buffers) -> Array:
        if value.data_type == OPAQUE:
            return np.zeros(0, np.float32)
        type = STORAGE.get(value.data_type, "object" if value.data_type == "string" else value.data_type)
        return np.zeros([dims.evaluate(dim, self._sizes(plan.names_of([value]), inputs)) for dim in value.shape], type)

    def _measure(self, step: plan.Measure, inputs: Buffers) -> dict[str, Array]:
        names = self._names
        for value, op in step.guessed.items():
            if inputs[names[value]].ndim != value.rank:
                raise WrongGuess((op, "rank"))
        new = {name: inputs[names[value]].shape[axis] for name, (value, axis) in step.defines.items()}
        sizes = new | self._sizes(step.sizes, inputs)
        for value, op in step.guessed.items():
            if inputs[names[value]].shape != tuple([dims.evaluate(dim, sizes) for dim in value.shape]):
                raise WrongGuess((op, "sizes"))
        for condition in step.conditions:
            if not condition.holds(sizes):
                raise WrongGuess(condition)
        return {names[name]: np.zeros(size, np.float32) for name, size in new.items()}


class _OnShapes(Executable):
    """Reads only the shapes of its inputs, so they stay where they are."""

    def __init__(self, function: Callable[[Buffers], Mapping[str, Array]]) -> None:
        self._function = function

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        for name, array in self._function(inputs).items():
            outputs[name].hold(array)


def _numbered(values: Iterable[Value]) -> dict[str, Value]:
    return {str(index): value for index, value in enumerate(values)}
