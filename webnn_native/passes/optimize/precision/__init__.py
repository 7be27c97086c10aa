"""Does matmuls and convolutions with constant weights in bfloat16, int8 or int4, where that is allowed."""

from collections.abc import Callable
from typing import NamedTuple

from ....ir.data_types import FLOATS
from ....ir.graph import Graph, Node, Origin, Value
from ....ir.weights import Weight
from ....ops import MLOperand
from ...analysis.constants import Constants, transpose_of
from ...analysis.quantization import quantization_of
from ...target import Target
from ..dead_code import without_dead_nodes
from .defaults import Choice, default_choices
from .graph_writer import GraphWriter
from .integers import INT8_ACTIVATIONS, IntegerWeights, to_integers
from .packing import packed_matmul
from .weighted import Kind, Weighted, weighted

LOW_PRECISIONS = ("bfloat16", "int8", "int4")


class Reduced(NamedTuple):
    graph: Graph
    precisions: dict[Origin, str]  # The operators that were lowered.


def reduce_precision(graph: Graph, target: Target, precision: str) -> Reduced:
    """`precision` is the context's. An operator whose origin has its own takes that."""
    if not any((node.origin.precision or precision) in LOW_PRECISIONS for node in graph.nodes):
        return Reduced(graph, {})
    reducer = _Reducer(graph, target, precision)
    return Reduced(without_dead_nodes(reducer.b.rewrite(graph, reducer.visit)), reducer.lowered)


class _Reducer(GraphWriter):
    """Takes each operator to the target's kernel, with the weights that a recipe gave it or else plainly rounded."""

    def __init__(self, graph: Graph, target: Target, precision: str) -> None:
        super().__init__()
        self.lowered: dict[Origin, str] = {}
        self._target, self._precision = target, precision
        self._dequantized = {node.outputs[0]: node for node in graph.nodes if node.op == "dequantize_linear"}
        self._transposed = {n.outputs[0]: n.inputs[0] for n in graph.nodes if n.options.get("permutation") == (1, 0)}
        self._rounded: dict[tuple[Weight, str, bool, int], IntegerWeights | None] = {}
        self._constants = constants = Constants(graph)
        # An input that is dequantised belongs to a statically quantised operator, which has a better kernel.
        found = {
            n: own for n in graph.nodes if (own := weighted(n, constants)) and own.operand not in self._dequantized
        }
        self._weighted = {node.outputs[0]: own for node, own in found.items()}
        self._rounds_whole_rows = not target.rounds_in_blocks(graph)
        floats = {node: own for node, own in found.items() if self._source_of(node.inputs[1]) is None}
        self._choices = default_choices(graph, floats, precision, target)
        # A table that is a head too is stored once, as the head needs it.
        self._rotations = {self._weighted[result].rows: choice.rotation for result, choice in self._choices.items()}

    def visit(self, node: Node) -> MLOperand | None:
        wanted, b = node.origin.precision or self._precision, self.b
        if wanted not in LOW_PRECISIONS or node.data_type not in FLOATS:
            return None
        if wanted == "bfloat16":
            return self._in_bfloat16(node)
        if node.op == "_matmul_packed":
            self.lowered[node.origin] = "int8" if node.options["bits"] == 8 else "int4"
            # Scales that are stored as float16 may be too many to fold, and kernels need them constant.
            scales = self._constants.weight(node.input("scales"))
            changed = {"accuracy_level": INT8_ACTIVATIONS, **({"scales": self.constant(scales)} if scales else {})}
            return b.call(node.op, **b.arguments(node) | changed)[0]
        choice, found = self._choices.get(node.outputs[0], Choice(wanted)), self._weighted.get(node.outputs[0])
        if found is None or (data_type := found.integer_type(choice.precision)) is None:
            return None
        if found.kind is Kind.MATMUL:
            y = self._matmul(node, found.rows, data_type, choice.rotation)
        else:
            y = self._table(node, found.rows) if found.kind is Kind.TABLE else self._convolution(node, found)
        if y is not None:
            self.lowered[node.origin] = data_type
        return y and self.cast(y, node.data_type)

    def _in_bfloat16(self, node: Node) -> MLOperand | None:
        is_matmul = node.op in ("conv2d", "conv_transpose2d", "gemm", "matmul") and node.data_type == "float32"
        if not is_matmul or "_round_bfloat16" not in self._target.kernels:
            return None
        self.lowered[node.origin], b = "bfloat16", self.b
        factors = {role: b._round_bfloat16(b.operand(x)) for role, x in zip(node.roles[:2], node.inputs)}
        return b._round_bfloat16(b.call(node.op, **b.arguments(node) | factors)[0])

    def _matmul(self, node: Node, rows: Weight, data_type: str, rotation: int) -> MLOperand | None:
        b, (first, second, *addend) = self.b, node.inputs
        has_own = self._keep_own_integers(rows, second, bool(node.options.get("b_transpose"))) and data_type == "int8"
        if has_own and self._target.compresses_weights and "_matmul_dynamic" not in self._target.kernels:
            return b.operand(b.keep(node)[0])

        def x() -> MLOperand:
            return self.once(("rotated", first, rotation), lambda: self.rotate(self._as_float32(first), rotation))

        def by_kernel(found: IntegerWeights) -> MLOperand:
            return b._matmul_dynamic(x(), *map(self.constant, found))

        def dequantizing(found: IntegerWeights) -> MLOperand:
            return b.matmul(x(), self.dequantized(*map(transpose_of, found)))

        limits_pairs = data_type == "int8" and self._rounds_whole_rows and self._target.limits_pairs()
        form = rows, data_type, limits_pairs, rotation
        if self._target.packs_weights:
            y = (found := self._integers(form)) and packed_matmul(b, x(), found)
        else:
            y = self._with_integers("_matmul_dynamic", form, by_kernel, dequantizing)
        if y is None:
            return None
        if node.options.get("alpha", 1) != 1:
            y = y * node.options["alpha"]
        for c in map(self._as_float32, addend):
            y = y + (c if node.options["beta"] == 1 else c * node.options["beta"])
        return y

    def _convolution(self, node: Node, own: Weighted) -> MLOperand | None:
        floats = {role: self._as_float32(value) for role, value in zip(node.roles, node.inputs) if role != "filter"}
        own = own.laid_out("ohwi") if self._target.layout == node.options["input_layout"] == "nhwc" else own
        arguments = {**node.options, **floats, "filter_layout": own.layout}

        def by_kernel(found: IntegerWeights) -> MLOperand:
            scales = self.constant(found.scales.reshaped(found.scales.shape[:1]))
            return self.b._conv2d_dynamic(filter=self.constant(found.integers), scales=scales, **arguments)

        def dequantizing(found: IntegerWeights) -> MLOperand:
            scales = found.scales.reshaped((*found.scales.shape, 1, 1))
            return self.b.conv2d(filter=self.dequantized(found.integers, scales), **arguments)

        return self._with_integers("_conv2d_dynamic", (own.rows, "int8", False, 1), by_kernel, dequantizing)

    def _with_integers(
        self,
        op: str,
        form: tuple[Weight, str, bool, int],
        by_kernel: Callable[[IntegerWeights], MLOperand],
        dequantizing: Callable[[IntegerWeights], MLOperand],
    ) -> MLOperand | None:
        """The target's kernel `op` if that takes the node, or else compressed weights if it has those."""
        support, compresses = self._target.kernels.get(op), self._target.compresses_weights
        if (support is None and not compresses) or (found := self._integers(form)) is None:
            return None
        result = by_kernel(found)
        if support is not None and support.covers(self.b.nodes[-1]):
            return result
        return dequantizing(found) if compresses else None

    def _table(self, node: Node, table: Weight) -> MLOperand | None:
        shrinks, rotation = self._target.compresses_weights, self._rotations.get(table, 1)
        if not (shrinks or "_matmul_dynamic" in self._target.kernels):
            return None
        found = self._integers((table, "int8", False, rotation))
        return found and self.rotate(self.look_up(found, self.b.operand(node.inputs[1])), rotation)

    def _keep_own_integers(self, rows: Weight, matrix: Value, has_rows_first: bool) -> bool:
        """Rounding them again takes time, and would lose what was gained by rounding them with care."""
        source, output_axis = self._source_of(matrix), int(has_rows_first == (matrix in self._transposed))
        found = quantization_of(source) if source and source.data_type == "int8" else None
        if source is None or found is None or (integers := source.inputs[0].weight) is None or found.zero_points.any():
            return False
        if (found.axis, found.scales.size) != (output_axis, rows.shape[0]):
            return False
        scales = Weight.copying(found.scales[:, None], "float32")
        own = IntegerWeights(transpose_of(integers) if output_axis else integers, scales)
        self._rounded |= {(rows, "int8", limits_pairs, 1): own for limits_pairs in (False, True)}
        return True

    def _source_of(self, matrix: Value) -> Node | None:
        return self._dequantized.get(self._transposed.get(matrix, matrix))

    def _integers(self, form: tuple[Weight, str, bool, int]) -> IntegerWeights | None:
        if form not in self._rounded:
            self._rounded[form] = to_integers(*form)
        return self._rounded[form]

    def _as_float32(self, value: Value) -> MLOperand:
        return self.cast(self.b.operand(value), "float32")
