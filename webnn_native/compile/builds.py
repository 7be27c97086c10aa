"""Which build of a graph serves which sizes of its named dimensions.

A general build serves them all, where a backend takes named dimensions. Otherwise each shape gets its own. With
`"auto"` and `"fastest"`, a second backend may then take over the shapes that keep coming; see `challenge`.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..backends.base import Backend
from ..errors import NotSupportedError, OperationError
from ..ir import dims
from ..ir.data_types import STORAGE, Array
from ..ir.graph import Graph, SourceGraph
from ..passes.legalize.ranks import ELEMENTWISE
from ..runtime.executable import DeviceLost, Executable
from .auto import Warn, chain_on_the_cpu, checked_if_unproven, first_that_works
from .candidates import Candidates
from .challenge import CLEARLY_SLOWER, Challenge, Challenger
from .kept import KeptBuilds
from .measuring import made_up_inputs, smaller_inputs
from .program import Program, compile_graph
from .race import fastest
from .timing import LEAST_LEAD

# Runtimes are trusted with an empty operand only in these. Elsewhere they fail, or each has its own answer.
_SAFE_WHEN_EMPTY = ELEMENTWISE | {"concat", "expand", "reshape", "slice", "split", "transpose", "_arange"}

Feeds = dict[str, Array]


class Builds:
    def __init__(self, source: SourceGraph, candidates: Candidates, warn: Warn) -> None:
        self.graph = graph = source.graph
        self.general: Program | None = None  # Serves every shape, or the only one.
        self.why_for_each_shape = f"{candidates.first.name} needs numbers for dimensions"
        self.by_sizes: KeptBuilds[Program] = KeptBuilds()
        self._is_named = bool(graph.dimension_names())
        self._candidates = candidates.for_many_shapes() if self._is_named else candidates
        self._races = candidates.policy == "fastest" and len(candidates.chains) > 1
        self._warn, self._conditions = warn, source.conditions
        self._challenge: Challenge | None = None
        self._never_empty: set[dims.Dim] = set()
        self._last_served: tuple[set[dims.Dim], dict[str, int]] | None = None
        self._awaits_race = False
        self._lock = threading.Lock()
        if not self._is_named:
            has_empty_ends = any(0 in value.shape for value in (*graph.inputs.values(), *graph.outputs.values()))
            self.general = _for_sizes(graph, {}, self._compile_fixed) if has_empty_ends else self._compile_fixed(graph)
            self._challenge = None if has_empty_ends else self._challenge_to(self.general)
        elif not any(0 in value.shape for value in graph.outputs.values()):
            # A race waits for the first run, so that it has the user's own inputs.
            self._awaits_race = self._races
            self._adopt_general(None if self._races else self._first_general())

    @property
    def is_for_each_shape(self) -> bool:
        return self.general is None and not self._awaits_race

    def settled(self, sizes: dict[str, int]) -> Program | None:
        """The general build, if it serves these sizes and nothing is left to decide. It is on the path of every run."""
        if self._challenge is None and (not sizes or self._serves(sizes)):
            return self.general
        return None

    def _serves(self, sizes: dict[str, int]) -> bool:
        if (last := self._last_served) is None or last[0] is not self._never_empty or last[1] != sizes:
            if not all(dims.evaluate(dim, sizes) for dim in self._never_empty):
                return False
            self._last_served = self._never_empty, sizes
        return True

    def program(self, sizes: dict[str, int], feeds: Feeds | None = None, waits: bool = False) -> Program:
        """`feeds` are the inputs of the run, if they are on the host. With `waits`, nothing is left for later."""
        if self._awaits_race and all(sizes.values()):
            self._race(sizes, feeds or made_up_inputs(self.graph, sizes))
        general = self.general
        if general is None and self._awaits_race:  # An empty input says nothing about speed.
            general = self._stand_in
        if general is None or not self._serves(sizes):
            return self.by_sizes.get(
                lambda: tuple(sorted(sizes.items())), lambda: _for_sizes(self.graph, sizes, self._compile_fixed)
            )
        if self._challenge is None:
            return general
        return self._challenge.program(sizes, lambda: feeds or made_up_inputs(self.graph, sizes), waits)

    @functools.cached_property
    def _stand_in(self) -> Program | None:
        """What serves until the race."""
        program = self._first_general()
        self._never_empty = _never_empty(self.graph, program and program.backend)
        return program

    def _compile_fixed(self, graph: Graph) -> Program:
        if self._races:
            return fastest(graph, self._candidates.chains, made_up_inputs(graph, {}))
        if self._candidates.policy == "named":
            return compile_graph(graph, self._candidates.chains[0])
        return first_that_works(graph, self._candidates, self._warn)

    def _taking_names(self) -> Iterator[Backend]:
        candidates = self._candidates
        for backend in (chain[0] for chain in candidates.chains):
            if backend.takes_named_dimensions and not (
                candidates.device_is_demanded and backend.device != candidates.first.device
            ):
                yield backend

    def _first_general(self) -> Program | None:
        for backend in self._taking_names():
            try:
                program = compile_graph(self.graph, [backend])
            except (NotSupportedError, dims.NeedsNumber) as error:
                self.why_for_each_shape = f"with named dimensions, {error}"
            except OperationError as error:
                if isinstance(error, DeviceLost) or self._candidates.policy == "named":
                    raise
                self.why_for_each_shape = f"with named dimensions, {backend} failed to compile: {error}"
            else:
                return checked_if_unproven(self.graph, program, backend, self._candidates, self._warn)
        return None

    def _race(self, sizes: dict[str, int], feeds: Feeds) -> None:
        with self._lock:
            if not self._awaits_race:
                return
            general, chains = None, [[backend] for backend in self._taking_names()]
            nearby = smaller_inputs(self.graph, self._conditions, sizes, feeds)
            try:
                general = fastest(self.graph, chains, feeds, nearby) if chains else None
            except (NotSupportedError, dims.NeedsNumber) as error:
                self.why_for_each_shape = f"with named dimensions, {error}"
            self._adopt_general(general)
            self._awaits_race = False
            vars(self).pop("_stand_in", None)

    def _adopt_general(self, general: Program | None) -> None:
        if general is not None:
            self._never_empty = _never_empty(self.graph, general.backend)
            self._challenge = self._challenge_to(general)
            self.general = general

    def _challenge_to(self, incumbent: Program) -> Challenge | None:
        challenger = self._challenger_to(incumbent.backend) if incumbent.backend else None
        return challenger and Challenge(self.graph, incumbent, challenger, self._warn)

    def _challenger_to(self, serving: Backend) -> Challenger | None:
        graph, candidates = self.graph, self._candidates

        def for_each_shape(chain: Sequence[Backend], allowance: float | None) -> Challenger:
            compile = functools.partial(compile_graph, backends=chain)
            return Challenger(chain[0], lambda sizes: _for_sizes(graph, sizes, compile), True, allowance)

        first = candidates.chains[0]
        if self._is_named and self._races:
            # The best accelerator, if the race could not include it.
            is_untried = first[0].device != "cpu" and not first[0].takes_named_dimensions
            return for_each_shape(first, 1 - LEAST_LEAD) if is_untried else None
        is_exempt = first[0].is_software or candidates.device_is_demanded or candidates.policy != "auto"
        if self._is_named and serving is not first[0]:
            return for_each_shape(first, None if is_exempt or first[0].device != "gpu" else CLEARLY_SLOWER)
        if serving.device != "gpu" or is_exempt or (on_cpu := chain_on_the_cpu(candidates)) is None:
            return None
        return Challenger(on_cpu[0], lambda _: compile_graph(graph, on_cpu[:1]), False, 1 / CLEARLY_SLOWER)


def _never_empty(graph: Graph, backend: Backend | None) -> set[dims.Dim]:
    """The sizes that a general build cannot take to be 0."""
    safe = _SAFE_WHEN_EMPTY if backend and backend.takes_empty_operands else frozenset()
    values = [
        value
        for node in graph.nodes
        if node.op not in safe
        for value in (*(node.inputs[:1] if safe and node.op == "_cached_attention" else node.inputs), *node.outputs)
    ]
    return {
        dim
        for value in (*values, *(() if safe else graph.inputs.values()))
        for dim in value.shape
        if not isinstance(dim, int)
    }


def _for_sizes(graph: Graph, sizes: Mapping[str, int], compile: Callable[[Graph], Program]) -> Program:
    from ..passes.specialize import specialize

    fixed = specialize(graph, sizes)
    program = compile(fixed) if fixed.outputs else Program(_Nothing(), {}, {})
    if len(fixed.inputs) + len(fixed.outputs) == len(graph.inputs) + len(graph.outputs):
        return program
    return program._replace(executable=_AroundEmpty(graph, sizes, fixed, program.executable))


class _Nothing(Executable):
    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return {}


class _AroundEmpty(Executable):
    """Keeps empty inputs from a build that has left them out, and supplies the empty outputs."""

    def __init__(self, graph: Graph, sizes: Mapping[str, int], fixed: Graph, executable: Executable) -> None:
        self._graph, self._sizes, self._fixed, self._executable = graph, sizes, fixed, executable

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        results = self._executable.run({name: inputs[name] for name in self._fixed.inputs})
        for name, value in self._graph.outputs.items():
            if name not in results:
                results[name] = np.zeros(
                    [dims.evaluate(dim, self._sizes) for dim in value.shape], STORAGE[value.data_type]
                )
        return {name: results[name] for name in self._graph.outputs}
