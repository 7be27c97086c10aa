"""The tolerance of each value of a graph, for the tools that find where two backends part."""

from collections.abc import Iterable

from ..autotune.tolerances import FLOAT16, FLOAT32, PRECISIONS, QUANTIZED, Grade
from ..ir.data_types import FLOATS
from ..ir.graph import Graph, Node, Value
from .differences import Tolerance

_MATMULS = ("conv2d", "conv_transpose2d", "gemm", "matmul", "_matmul_packed")
_SUMS = ("attention", "conv", "cumulative", "gemm", "gru", "lstm", "matmul", "norm", "reduce_mean", "sum", "softmax")


def sums(node: Node) -> bool:
    """Whether its rounding depends on the order in which a kernel adds."""
    return any(word in node.op for word in _SUMS)


class Tolerances:
    """The tolerance of each value of some graphs, which follows the coarsest arithmetic that leads to it.

    For a value that they do not have, such as a host step's result, that is the coarsest in any of them.
    """

    def __init__(
        self,
        graphs: Iterable[Graph],
        precision: str = "exact",
        rtol: float | None = None,
        atol: float | None = None,
        half: bool = False,
    ) -> None:
        """`half` is for a device that computes in float16 whatever it does not do at a lower `precision`."""
        self._precision, self._rtol, self._atol = precision, rtol, atol
        self.adds_rounding = half or precision != "exact"  # To what the graphs do by themselves.
        self._fine: dict[Value | None, Grade] = {}
        self._coarse: dict[Value | None, Grade] = {}
        self._quantized: set[Value | None] = set()
        self._integer_matmuls: set[Value] = set()
        self._base = base = FLOAT16 if half or precision == "float16" else FLOAT32
        for node in (node for graph in graphs for node in graph.nodes):
            fine = max([self._plain(node), *(self._fine.get(value, base) for value in node.inputs)])
            own = QUANTIZED if _quantizes(node) else self._low(node, is_chained=True)
            coarse = max([fine, own, *(self._coarse.get(value, base) for value in node.inputs)])
            self._fine.update(dict.fromkeys(node.outputs, fine))
            self._coarse.update(dict.fromkeys(node.outputs, coarse))
            if _quantizes(node) or (node.op in ("cast", "identity", "reshape") and node.inputs[0] in self._quantized):
                self._quantized.update(node.outputs)
            if node.op == "_matmul_integer" or (node.op == "cast" and node.inputs[0] in self._integer_matmuls):
                self._integer_matmuls.update(node.outputs)
        for grades in (self._fine, self._coarse):
            grades[None] = max(grades.values(), default=base)

    def of(self, value: Value | None) -> Tolerance:
        """What needs no further look."""
        return Tolerance(self._fine.get(value, self._base), self._rtol, self._atol)

    def with_steps(self, value: Value | None) -> Tolerance:
        """For a value that follows from rounding to few bits, once each operator has been found right by itself."""
        return Tolerance(self._coarse.get(value, self._base), self._rtol, self._atol, 2 * (value in self._quantized))

    def by_itself(self, node: Node) -> Tolerance:
        """For one operator, given the same inputs on both sides."""
        grade = max(self._plain(node), self._low(node, is_chained=False))
        return Tolerance(grade, self._rtol, self._atol, steps=int(_quantizes(node)))

    def _plain(self, node: Node) -> Grade:
        has_half = any(value.data_type == "float16" for value in (*node.inputs, *node.outputs))
        return FLOAT16 if has_half or node.origin.precision == "float16" else self._base

    def _low(self, node: Node, is_chained: bool) -> Grade:
        precision = node.origin.precision or self._precision
        # At accuracy levels above 1, a packed matmul may round its other operand, as far as to int8.
        rounds_input = node.op.endswith("_dynamic") or node.options.get("accuracy_level", 0) > 1
        # A backend may fuse quantising, the integer matmul and its scaling. It then rounds the input for itself.
        rounds_input |= node.op == "mul" and not self._integer_matmuls.isdisjoint(node.inputs)
        if rounds_input or (node.op == "gather" and precision == "int4"):  # Tables keep 8 bits.
            precision = "int8"
        elif precision != "bfloat16" and node.op not in (
            *_MATMULS,
            "gather",
        ):
            # A runtime may do all in bfloat16, but only these in integers.
            return FLOAT32
        is_low = precision in ("bfloat16", "int8", "int4") and node.data_type in FLOATS
        return (PRECISIONS[precision].many if is_chained else PRECISIONS[precision].one) if is_low else FLOAT32


def _quantizes(node: Node) -> bool:
    return node.op in ("quantize_linear", "_dynamic_quantize")
