"""Does matmuls and convolutions with constant weights in bfloat16, int8 or int4, where that is allowed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....ir import windows
from ....ir.data_types import FLOATS
from ....ir.graph import Graph, Node, Origin, Value
from ....ir.weights import Derived, Weight
from ....ops import MLOperand
from ...analysis.constants import Constants, transpose_of
from ...analysis.quantization import quantization_of
from ...rewriter import Rewriter
from ...target import Target
from ..dead_code import without_dead_nodes
from .integers import INT4_BLOCK, IntegerWeights, to_integers

LOW_PRECISIONS = ("bfloat16", "int8", "int4")

# With fewer terms in each sum, quantising the input costs more than the integer kernel saves.
_LEAST_DEPTH = 16
_LEAST_CHANNELS = 8
# A smaller or narrower table saves little, and is more often one of angles or masks than of embeddings.
_LEAST_TABLE_ELEMENTS, _LEAST_TABLE_WIDTH = 1 << 16, 64


class Reduced(NamedTuple):
    graph: Graph
    precisions: dict[Origin, str]  # The operators that were lowered.


def reduce_precision(graph: Graph, target: Target, precision: str) -> Reduced:
    """`precision` is the context's. An operator whose origin has its own takes that."""
    if not any((node.origin.precision or precision) in LOW_PRECISIONS for node in graph.nodes):
        return Reduced(graph, {})
    b = _Reducer(graph, target, precision)
    return Reduced(without_dead_nodes(b.rewrite(graph, b.visit)), b.lowered)


class _Reducer(Rewriter):
    def __init__(self, graph: Graph, target: Target, precision: str) -> None:
        super().__init__()
        self.lowered: dict[Origin, str] = {}
        self._target, self._precision = target, precision
        self._constants = Constants(graph)
        self._dequantized = {node.outputs[0]: node for node in graph.nodes if node.op == "dequantize_linear"}
        self._rounded: dict[tuple[Weight, str, bool], IntegerWeights | None] = {}

    def visit(self, node: Node) -> MLOperand | None:
        wanted = node.origin.precision or self._precision
        if wanted not in LOW_PRECISIONS or node.data_type not in FLOATS:
            return None
        if wanted == "bfloat16":
            return self._in_bfloat16(node)
        if node.op == "_matmul_packed":
            self.lowered[node.origin] = "int8" if node.options["bits"] == 8 else "int4"
            return self.call(node.op, **self.arguments(node) | {"accuracy_level": 4})[0]
        if node.op == "gather":
            return self._from_integer_table(node)
        # An input that is dequantised belongs to a statically quantised operator, which has a better kernel.
        if node.op not in ("conv2d", "gemm", "matmul") or node.inputs[0] in self._dequantized:
            return None
        start = len(self.nodes)
        result = self._convolution(node) if node.op == "conv2d" else self._in_integers(node, wanted)
        if result is None:
            self.discard_from(start)
        return result

    def _in_bfloat16(self, node: Node) -> MLOperand | None:
        is_matmul = node.op in ("conv2d", "conv_transpose2d", "gemm", "matmul") and node.data_type == "float32"
        if not is_matmul or "_round_bfloat16" not in self._target.kernels:
            return None
        self.lowered[node.origin] = "bfloat16"
        factors = {role: self._round_bfloat16(self.operand(x)) for role, x in zip(node.roles[:2], node.inputs)}
        return self._round_bfloat16(self.call(node.op, **self.arguments(node) | factors)[0])

    def _in_integers(self, node: Node, wanted: str) -> MLOperand | None:
        first, second, *addend = node.inputs
        if second.rank != 2 or self._constants.weight(first) is not None or node.options.get("a_transpose"):
            return None
        rows = self._constants.weight(second) if node.options.get("b_transpose") else self._constants.transposed(second)
        if rows is None or rows.shape[1] < _LEAST_DEPTH:
            return None
        self._keep_own_integers(rows, second, 0 if node.options.get("b_transpose") else 1)
        x, data_type = self._as(self.operand(first), "float32"), wanted if rows.shape[1] % INT4_BLOCK == 0 else "int8"

        def by_kernel(found: IntegerWeights) -> MLOperand:
            return self._matmul_dynamic(x, *map(self._constant_of, found))

        def dequantizing(found: IntegerWeights) -> MLOperand:
            return self.matmul(x, self._dequantized_weight(*map(transpose_of, found)))

        if (y := self._with_integers("_matmul_dynamic", rows, data_type, by_kernel, dequantizing)) is None:
            return None
        if node.options.get("alpha", 1) != 1:
            y = y * node.options["alpha"]
        for c in (self._as(self.operand(value), "float32") for value in addend):
            y = y + (c if node.options["beta"] == 1 else c * node.options["beta"])
        return self._as(y, node.data_type)

    def _convolution(self, node: Node) -> MLOperand | None:
        kernel, layout = self._constants.weight(node.input("filter")), node.options["filter_layout"]
        if kernel is None or kernel.shape[layout.index("i")] < _LEAST_CHANNELS:
            return None
        if layout[0] != "o":
            order, source = windows.permutation(layout, "oihw"), kernel
            shape = tuple(source.shape[axis] for axis in order)
            kernel = Derived(lambda a: a.transpose(order), f"transposed {order}", [source], shape, source.data_type)
            layout = "oihw"
        floats = {
            role: self._as(self.operand(v), "float32") for role, v in zip(node.roles, node.inputs) if role != "filter"
        }
        arguments = {**node.options, **floats, "filter_layout": layout}

        def by_kernel(found: IntegerWeights) -> MLOperand:
            scales = self._constant_of(found.scales.reshaped(found.scales.shape[:1]))
            return self._conv2d_dynamic(filter=self._constant_of(found.integers), scales=scales, **arguments)

        def dequantizing(found: IntegerWeights) -> MLOperand:
            scales = found.scales.reshaped((*found.scales.shape, 1, 1))
            return self.conv2d(filter=self._dequantized_weight(found.integers, scales), **arguments)

        y = self._with_integers("_conv2d_dynamic", kernel, "int8", by_kernel, dequantizing)
        return y and self._as(y, node.data_type)

    def _with_integers(
        self,
        op: str,
        weight: Weight,
        data_type: str,
        by_kernel: Callable[[IntegerWeights], MLOperand],
        dequantizing: Callable[[IntegerWeights], MLOperand],
    ) -> MLOperand | None:
        """The target's kernel `op` if that takes the node, or else compressed weights if it has those."""
        support = self._target.kernels.get(op)
        if support is None and not self._target.compresses_weights:
            return None
        limits_pairs = (op, data_type) == ("_matmul_dynamic", "int8") and self._target.limits_pairs()
        if (found := self._integers(weight, data_type, limits_pairs)) is None:
            return None
        result = by_kernel(found)
        if support is None or not support.covers(self.nodes[-1]):
            if not self._target.compresses_weights:
                return None
            result = dequantizing(found)
        self.lowered[self.origin] = data_type
        return result

    def _from_integer_table(self, node: Node) -> MLOperand | None:
        """Only the rows that are looked up are dequantised. They keep 8 bits, since no gather takes 4."""
        table, indices = self._constants.weight(node.inputs[0]), self.operand(node.inputs[1])
        shrinks = self._target.compresses_weights or "_matmul_dynamic" in self._target.kernels
        if table is None or len(table.shape) != 2 or node.options["axis"] != 0 or not shrinks:
            return None
        is_large = table.shape[1] >= _LEAST_TABLE_WIDTH and math.prod(table.shape) >= _LEAST_TABLE_ELEMENTS
        if not is_large or (found := self._integers(table, "int8")) is None:
            return None
        self.lowered[node.origin] = "int8"
        rows, scales = (self.gather(self._constant_of(weight), indices) for weight in found)
        return self._as(self.cast(rows, "float32") * scales, node.data_type)

    def _keep_own_integers(self, rows: Weight, matrix: Value, output_axis: int) -> None:
        """Rounding them again takes time, and would lose what was gained by rounding them with care."""
        source = self._dequantized.get(matrix)
        found = quantization_of(source) if source and source.data_type == "int8" else None
        if source is None or found is None or (integers := source.inputs[0].weight) is None or found.zero_points.any():
            return
        if (found.axis, found.scales.size) == (output_axis, rows.shape[0]):
            scales = Weight.copying(found.scales[:, None], "float32")
            own = IntegerWeights(transpose_of(integers) if output_axis else integers, scales)
            self._rounded |= {(rows, "int8", limits_pairs): own for limits_pairs in (False, True)}

    def _integers(self, weight: Weight, data_type: str, limits_pairs: bool = False) -> IntegerWeights | None:
        if (key := (weight, data_type, limits_pairs)) not in self._rounded:
            self._rounded[key] = to_integers(*key)
        return self._rounded[key]

    def _dequantized_weight(self, integers: Weight, scales: Weight) -> MLOperand:
        zero_points = self.constant(np.zeros(scales.shape, np.int8), integers.data_type)
        return self.dequantize_linear(self._constant_of(integers), self._constant_of(scales), zero_points)

    def _constant_of(self, weight: Weight) -> MLOperand:
        return self.operand(Value.of(weight))

    def _as(self, x: MLOperand, data_type: str) -> MLOperand:
        return x if x.data_type == data_type else self.cast(x, data_type)
