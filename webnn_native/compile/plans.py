"""A translation that is ready to run: its pieces compiled, and chained with the steps on the host."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import FallbackWarning
from ..importers import plan
from ..importers.index_checks import IndexChecks
from ..importers.plan import Slot, Translation, WrongGuess
from ..ir import dims
from ..ir.data_types import STORAGE, Array
from ..ir.graph import Origin, Value
from ..ir.weights import Weight
from ..placement import Kind, Site
from ..runtime import control_flow
from ..runtime.control_flow import Along
from ..runtime.executable import Executable
from ..runtime.plan import Plan, Step
from ..signature import OPAQUE, Signature
from .candidates import Candidates
from .graphs import CompiledGraph
from .host import Host, OnHost
from .warner import Warner

_MAX_NAMED_IN_WARNING = 8


class CheckedGraph:
    """A graph whose indices have to be in range."""

    def __init__(self, graph: CompiledGraph, checks: IndexChecks) -> None:
        self._graph, self._checks = graph, checks
        self.sites = graph.sites

    @property
    def held_bytes(self) -> int:
        return self._graph.held_bytes

    def run(self, inputs: Any) -> dict[str, Array]:
        feeds, sizes = self._checked(inputs)
        return self._graph.executable(sizes, feeds).run(feeds)

    def warmup(self, inputs: Any) -> None:
        self._graph.warmup(self._checked(inputs)[0])

    def _checked(self, inputs: Any) -> tuple[dict[str, Array], dict[str, int]]:
        feeds, sizes = self._graph.signature.read(inputs)
        self._checks.verify(feeds, sizes)
        return feeds, sizes


def checked(graph: CompiledGraph, checks: IndexChecks | None) -> CompiledGraph | CheckedGraph:
    return graph if checks is None else CheckedGraph(graph, checks)


class CompiledPlan:
    """Like a `CompiledGraph`, for a translation that has steps."""

    def __init__(self, translation: Translation, candidates: Candidates, host: Host, warn: Warner, why: str) -> None:
        """`why` is for one that was translated for one set of shapes alone."""
        assert translation.body is not None
        self._source, self._on_host = translation.source, translation.on_host or {}
        self._interface = interface = translation.source.graph
        self._signature = Signature(interface.inputs, translation.source.conditions)
        if operators := list(dict.fromkeys(origin.op for origin in self._on_host)):
            more = ", ..." if len(operators) > _MAX_NAMED_IN_WARNING else ""
            listed = ", ".join(operators[:_MAX_NAMED_IN_WARNING]) + more
            warn(FallbackWarning, f"falling back to the host for what WebNN cannot express: {listed}")
        self._names: dict[Slot, str] = {}
        self._graphs: dict[int, CompiledGraph | CheckedGraph] = {}  # These two are by the steps' identities.
        self._hosted: dict[int, Executable] = {}
        input_names = {value: name for name, value in interface.inputs.items()}
        for step in plan.walk(translation.body):
            if isinstance(step, plan.Piece):
                self._graphs[id(step)] = checked(CompiledGraph(step.source, candidates, warn, why), step.index_checks)
            elif isinstance(step, plan.HostStep):
                own = {name: input_names[value] for name, value in step.inputs.items() if value in input_names}
                self._hosted[id(step)] = OnHost(step, host, own)
        self._plan, self._warming_plan = (self._body(translation.body, warms) for warms in (False, True))

    @property
    def held_bytes(self) -> int:
        return sum(graph.held_bytes for graph in self._graphs.values())

    def run(self, inputs: Any) -> dict[str, Array]:
        return self._through(self._plan, inputs)

    def warmup(self, inputs: Any) -> None:
        self._through(self._warming_plan, inputs)

    def sites(self) -> list[tuple[Origin, Site]]:
        sites = {origin: site for graph in self._graphs.values() for origin, site in graph.sites()}
        sites.update((origin, Site(Kind.FALLBACK, why, "host", "cpu")) for origin, why in self._on_host.items())
        return [(origin, sites.get(origin, Site(Kind.UNUSED))) for origin in self._source.origins]

    def _through(self, executable: Executable, inputs: Any) -> dict[str, Array]:
        feeds = self._signature.read(inputs)[0]
        results = executable.run({self._names[value]: feeds[name] for name, value in self._interface.inputs.items()})
        return dict(zip(self._interface.outputs, results.values()))

    def _name(self, slot: Slot) -> str:
        return self._names.setdefault(slot, str(len(self._names)))

    def _named(self, slots: Iterable[Slot | None]) -> dict[str, Slot]:
        return {self._name(slot): slot for slot in slots if slot is not None}

    def _body(self, body: plan.Body, warms: bool) -> Plan:
        steps = [self._step(step, warms) for step in body.steps]
        read = [*body.results, *(slot for step in steps for slot in step.inputs.values())]
        constants: dict[Hashable, Weight] = {s: s.weight for s in read if isinstance(s, Value) and s.weight is not None}
        return Plan(self._named([*body.parameters, *body.captured]), steps, _numbered(body.results), constants)

    def _step(self, step: plan.Step, warms: bool) -> Step:
        match step:
            case plan.Piece():
                graph = self._graphs[id(step)]
                run = functools.partial(_warm_and_run, graph) if warms else graph.run
                return Step(_Function(run), step.inputs, step.source.graph.outputs)
            case plan.HostStep():
                return Step(self._hosted[id(step)], step.inputs, step.outputs)
            case plan.Filled(output, array):
                fill = _Function(lambda inputs: {"0": self._empty(output, inputs) if array is None else array.copy()})
                return Step(fill, self._named(plan.names_of([output])), _numbered([output]))
            case plan.Measure():
                read: list[Slot] = [*step.guessed, *(value for value, _ in step.defines.values()), *step.sizes]
                return Step(
                    _Function(functools.partial(self._measure, step)), self._named(read), self._named(step.defines)
                )
            case plan.Branch(condition, bodies, outputs):
                branch = control_flow.If(self._name(condition), *(self._body(body, warms) for body in bodies))
                return Step(
                    branch, self._named([condition, *bodies[0].captured, *bodies[1].captured]), _numbered(outputs)
                )
            case plan.Loop():
                return self._loop(step, warms)

    def _loop(self, step: plan.Loop, warms: bool) -> Step:
        outputs, body = _numbered(step.outputs), step.body
        loop = control_flow.Loop(
            self._body(body, warms),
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
        return Step(loop, self._named(read), outputs)

    def _empty(self, value: Value, inputs: Mapping[str, Array]) -> Array:
        """A size that is not among the inputs counts something that never happened, so it is 0."""
        sizes = {name: len(inputs.get(self._name(name), ())) for name in plan.names_of([value])}
        if value.data_type == OPAQUE:
            return np.zeros(0, np.float32)
        type = STORAGE.get(value.data_type, "object" if value.data_type == "string" else value.data_type)
        return np.zeros([dims.evaluate(dim, sizes) for dim in value.shape], type)

    def _measure(self, step: plan.Measure, inputs: dict[str, Array]) -> dict[str, Array]:
        names = self._names
        for value, op in step.guessed.items():
            if inputs[names[value]].ndim != value.rank:
                raise WrongGuess((op, "rank"))
        new = {name: inputs[names[value]].shape[axis] for name, (value, axis) in step.defines.items()}
        sizes = new | {name: len(inputs[names[name]]) for name in step.sizes}
        for value, op in step.guessed.items():
            if inputs[names[value]].shape != tuple([dims.evaluate(dim, sizes) for dim in value.shape]):
                raise WrongGuess((op, "sizes"))
        for condition in step.conditions:
            if not condition.holds(sizes):
                raise WrongGuess(condition)
        return {names[name]: np.zeros(size, np.float32) for name, size in new.items()}


class _Function(Executable):
    def __init__(self, function: Callable[[dict[str, Array]], dict[str, Array]]) -> None:
        self._function = function

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return self._function(inputs)


def _warm_and_run(graph: CompiledGraph | CheckedGraph, inputs: dict[str, Array]) -> dict[str, Array]:
    graph.warmup(inputs)
    return graph.run(inputs)


def _numbered(values: Iterable[Value]) -> dict[str, Value]:
    return {str(index): value for index, value in enumerate(values)}
