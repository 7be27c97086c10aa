"""The part of a builder that is not an operator: its list of nodes, inputs and constants."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..ir import arrays, data_types, external_data
from ..ir.conditions import Condition
from ..ir.data_types import STANDARD, DataTypeLike, Types
from ..ir.dims import Dim, Shape
from ..ir.external_data import ExternalData
from ..ir.graph import Graph, Node, Origin, SourceGraph, Value
from ..ir.weights import Weight
from .call import Call
from .operand import MLOperand


class BuilderBase:
    def __init__(self) -> None:
        self._default_label = ""  # The importer sets it to the name of the node that it is lowering.
        self._files: set[Path] = set()
        self._nodes: list[Node] = []
        self._inputs: dict[str, Value] = {}
        self._conditions: dict[Condition, Origin] = {}

    def input(self, name: str, shape: Sequence[Dim | str], data_type: DataTypeLike = "float32") -> MLOperand:
        """Declare a value that is given at each run. A dimension is a number, or a name such as `"batch"`."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"input: the name must be a string that is not empty; got {name!r}")
        call = self._call("input", name)
        if name in self._inputs:
            call.fail("another input has this name")
        sizes = call.check_shape(call.check_dims("shape", shape), "the input")
        self._inputs[name] = Value(sizes, call.check_data_type(data_type, data_types.ALL))
        return MLOperand(self, self._inputs[name])

    def constant(
        self, value: ArrayLike | ExternalData, data_type: DataTypeLike | None = None, *, copy: bool = True
    ) -> MLOperand:
        """Add data that is fixed when the graph is built."""
        weight = make_weight(self._call("constant", ""), value, data_type, copy)
        if isinstance(value, ExternalData):
            self._files.add(value.path)
        return MLOperand(self, Value.of(weight))

    def _call(self, op: str, label: str) -> Call:
        return Call(self, op, self._default_label if label == "" else label)

    def _origin(self, op: str, label: str) -> Origin:
        return Origin(op, label)

    def _broadcast(self, a: Shape, b: Shape) -> Shape:
        call = self._call("expand", "")
        shape = call.broadcast(a, b)
        call.record_conditions()
        return shape

    def _add(self, node: Node) -> Sequence[Value]:
        """Take a checked node, and return the values that stand for its outputs. Passes override this."""
        self._nodes.append(node)
        return node.outputs

    def _include(self, other: BuilderBase) -> None:
        """Take over the nodes that `other` has made from this builder's values."""
        self._nodes += other._nodes
        self._conditions = other._conditions | self._conditions
        self._files |= other._files

    def _source_graph(self, graph: Graph) -> SourceGraph:
        return SourceGraph(graph, [node.origin for node in self._nodes], self._conditions, self._files)

    def _operand(self, value: Value) -> MLOperand:
        return MLOperand(self, value)

    def _unary(self, op: str, input: MLOperand, label: str, types: Types = STANDARD) -> MLOperand:
        call = self._call(op, label)
        return call.result_like(call.operand("input", input, types))

    def _binary(
        self, op: str, a: MLOperand, b: MLOperand, label: str, types: Types = STANDARD, result_type: str | None = None
    ) -> MLOperand:
        call = self._call(op, label)
        left = call.operand("a", a, types)
        right = call.operand("b", b, (left.data_type,))
        return call.result(call.broadcast(left.shape, right.shape), result_type or left.data_type)


def make_weight(call: Call, value: object, data_type: DataTypeLike | None, copy: bool) -> Weight:
    """The handle for what a user passed as a constant."""
    name = None if data_type is None else call.check_data_type(data_type, data_types.ALL)
    what = f"{call.origin}: the value"
    if isinstance(value, ExternalData):
        call.check_shape(value.shape, str(value.path))
        if value.data_type not in external_data.FOREIGN_TYPES and name in (None, value.data_type):
            return Weight.mapping(value)
        if value.data_type not in external_data.FOREIGN_TYPES or name is None:
            remedy = "leave data_type out, and cast" if name else "pass a data_type to convert it to, which copies it"
            call.fail(f"{value.path} holds {value.data_type}; {remedy}")
        value, copy = external_data.read_foreign(value), False
    elif name is not None and isinstance(value, numbers.Real):
        value = data_types.cast_number(call.check_real("value", value), name)
    given = arrays.as_array(value, what)
    call.check_shape(given.shape, "the value")
    name = name or arrays.default_type(value, given, what)
    array = arrays.convert(given, name, what)
    if copy and np.may_share_memory(array, given):
        return Weight.copying(array, name)
    return Weight.borrowing(array, name)
