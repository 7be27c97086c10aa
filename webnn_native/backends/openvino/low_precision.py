"""The quantised operators, in the forms from which OpenVINO finds its kernels for compressed weights and for int8."""

from ...ir import dims
from ...ir.graph import Value
from .emitter import Emitter, Lowering, Port

# float32 holds a sum of this many products of int8 values exactly.
_EXACT_TERMS = 1024


def _matmul_integer(e: Emitter, a: Value, b: Value, **zero_points: Value) -> Port:
    """OpenVINO multiplies int32 in float32 too, so a long sum is taken in parts."""
    depth, total = dims.number(a.shape[-1]), None
    parts = [min(_EXACT_TERMS, depth - start) for start in range(0, depth, _EXACT_TERMS)]
    factors = [
        e.node("VariadicSplit", e.convert(x, "float32"), axis, parts).outputs() for x, axis in ((a, -1), (b, -2))
    ]
    for left, right in zip(*factors):
        product = e.convert(e.op("MatMul", left, right), "int32")
        total = product if total is None else e.op("Add", total, product)
    return total


LOWERINGS: dict[str, Lowering] = {"_matmul_integer": _matmul_integer}
