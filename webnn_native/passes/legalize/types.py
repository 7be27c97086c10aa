"""Runs an operator at a type that its kernel has, where that gives the same answer."""

from ...ir.graph import Node, Value
from ...ops import MLOperand
from ..rewriter import Results, Rewriter

# Each holds every value of its key. An integer result is cut back to its low bits, which is how it would have wrapped.
_WIDER = {"float16": "float32", "int8": "int32", "uint8": "int32", "int32": "int64", "uint32": "int64"}

# Nothing is wider than uint64, but its bits can be read as int64: as they are for these operators,
_BLIND_TO_SIGN = frozenset(
    {"add", "sub", "mul", "equal", "not_equal", "where", "triangular", "cumulative_sum", "reduce_sum", "reduce_product"}
    | {"concat", "expand", "gather", "reverse", "slice", "split", "tile", "transpose"}
)
# and with the top bit flipped, which keeps the order, for these.
_ORDERING = frozenset(
    {"max", "min", "greater", "greater_or_equal", "lesser", "lesser_or_equal", "arg_max", "arg_min"}
    | {"reduce_max", "reduce_min", "_top_k"}
)


def at_other_type(b: Rewriter, node: Node) -> Results | None:
    # In quantisation the integer type is the point of the operator, so only the float side may change.
    quantizes = node.op in ("quantize_linear", "dequantize_linear")
    source = node.input("scale").data_type if quantizes else node.data_type
    reinterprets = source == "uint64" and node.op in _BLIND_TO_SIGN | _ORDERING
    target = "int64" if reinterprets else _WIDER.get(source)
    if target is None or node.op in ("cast", "_arange", "_dimensions"):
        return None

    def flipped(x: MLOperand) -> MLOperand:
        return x + -(2**63) if reinterprets and node.op in _ORDERING else x

    def converted(value: Value) -> MLOperand:
        operand = b.operand(value)
        return flipped(b.cast(operand, target)) if value.data_type == source else operand

    kept = {role: b.operand(node.input(role)) for role in ("condition", "indices") if role in node.roles}
    results = b.call(node.op, **node.arguments(converted) | kept)
    return [
        result if result.data_type == value.data_type else b.cast(flipped(result), value.data_type)
        for result, value in zip(results, node.outputs)
    ]
