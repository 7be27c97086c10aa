"""A graph that is ready to run at any size of its dynamic dimensions.

A general executable serves all sizes, where a backend takes dynamic dimensions. Otherwise each shape gets its own. With
`"auto"` and `"fastest"`, a second backend may then take over the shapes that keep coming.
"""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..autotune.candidates import Candidates
from ..autotune.inputs import larger_batch, made_up_inputs, smaller_inputs
from ..autotune.lazy_list import LazyList
from ..autotune.select import CheckedOnce, Feeds, fastest
from ..autotune.takeover import Takeover
from ..backends.base import Backend
from ..cache.folders import building_for
from ..errors import FallbackWarning, NotSupportedError, OperationError
from ..file_changes import check_mappings
from ..importers.hub import name_of
from ..importers.index_checks import IndexChecks
from ..ir import dims
from ..ir.graph import Graph, Origin, SourceGraph
from ..placement import Kind, Site
from ..runtime.boundary import PastLimit
from ..runtime.executable import Buffers, DeviceLost, Executable
from ..runtime.program import Program
from ..signature import Signature
from ..warner import Warner
from .alternatives import alternatives
from .empty import for_sizes, never_empty
from .fixed_inputs import FixedInputs
from .lowered import describe_refusals
from .program import compile_graph
from .shape_cache import ShapeCache

_MODELS = (".gguf", ".onnx", ".safetensors", ".tflite")


class CompiledGraph(Executable):
    """Checks the inputs, finds or compiles the executable for their shapes, and tells where each operator ran."""

    def __init__(
        self,
        source: SourceGraph,
        candidates: Candidates,
        warn: Warner,
        why_one_shape: str = "",
        checks: IndexChecks | FixedInputs | None = None,
    ) -> None:
        """`why_one_shape` is for a graph that was translated for one set of shapes alone."""
        self.source, graph = source, source.graph
        self.signature, self.output_names = Signature(graph.inputs, source.conditions), graph.outputs.keys()
        self._is_dynamic = bool(graph.dimension_names())
        self._candidates = candidates.with_each(lambda b: b.for_many_shapes()) if self._is_dynamic else candidates
        self._autotunes = candidates.policy == "fastest" and len(candidates.chains) > 1
        self._warn, self._warn_of_fallback = warn, functools.partial(warn, FallbackWarning)
        self._why_one_shape, self._checks = why_one_shape, checks
        self._why_not_general = f"{candidates.first.name} needs numbers for dimensions"
        names = (name_of(f.parent if f.suffix == ".safetensors" else f) for f in source.files if f.suffix in _MODELS)
        self._model = next(names, None)
        self._general: Program | None = None  # Serves every shape, or the only one.
        self._never_empty: set[dims.Dim] = set()  # The sizes that it cannot take to be 0.
        self._takeovers: Sequence[Takeover] = ()  # Each is tried against the winner of those before it.
        self._by_shape: ShapeCache[Program] = ShapeCache()
        self._recent: tuple[Mapping[str, int] | None, Any] = None, None  # Sizes, and the program that they settled on.
        self._sites: Mapping[Origin, Site] | None = None  # Those of the last run.
        self._lock = threading.Lock()
        for weight in graph.weights():
            if weight.location is not None:  # Maps its file, so that a missing or short one fails now and not at a run.
                weight.stored_bytes()
        ends = graph.outputs.values() if self._is_dynamic else (*graph.inputs.values(), *graph.outputs.values())
        has_empty_ends = any(0 in value.shape for value in ends)
        # With dynamic dimensions the autotuner waits for the first run, so that it has the user's own inputs.
        self._awaits_inputs = self._is_dynamic and self._autotunes and not has_empty_ends
        with building_for(self._model):
            if not (has_empty_ends or self._awaits_inputs):
                self._compile_general({}, None)
            if not self._is_dynamic or self._general is not None:
                self._report(self._general or self.program({}))

    @property
    def held_bytes(self) -> int:  # type: ignore[override]
        return self._by_shape.held_bytes + (self._general.held_bytes if self._general else 0)

    def run(self, inputs: Any) -> Feeds:
        """Takes inputs as a user gives them."""
        feeds, sizes = self.signature.read(inputs)
        if self._checks is not None:
            self._checks.verify(feeds, sizes)
        recent_sizes, program = self._recent
        if recent_sizes is not sizes or program.sites is not self._sites:
            program = self.program(sizes, feeds)
        try:
            return program.executable.run(feeds)
        except PastLimit as error:
            return self._past_limit(error, sizes).run(feeds)

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        check_mappings()
        sizes = self.signature.sizes(inputs)
        if (checks := self._checks) is not None:
            checks.verify({name: inputs[name].on_host() for name in checks.inputs}, sizes)
        is_on_host = self._awaits_inputs and all(buffer.device is None for buffer in inputs.values())
        program = self.program(sizes, {name: b.on_host() for name, b in inputs.items()} if is_on_host else None)
        try:
            program.executable.dispatch(inputs, outputs)
        except PastLimit as error:
            self._past_limit(error, sizes).dispatch(inputs, outputs)
        check_mappings()

    def program(self, sizes: Mapping[str, int], feeds: Feeds | None = None) -> Program:
        """The one for these sizes. `feeds` are the inputs of the run, if they are on the host."""
        recent_sizes, program = self._recent
        is_settled = True
        if recent_sizes != sizes:
            with building_for(self._model):
                program, is_settled = self._find(sizes, feeds)
        if is_settled:
            self._recent = sizes, program
        if program.sites is not self._sites:
            self._report(program)
        return program

    def sites(self) -> list[tuple[Origin, Site]]:
        """Of every operator as it was written, in the last run."""
        live = {node.origin for node in self.source.graph.nodes}
        return [(origin, self._site(origin) if origin in live else Site(Kind.UNUSED)) for origin in self.source.origins]

    def _find(self, sizes: Mapping[str, int], feeds: Feeds | None) -> tuple[Program, bool]:
        """And whether that is the last word on these sizes."""
        graph = self.source.graph
        if self._awaits_inputs:
            with self._lock:
                # An empty input says nothing about speed, so the default backend serves until another comes.
                if self._awaits_inputs and (all(sizes.values()) or self._general is None):
                    self._compile_general(sizes, feeds)
                    self._awaits_inputs = not all(sizes.values())
        if self._general is None or not all(dims.evaluate(dim, sizes) for dim in self._never_empty):
            program = self._by_shape.get(
                lambda: tuple(sorted(sizes.items())),
                lambda: for_sizes(graph, sizes, lambda fixed: self._choose(fixed, {}, None)[1]),
            )
            return program, True
        program = self._general
        for takeover in self._takeovers:
            if (found := self._by_shape.find(key := takeover.key(sizes))) is None:
                if (found := takeover.verdict(program, sizes, lambda: feeds or made_up_inputs(graph, sizes))) is None:
                    return takeover.meanwhile(program), False
                self._by_shape.keep(key, found)
            program = found
        return program, True

    def _compile_general(self, sizes: Mapping[str, int], feeds: Feeds | None) -> None:
        graph = self.source.graph
        if self._is_dynamic and not self._candidates.taking_dynamic_dimensions():
            return
        try:
            backend, general = self._choose(graph, sizes, feeds)
        except (NotSupportedError, dims.NeedsNumber, OperationError) as error:
            is_failure = isinstance(error, OperationError) and self._candidates.policy != "auto"
            if not self._is_dynamic or is_failure or isinstance(error, DeviceLost):
                raise
            self._why_not_general = f"with dynamic dimensions, {error}"
        else:
            takeover = functools.partial(Takeover, graph, warn=self._warn_of_fallback)
            self._takeovers = LazyList(map(takeover, alternatives(graph, self._candidates, backend)))
            self._never_empty, self._general, self._recent = never_empty(graph, backend), general, (None, None)

    def _choose(self, graph: Graph, sizes: Mapping[str, int], feeds: Feeds | None) -> tuple[Backend, Program]:
        """The backend that the context's policy picks for a graph, and what it compiles."""
        candidates, is_dynamic = self._candidates, bool(graph.dimension_names())
        chains = candidates.taking_dynamic_dimensions() if is_dynamic else candidates.chains
        compile = functools.partial(compile_graph, graph)
        if self._autotunes and all(sizes.values()):
            feeds = feeds or made_up_inputs(graph, sizes)
            around = graph, self.source.conditions, sizes, feeds
            return fastest(graph, chains, compile, feeds, smaller_inputs(*around), lambda: larger_batch(*around))
        failures: list[str] = []
        for chain in chains:
            try:
                program = compile(chain)
                break
            except (OperationError, NotSupportedError, dims.NeedsNumber) as error:
                may_go_on = is_dynamic or isinstance(error, OperationError)
                if isinstance(error, DeviceLost) or not may_go_on or chain is chains[-1]:
                    raise
                failures.append(f"{chain[0]} failed to compile: {error}")
        if failures and not is_dynamic:
            self._warn_of_fallback(f"using {chain[0]}, because {'; '.join(failures)}")
            program = program.as_fallback("; ".join(failures))
        if not chain[0].proven and candidates.policy == "auto" and (on_cpu := candidates.proven_on_the_cpu()):
            checked = CheckedOnce(graph, program, str(chain[0]), lambda: compile(on_cpu), self._warn_of_fallback)
            program = program._replace(executable=checked)
        return chain[0], program

    def _past_limit(self, error: PastLimit, sizes: Mapping[str, int]) -> Executable:
        """Inputs are checked before anything runs, so the first try has changed nothing."""
        if not self._candidates.fallback:
            raise OverflowError(*error.args) from None
        cause = str(error)
        program = self._on_the_cpu.program(sizes).as_fallback(cause)
        self._sites = program.sites
        self._warn_of_fallback(f"falling back to the CPU in runs like this one: {cause}")
        return program.executable

    @functools.cached_property
    def _on_the_cpu(self) -> "CompiledGraph":
        chain = [b for b in self._candidates.chains[0] if b.device == "cpu" and b.name not in ("coreml", "openvino")]
        return CompiledGraph(self.source, Candidates("named", [chain], False, None), self._warn)

    def _site(self, origin: Origin) -> Site:
        if self._sites is None:
            return Site(Kind.PENDING)
        site = self._sites.get(origin, Site(Kind.EMPTY))
        if missing_device := self._candidates.missing_device:
            site = site.as_fallback(missing_device)
        why = self._why_one_shape or (self._is_dynamic and self._general is None and self._why_not_general)
        return site.noting(f"built for each shape: {why}") if why else site

    def _report(self, program: Program) -> None:
        self._sites = program.sites
        causes = [self._candidates.missing_device] if self._candidates.missing_device else []
        if program.refused:
            causes.append(f"{self._candidates.first.name} has {describe_refusals(program.refused)}")
        if causes:
            self._warn_of_fallback(f"falling back to the CPU: {'; '.join(causes)}")
        if self._by_shape.keeps_missing:
            self._warn.of_rebuilding(self._why_not_general)
