"""Runs a graph at every size of its named dimensions: in one build if the backend can, else in one for each shape."""

import functools

import numpy as np

from ..errors import NotSupportedError
from ..ir import dims
from ..ir.data_types import STORAGE, Array
from ..ir.graph import Graph
from ..passes.legalize.ranks import ELEMENTWISE
from ..passes.specialize import specialize
from ..runtime.executable import Executable
from .auto import Warn, compile_for_all_shapes, compile_for_one_shape
from .candidates import Candidates
from .kept import KeptBuilds
from .program import Program

# Runtimes are trusted with an empty operand only in these. Elsewhere they fail, or each has its own answer.
_SAFE_WHEN_EMPTY = ELEMENTWISE | {"concat", "expand", "reshape", "slice", "split", "transpose", "_arange"}


class Builds:
    """The compiled forms of one graph."""

    def __init__(self, graph: Graph, candidates: Candidates, warn: Warn) -> None:
        self.graph = graph
        self.general: Program | None = None  # Serves every shape.
        self.why_for_each_shape = f"{candidates.first.name} needs numbers for dimensions"
        if graph.dimension_names():
            chains = [[backend.for_many_shapes() for backend in chain] for chain in candidates.chains]
            candidates = candidates._replace(chains=chains)
        self._compile = functools.partial(compile_for_one_shape, candidates=candidates, warn=warn)
        self.by_sizes: KeptBuilds[Program] = KeptBuilds()
        self._never_empty = {
            dim
            for node in graph.nodes
            if node.op not in _SAFE_WHEN_EMPTY
            for value in (*(node.inputs[:1] if node.op == "_cached_attention" else node.inputs), *node.outputs)
            for dim in value.shape
            if not isinstance(dim, int)
        }
        has_empty_ends = any(0 in value.shape for value in (*graph.inputs.values(), *graph.outputs.values()))
        if not graph.dimension_names():
            self.general = self._compile_for({}) if has_empty_ends else self._compile(graph)
        elif not any(0 in value.shape for value in graph.outputs.values()):
            try:
                self.general = compile_for_all_shapes(graph, candidates)
            except (NotSupportedError, dims.NeedsNumber) as error:
                self.why_for_each_shape = f"with named dimensions, {error}"

    def program(self, sizes: dict[str, int]) -> Program:
        if self.general is not None and (not sizes or all(dims.evaluate(dim, sizes) for dim in self._never_empty)):
            return self.general
        return self.by_sizes.get(lambda: tuple(sorted(sizes.items())), lambda: self._compile_for(sizes))

    def _compile_for(self, sizes: dict[str, int]) -> Program:
        fixed = specialize(self.graph, sizes)
        program = self._compile(fixed) if fixed.outputs else Program(_Nothing(), {}, {})
        if len(fixed.inputs) + len(fixed.outputs) == len(self.graph.inputs) + len(self.graph.outputs):
            return program
        return program._replace(executable=_AroundEmpty(self.graph, sizes, fixed, program.executable))


class _Nothing(Executable):
    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return {}


class _AroundEmpty(Executable):
    """Keeps empty inputs from a build that has left them out, and supplies the empty outputs."""

    def __init__(self, graph: Graph, sizes: dict[str, int], fixed: Graph, executable: Executable) -> None:
        self._graph, self._sizes, self._fixed, self._executable = graph, sizes, fixed, executable

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        results = self._executable.run({name: inputs[name] for name in self._fixed.inputs})
        for name, value in self._graph.outputs.items():
            if name not in results:
                results[name] = np.zeros(
                    [dims.evaluate(dim, self._sizes) for dim in value.shape], STORAGE[value.data_type]
                )
        return {name: results[name] for name in self._graph.outputs}
