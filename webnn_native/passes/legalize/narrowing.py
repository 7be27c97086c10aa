"""Computes int64 in int32 for a backend whose table has no int64, wherever that gives the same answer.

An int64 input is checked at each run, so it is known to fit. From there bounds are carried through the graph, and an
operator is narrowed only if all its operands and results fit. The others are refused, and keep their types.
uint32 and uint64 go the same way if the table lacks them too, but are assumed to fit only if they have a limit.
"""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...ir.data_types import FLOATS, cast_number
from ...ir.graph import Graph, Node, Origin, Value
from ...ir.weights import Weight
from ..analysis import ranges
from ..analysis.ranges import MOVING, Limits, Range, roles_of
from ..rewriter import Rewriter
from ..support import Support
from ..target import Target
from .legalizer import legalize

_INT32 = ranges.of_type("int32")
_LARGEST_FLOAT32_IN_INT32 = 2.0**31 - 128
_COUNTING = ("_arange", "_dimensions")
_GIVING_INT64 = (*_COUNTING, "_top_k")  # Their last result has no other type.


class Narrowed(NamedTuple):
    graph: Graph  # Inputs and outputs keep their names, but may have become int32.
    target: Target  # The one to legalise it against.
    refused: dict[Origin, str]
    saturating: frozenset[str]  # Narrowed inputs that need no check, since nothing but indices comes of them.
    idle: frozenset[Origin]  # Casts that are gone.


def types_to_narrow(target: Target) -> set[str]:
    listed = {data_type for support in target.kernels.values() for data_type in support.types}
    return {"int64", "uint32", "uint64"} - listed if "int32" in listed and "int64" not in listed else set()


def narrow(graph: Graph, target: Target, limits: Limits | None = None) -> Narrowed:
    """The caller sees to it that the inputs keep to their `limits`."""
    if not (wide := types_to_narrow(target)):
        return Narrowed(graph, target, {}, frozenset(), frozenset())
    target = _with_casts_of_positions(target)
    values = [*graph.inputs.values(), *graph.outputs.values()]
    values += [value for node in graph.nodes for value in (*node.inputs, *node.outputs)]
    if wide.isdisjoint(value.data_type for value in values):
        return Narrowed(graph, target, {}, frozenset(), frozenset())
    return _Narrower(graph, target, wide, limits or {}).run()


def _with_casts_of_positions(target: Target) -> Target:
    """A table that lists an operator with no int32 form also takes the cast that follows it at once."""
    if target.kernels.keys().isdisjoint(_GIVING_INT64) or "cast" not in target.kernels:
        return target
    cast = target.kernels["cast"]

    def covers(node: Node) -> bool:
        return node.outputs[0].data_type == "int32" if node.data_type == "int64" else cast.covers(node)

    counting = {op: Support(("int64",)) for op in _COUNTING if op in target.kernels}
    extended = Support((*cast.types, "int64"), when=covers, guard=cast.guard)
    return replace(target, kernels={**target.kernels, **counting, "cast": extended})


class _Narrower:
    def __init__(self, graph: Graph, target: Target, wide: set[str], limits: Limits) -> None:
        self._graph, self._target, self._wide = graph, target, wide
        self._inputs = set(graph.inputs.values())
        self._exact, self._bounded = self._demands()
        self._ranges = {value: ranges.of_input(value, limits.get(name)) for name, value in graph.inputs.items()}
        self._twins: dict[Value, Value] = {}  # The int32 form of each value that has one.
        self._only_narrow: set[Value] = set()  # Results of narrowed nodes that nothing has widened yet.
        self._refused_makers: dict[Value, Origin] = {}
        self._refused_readers: dict[Value, Origin] = {}
        self._nodes: list[Node] = []
        self._refused: dict[Origin, str] = {}
        self._idle_casts: dict[Value, Origin] = {}  # By their results.

    def run(self) -> Narrowed:
        for node in self._graph.nodes:
            if not any(map(self._is_wide, (*node.inputs, *node.outputs))):
                self._track(node, checked=False)
                self._nodes.append(node)
            elif (reason := self._try(node)) is not None:
                self._refuse(node, reason)
        outputs = {name: self._output(value) for name, value in self._graph.outputs.items()}
        inputs, widening = dict(self._graph.inputs), []
        for name, value in self._graph.inputs.items():
            reader = self._refused_readers.get(value)
            if value in self._twins or (self._is_wide(value) and reader is None and value not in self._exact):
                inputs[name] = self._twins.get(value) or _as_int32(value)
                widening += [] if reader is None else [_cast(inputs[name], value, reader)]
        saturating = frozenset(name for name, value in self._graph.inputs.items() if value not in self._exact)
        graph = _without(self._idle_casts, Graph(inputs, widening + self._nodes, outputs))
        idle = frozenset(self._idle_casts.values())
        return Narrowed(graph, self._target, self._refused, saturating, idle)

    def _is_wide(self, value: Value) -> bool:
        return value.data_type in self._wide

    def _demands(self) -> tuple[set[Value], set[Value]]:
        """The values that must stay exact, as all but indices must, and those whose range has to be tracked."""
        exact = set(self._graph.outputs.values())
        bounded: set[Value] = set()
        for node in reversed(self._graph.nodes):
            keeps_values = node.op in MOVING or (
                node.op == "cast" and (node.data_type, node.outputs[0].data_type) == ("uint32", "int64")
            )
            if not keeps_values or not exact.isdisjoint(node.outputs):
                exact.update(value for role, value in roles_of(node) if role != "indices")
            bounded.update(filter(self._is_wide, node.outputs))
            if ranges.follows_operands(node) and not bounded.isdisjoint(node.outputs):
                bounded.update(node.inputs)
        return exact, bounded

    def _range(self, value: Value, checked: bool) -> Range:
        """With `checked`, as a narrowed node sees it: after the check of an input, and the saturation of indices."""
        limited = value not in self._exact or (value in self._inputs and value.data_type == "int64")
        if checked and limited and self._is_wide(value):
            return Range(*(cast_number(end, "int32") for end in self._range(value, checked=False)))
        if value not in self._ranges:
            self._ranges[value] = ranges.of_type(value.data_type) if value.weight is None else ranges.of_constant(value)
        return self._ranges[value]

    def _track(self, node: Node, checked: bool) -> None:
        if not self._bounded.isdisjoint(node.outputs):
            self._ranges.update(zip(node.outputs, ranges.of_results(node, lambda value: self._range(value, checked))))

    def _try(self, node: Node) -> str | None:
        """Narrow the node, or say what the backend lacks for that."""
        for value in filter(self._is_wide, node.inputs):
            if not (found := self._range(value, checked=True)).within(_INT32):
                if value.weight is None:
                    return f"no {value.data_type}, and an operand may not fit int32"
                number = found.highest if found.highest > _INT32.highest else found.lowest
                return f"no {value.data_type}, and the constant {number} does not fit int32"
        self._track(node, checked=True)
        makes_indices = node.op == "cast" and node.data_type in FLOATS and node.outputs[0] not in self._exact
        for value in filter(self._is_wide, node.outputs):
            if not makes_indices and not self._ranges[value].within(_INT32):
                return f"no {value.data_type}, and the result may not fit int32"

        twins = {
            value: self._twins.get(value) or _as_int32(value)
            for value in filter(self._is_wide, (*node.inputs, *node.outputs))
        }
        nodes = _in_int32(node, twins, saturate=makes_indices and node.data_type == "float32")
        if refused := legalize(Graph({}, nodes, {}), self._target).refused:
            return refused[node.origin]
        if node.op == "cast" and nodes[0].data_type == nodes[0].outputs[0].data_type == "int32":
            self._idle_casts[nodes[0].outputs[0]] = node.origin
        for value in dict.fromkeys(node.inputs):
            if value in self._refused_makers and value not in self._twins:
                self._nodes += self._narrowed_in_fallback(value, twins[value])
        self._twins |= twins
        self._only_narrow.update(filter(self._is_wide, node.outputs))
        self._nodes += nodes
        return None

    def _narrowed_in_fallback(self, value: Value, twin: Value) -> list[Node]:
        origin, found = self._refused_makers[value], self._range(value, checked=False)
        if found.within(_INT32):
            return [_cast(value, twin, origin)]
        clamp = _clamp(value, cast_number(_INT32.lowest, value.data_type), _INT32.highest, origin)
        return [clamp, _cast(clamp.outputs[0], twin, origin)]

    def _refuse(self, node: Node, reason: str) -> None:
        self._refused[node.origin] = reason
        self._track(node, checked=False)
        for value in node.inputs:
            self._refused_readers.setdefault(value, node.origin)
            if value in self._only_narrow:
                self._only_narrow.remove(value)
                self._nodes.append(_cast(self._twins[value], value, node.origin))
        self._refused_makers |= dict.fromkeys(filter(self._is_wide, node.outputs), node.origin)
        self._nodes.append(node)

    def _output(self, value: Value) -> Value:
        if self._is_wide(value) and value.weight is not None and self._range(value, checked=False).within(_INT32):
            return self._twins.get(value) or _as_int32(value)
        return value if value in self._refused_makers else self._twins.get(value, value)


def _without(casts: Container[Value], graph: Graph) -> Graph:
    return Rewriter().rewrite(graph, lambda node: node.inputs if node.outputs[0] in casts else None)


def _as_int32(value: Value) -> Value:
    if value.weight is None:
        return Value(value.shape, "int32")
    saturated = value.weight.array().clip(cast_number(_INT32.lowest, value.data_type), _INT32.highest)
    return Value.of(Weight.copying(np.asarray(saturated).astype(np.int32), "int32"))


def _cast(source: Value, result: Value, origin: Origin) -> Node:
    return Node("cast", ("input",), (source,), {"data_type": result.data_type}, (result,), origin)


def _clamp(source: Value, lowest: float, highest: float, origin: Origin) -> Node:
    bounds = {"min_value": lowest, "max_value": highest}
    return Node("clamp", ("input",), (source,), bounds, (Value(source.shape, source.data_type),), origin)


def _in_int32(node: Node, twins: dict[Value, Value], saturate: bool) -> list[Node]:
    inputs, outputs = (tuple(twins.get(value, value) for value in values) for values in (node.inputs, node.outputs))
    if saturate:
        clamp = _clamp(inputs[0], -(2.0**31), _LARGEST_FLOAT32_IN_INT32, node.origin)
        return [clamp, _cast(clamp.outputs[0], outputs[0], node.origin)]
    if node.op in _GIVING_INT64:
        positions = Value(outputs[-1].shape, "int64")
        return [
            replace(node, inputs=inputs, outputs=(*outputs[:-1], positions)),
            _cast(positions, outputs[-1], node.origin),
        ]
    options = dict(node.options)
    if node.outputs[0] in twins:
        options |= {name: "int32" for name in ("data_type", "output_data_type") if name in options}
        options |= {n: cast_number(options[n], "int32") for n in ("min_value", "max_value", "value") if n in options}
    return [replace(node, inputs=inputs, options=options, outputs=outputs)]
