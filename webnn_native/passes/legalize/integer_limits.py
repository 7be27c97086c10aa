"""Keeps integers exact on a runtime that passes them through float32, as Core ML does, where those over 2**24 round.

Nothing can be proved about an integer input that may be anything, so such an input gets a limit: the largest power of
two under which the bounds of all that is computed from it stay exact. An operator that no limit helps is refused.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from ...ir.data_types import FLOATS, WIDE_INTEGERS
from ...ir.graph import Graph, Node, Origin, Value
from ..analysis import ranges
from ..analysis.ranges import MOVING, Limits, Range, roles_of
from ..target import Target

# Under this an input could hold little but a mask. It lets `cumulative_sum(mask) * mask` reach 2**18 tokens.
_LEAST_LIMIT = 8

# A dynamic size that becomes data is taken to be no larger, so that sums of sizes stay exact. The runner checks it.
LARGEST_COUNT = 2**20

_SELECTING = MOVING | {"max", "min", "reduce_max", "reduce_min"}
# For these, rounding the operands gives the same answer as rounding the result. Not so for `abs` and `neg`, whose
# operand may round to -2**31, where they wrap.
_COMMUTING_WITH_ROUNDING = _SELECTING | {"clamp", "relu", "sign"}


class Limited(NamedTuple):
    limits: Limits
    refused: dict[Origin, str]


def limit_inputs(
    graph: Graph, target: Target, given: Limits | None = None, elsewhere: Container[Origin] = ()
) -> Limited:
    """The limits are no wider than those `given`. The operators in `elsewhere` run on another backend."""
    limits = dict(given or {})
    if (largest := target.largest_exact_integer) is None:
        return Limited(limits, {})
    analysis = _Analysis(graph, largest, elsewhere)
    hopeless = analysis.inexact(dict.fromkeys(graph.inputs, _LEAST_LIMIT))
    while True:
        inexact = analysis.inexact(limits)
        blamed = [names for node, names in inexact.items() if node not in hopeless]
        if not (tightened := dict(_tightened(blamed, limits, largest))):
            reason = f"no exact integers over {largest}, and an operand or the result may be one"
            return Limited(limits, {node.origin: reason for node in reversed(inexact)})
        limits |= tightened


def _tightened(blamed: list[frozenset[str]], limits: Limits, largest: int) -> Iterator[tuple[str, int]]:
    """Of the inputs that share the blame for one operator, those with the widest limit get half of it."""
    for names in blamed:
        current = {name: limits.get(name, 2 * largest) for name in names}
        if (widest := max(current.values(), default=0)) > _LEAST_LIMIT:
            yield from ((name, widest // 2) for name, limit in current.items() if limit == widest)


class _Analysis:
    def __init__(self, graph: Graph, largest: int, elsewhere: Container[Origin]) -> None:
        self._graph, self._exact, self._elsewhere = graph, Range(-largest, largest), elsewhere
        self._sources = {
            value: frozenset({name}) for name, value in graph.inputs.items() if value.data_type in WIDE_INTEGERS
        }
        self._constants: dict[Value, Range] = {}
        # Only the nodes that touch integers are looked at, with those that give bounds to a float that becomes one.
        self._nodes: list[Node] = []
        bounded: set[Value] = set()
        for node in reversed(graph.nodes):
            if not bounded.isdisjoint(node.outputs) or any(map(_is_wide, (*node.inputs, *node.outputs))):
                self._nodes.append(node)
                if ranges.follows_operands(node) and any(v in bounded or _is_wide(v) for v in node.outputs):
                    bounded.update(node.inputs)
        self._nodes.reverse()
        self._bounded = bounded
        for node in filter(ranges.follows_operands, self._nodes):
            self._sources |= dict.fromkeys(node.outputs, self._sources_of(ranges.data_of(node)))

    def inexact(self, limits: Limits) -> dict[Node, frozenset[str]]:
        """The nodes that could give a wrong answer, from the last to the first, each with the inputs to blame."""
        found = {value: ranges.of_input(value, limits.get(name)) for name, value in self._graph.inputs.items()}

        def range_of(value: Value) -> Range:
            if value.weight is None:
                return found.get(value) or ranges.of_type(value.data_type)
            if value not in self._constants:
                self._constants[value] = ranges.of_constant(value)
            return self._constants[value]

        def is_large(value: Value) -> bool:
            return _is_wide(value) and not range_of(value).within(self._exact)

        def cannot_round(value: Value) -> bool:
            if value.weight is not None and is_large(value):
                return np.array_equal(value.weight.array().astype(np.float32), value.weight.array())
            return value in held_by_floats or not is_large(value)

        held_by_floats: set[Value] = set()  # However large they are.
        for node in self._nodes:
            if any(value in self._bounded or _is_wide(value) for value in node.outputs):
                found.update(zip(node.outputs, ranges.of_results(node, range_of, LARGEST_COUNT)))
            selects = node.op in _SELECTING and all(map(cannot_round, ranges.data_of(node)))
            if selects or (node.op == "cast" and node.data_type in FLOATS):
                held_by_floats.update(node.outputs)

        inexact: dict[Node, frozenset[str]] = {}
        must_not_round = set(self._graph.outputs.values())
        for node in reversed(self._nodes):
            operands = [v for role, v in roles_of(node) if is_large(v) and (role != "indices" or self._is_vast(node))]
            results = [value for value in node.outputs if not cannot_round(value)]
            if node.origin in self._elsewhere:
                must_not_round.update(operands)
            elif not must_not_round.isdisjoint(results) or ((operands or results) and not self._may_round(node)):
                must_not_round.update(operands)
                inexact[node] = self._sources_of(operands or results)
        return inexact

    def _may_round(self, node: Node) -> bool:
        if node.op == "cast":
            return node.data_type in FLOATS or node.outputs[0].data_type in (*FLOATS, *WIDE_INTEGERS)
        if node.op == "dequantize_linear":  # Without a zero point it is a cast and a product.
            zero_point = node.input("zero_point").weight
            return zero_point is not None and not zero_point.array().any()
        # The sums of a quantised matmul seldom come near their bounds, and where they may round they become floats.
        return node.origin.op == "_matmul_integer" or (node.op in _COMMUTING_WITH_ROUNDING and not self._is_vast(node))

    def _is_vast(self, node: Node) -> bool:
        """Whether an index that rounds could still be in range. Otherwise it is clamped to the same element."""
        sizes = node.inputs[0].shape if "indices" in node.roles else ()
        return any(isinstance(size, int) and size > self._exact.highest for size in sizes)

    def _sources_of(self, values: list[Value]) -> frozenset[str]:
        return frozenset().union(*(self._sources.get(value, ()) for value in values))


def _is_wide(value: Value) -> bool:
    return value.data_type in WIDE_INTEGERS
