"""Mixed precision, for a runtime that computes in the types that it is given.

Matmuls, convolutions and attention go to float16, and cheap operators follow so that few casts are left. Reductions,
average pools, softmax, powers and squares stay in float32, as do the graph's inputs and outputs.
"""

from collections.abc import Container, Sequence

import numpy as np

from ....ir.graph import Graph, Node, Origin, Value
from ....ir.weights import Derived
from ....ops import MLOperand
from ...analysis.constants import Constants
from ...rewriter import Rewriter
from ..dead_code import without_dead_nodes
from .half_range import HIDDEN_IN_FLOAT16

LEADING = frozenset({"conv2d", "conv_transpose2d", "gemm", "matmul", "_attention", "_matmul_packed"})
NORMS = frozenset({"layer_normalization", "_rms_norm"})  # For kernels that keep their sums in float32.
FOLLOWING = frozenset(
    {"add", "sub", "mul", "neg", "max", "min", "clamp", "max_pool2d", "_rotary"}
    | {"gelu", "hard_sigmoid", "leaky_relu", "prelu", "relu", "sigmoid", "tanh", "_gelu_tanh", "_swish"}
    | {"concat", "expand", "identity", "pad", "reshape", "slice", "split", "transpose"}
)
_HALF = np.finfo(np.float16)


def in_mixed_precision(graph: Graph, halved: frozenset[str], refused: Container[Origin]) -> Graph:
    """`graph` is legal but for what is `refused`, and the target has float16 for the operators in `halved`."""
    b, constants = Rewriter(), Constants(graph)
    halves: dict[Value, MLOperand] = {}
    born_half: set[Value] = set()
    # A language model's outliers come out of its gates. A sum in float16 loses the other terms beside them.
    gated: set[Value] = set()

    def fits(value: Value) -> bool:
        """A constant that would become infinite, or lose its digits as an epsilon does, keeps its operator wide."""
        if (weight := constants.weight(value)) is None:
            return True
        array = weight.array()
        largest = max(-float(array.min(initial=0)), float(array.max(initial=0)))
        return largest == 0 or float(_HALF.smallest_normal) <= largest <= float(_HALF.max)

    def half(value: Value) -> MLOperand:
        if value.data_type != "float32":
            return b.operand(value)
        if value not in halves and (weight := constants.weight(value)) is not None:
            rounded = Derived(lambda array: array.astype(np.float16), "halved", [weight], weight.shape, "float16")
            halves[value] = b.operand(Value.of(rounded))
        elif value not in halves:
            halves[value] = b.cast(b.operand(value), "float16")
        return halves[value]

    def pays(node: Node) -> bool:
        varying = [v for v in node.inputs if v.data_type == "float32" and constants.weight(v) is None]
        if node.op in ("gemm", "matmul") and node.inputs[0] in gated:
            return False
        if node.op in LEADING or not varying:
            return bool(varying)
        if node.op == "mul" and node.inputs[0] is node.inputs[1]:
            return False
        if node.op in NORMS or node.op == "_rotary":
            return node.inputs[0] in born_half
        # A residual connection joins in. What is broadcast may be a mask.
        is_residual = node.op == "add" and node.inputs[0].shape == node.inputs[1].shape
        return (any if is_residual else all)(value in born_half for value in varying)

    def visit(node: Node) -> Sequence[MLOperand] | None:
        results = in_float16(node)
        is_gate = node.op == "mul" and node.inputs[0].shape == node.inputs[1].shape
        if (is_gate and not any(map(constants.weight, node.inputs))) or (
            node.op == "reshape" and node.inputs[0] in gated
        ):
            gated.add(results[0]._value if results else node.outputs[0])
        return results

    def in_float16(node: Node) -> Sequence[MLOperand] | None:
        if node.origin in refused:
            return None
        if node.op == "cast":
            (source,), (result,) = node.inputs, node.outputs
            if (source.data_type, result.data_type) == ("float16", "float32") and constants.weight(source) is None:
                halves[result] = b.operand(source)
                born_half.add(result)
            return [halves[source]] if result.data_type == "float16" and source in born_half else None
        mask = node.input("mask") if "mask" in node.roles else None
        if node.op not in halved or node.data_type != "float32" or not pays(node) or not _has_small_options(node):
            return None
        if not all(fits(value) for value in node.inputs if value.data_type == "float32" and value is not mask):
            return None
        if mask is not None and mask not in halves:
            halves[mask] = b.cast(b.clamp(b.operand(mask), min_value=HIDDEN_IN_FLOAT16), "float16")
        results = b.call(node.op, **node.arguments(half))
        wide = [b.cast(result, "float32") for result in results]
        halves.update((w._value, result) for w, result in zip(wide, results))
        born_half.update(w._value for w in wide)
        return wide

    return without_dead_nodes(b.rewrite(graph, visit))


def _has_small_options(node: Node) -> bool:
    """Such as the filler of a pad."""
    return not any(isinstance(x, float) and float(_HALF.max) < abs(x) < np.inf for x in node.options.values())
