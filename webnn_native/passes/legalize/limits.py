"""`op_support_limits`, found by legalising sample calls against a backend's table."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ...ir.data_types import ALL
from ...ir.graph import Graph, Node, Value
from ...ops import OPERATORS
from ...ops.call import MAX_DIMENSION, MAX_RANK
from ...ops.samples import sample_graphs, second_types
from ..target import Target
from .integer_limits import limit_inputs
from .legalizer import legalize
from .narrowing import narrow


def support_limits(target: Target | None) -> dict[str, Any]:
    """The limits of a target; None stands for a backend that runs everything."""
    limits: dict[str, Any] = {
        "preferred_input_layout": "nchw" if target is None else target.layout,
        "max_tensor_byte_length": MAX_DIMENSION * 8,
    }
    everything: list[Value] = []
    for op in OPERATORS:
        by_role: dict[str, list[Value]] = {}
        for graph in _samples(op):
            by_role |= {role: [] for role, _ in _operands(graph.nodes[0])}
        for graph in supported_samples(op, target):
            for role, value in _operands(graph.nodes[0]):
                by_role[role].append(value)
                everything.append(value)
        limits[op] = {role: _tensor_limits(values) for role, values in by_role.items()}
    return limits | {kind: _tensor_limits(everything) for kind in ("input", "constant", "output")}


def supported_samples(op: str, target: Target | None) -> list[Graph]:
    """The samples of the types and ranks to claim.

    Limits list types and ranks apart, which promises every pairing of them. So the ranks are those of the first
    type that works, and another type is claimed only if it works at all of them.
    """
    samples = {
        key: graphs
        for key in itertools.product(ALL, second_types(op), range(MAX_RANK + 1))
        if (graphs := sample_graphs(op, *key))
    }
    working = [
        key for key, graphs in samples.items() if target is None or all(_runs(graph, target) for graph in graphs)
    ]
    if not working:
        return []
    works = set(working)
    first_type, first_second, lowest = working[0]
    ranks = list(itertools.takewhile(lambda rank: (first_type, first_second, rank) in works, itertools.count(lowest)))
    seconds = [second for second in second_types(op) if works >= set(itertools.product([first_type], [second], ranks))]
    types = [data_type for data_type in ALL if works >= set(itertools.product([data_type], seconds, ranks))]
    return [graph for key in itertools.product(types, seconds, ranks) for graph in samples[key]]


def _runs(graph: Graph, target: Target) -> bool:
    narrowed = narrow(graph, target)
    legal, refused = legalize(narrowed.graph, narrowed.target)
    return not (narrowed.refused or refused or limit_inputs(legal, target).refused)


def _samples(op: str) -> Iterator[Graph]:
    """Enough valid calls to learn the names of the operator's operands, whatever the backend."""
    for data_type, rank in itertools.product(("float32", "uint8"), (2, 3, 4)):
        yield from sample_graphs(op, data_type, second_types(op)[0], rank)


def _operands(node: Node) -> Iterator[tuple[str, Value]]:
    yield from zip(node.roles, node.inputs)
    for index, value in enumerate(node.outputs):
        numbered = node.op in ("gru", "lstm", "lstm_cell")
        yield f"output{index}" if numbered else "outputs" if node.op == "split" else "output", value


def _tensor_limits(values: Sequence[Value]) -> dict[str, Any]:
    types, ranks = {value.data_type for value in values}, {value.rank for value in values} or {0}
    return {"data_types": [name for name in ALL if name in types], "rank_range": {"min": min(ranks), "max": max(ranks)}}
