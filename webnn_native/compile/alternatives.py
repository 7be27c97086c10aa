"""Which backends may take over a graph's shapes from the one that serves it at first."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from ..autotune.candidates import Candidates
from ..autotune.takeover import Alternative
from ..autotune.timing import LEAST_LEAD
from ..backends.base import Backend
from ..errors import NotSupportedError
from ..ir.graph import Graph
from ..runtime.program import Program
from .empty import for_sizes
from .program import compile_graph

_LEAST_NODES_FOR_A_RIVAL = 8  # A smaller graph's time is that of its copies, on any runtime.
_MOST_LEFT_TO_THE_CPU = 0.25


def alternatives(graph: Graph, candidates: Candidates, serving: Backend) -> Iterator[Alternative]:
    """In the order in which they are tried. Reading on may start another runtime."""
    first, is_dynamic = candidates.first, bool(graph.dimension_names())

    def for_each_shape(chain: Sequence[Backend], sizes: Mapping[str, int]) -> Program:
        return for_sizes(graph, sizes, lambda fixed: compile_graph(fixed, chain))

    def unasked(chain: Sequence[Backend], sizes: Mapping[str, int]) -> Program:
        """The little that it may leave to the CPU is worth no warning. The placement tells."""
        program = for_each_shape(chain, sizes)
        if len(program.refused) > _MOST_LEFT_TO_THE_CPU * len(program.sites):
            raise NotSupportedError("it would leave much of the graph to the CPU")
        return program._replace(refused={})

    on_first = functools.partial(for_each_shape, candidates.chains[0])
    if candidates.policy == "fastest":  # The best accelerator, if the autotuner could not include it.
        if is_dynamic and len(candidates.chains) > 1 and first.device != "cpu" and not first.takes_dynamic_dimensions:
            yield Alternative(first, on_first, True, 1 - LEAST_LEAD, is_expected=True)
        return
    cpu = candidates.cpu_to_beat()
    if is_dynamic and serving is not first:
        yield Alternative(first, on_first, True, None if cpu is None else 1, is_expected=True)
    elif cpu is not None and serving.device == "gpu":
        yield Alternative(cpu, lambda _: compile_graph(graph, [cpu]), False, 1)
    for rival in candidates.rivals if len(graph.nodes) >= _LEAST_NODES_FOR_A_RIVAL else ():
        yield Alternative(rival[0], functools.partial(unasked, rival), True, 1 - LEAST_LEAD)
