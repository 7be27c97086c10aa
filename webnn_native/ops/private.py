"""Operators beyond WebNN's, which importers and passes make so that a runtime's fused kernels stay reachable."""

from collections.abc import Sequence

from ..ir import dims
from ..ir.data_types import BYTES, FLOATS
from ..ir.dims import Dim
from .base import BuilderBase
from .matrix import product_shape
from .movement import with_size
from .operand import MLOperand


class PrivateOps(BuilderBase):
    def _dimensions(self, values: Sequence[Dim], *, label: str = "") -> MLOperand:
        """An int64 vector of numbers that depend on named dimensions."""
        call = self._call("_dimensions", label)
        return call.result((len(call.keep("values", tuple(values))),), "int64")

    def _arange(self, count: Dim, *, label: str = "") -> MLOperand:
        """The int64 vector 0, 1, ... of a length that may be named."""
        call = self._call("_arange", label)
        return call.result((call.keep("count", count),), "int64")

    def _last_positions(self, input: MLOperand, count: int, *, label: str = "") -> MLOperand:
        """For each number below `count`, its last position in the int32 vector `input`; negative if it has none."""
        call = self._call("_last_positions", label)
        call.operand("input", input, ("int32",), rank=1)
        return call.result((call.keep("count", count),), "int32")

    def _swish(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`x * sigmoid(x)`."""
        return self._unary("_swish", input, label, FLOATS)

    def _top_k(self, input: MLOperand, k: Dim, axis: int, largest: bool, *, label: str = "") -> list[MLOperand]:
        """The `k` most extreme elements along `axis` in order, the first of equals first, and their int64 indices."""
        call = self._call("_top_k", label)
        x = call.operand("input", input, min_rank=1)
        axis = call.axis(axis, x)
        if call.exceeds(call.keep("k", k), x.shape[axis]):
            call.fail(f"k is {k}, but axis {axis} has {x.shape[axis]} elements")
        call.flag("largest", largest)
        shape = with_size(x.shape, axis, k)
        return call.results_of([(shape, x.data_type), (shape, "int64")])

    def _dynamic_quantize(self, input: MLOperand, *, label: str = "") -> list[MLOperand]:
        """uint8 values that span the input's range and 0, with their scalar scale and zero point."""
        call = self._call("_dynamic_quantize", label)
        x = call.operand("input", input, ("float32",))
        return call.results_of([(x.shape, "uint8"), ((), "float32"), ((), "uint8")])

    def _matmul_integer(
        self, a: MLOperand, b: MLOperand, a_zero_point: MLOperand, b_zero_point: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """`(a - a_zero_point) @ (b - b_zero_point)` in int32. The first is a scalar; the second may be per column."""
        call = self._call("_matmul_integer", label)
        left, right = call.operand("a", a, BYTES, min_rank=2), call.operand("b", b, BYTES, min_rank=2)
        call.operand("a_zero_point", a_zero_point, (left.data_type,), rank=0)
        call.operand(
            "b_zero_point", b_zero_point, (right.data_type,), shape=right.shape[-1:][: len(b_zero_point.shape)]
        )
        return call.result(product_shape(call, left, right), "int32")

    def _matmul_packed(
        self,
        a: MLOperand,
        b: MLOperand,
        scales: MLOperand,
        bits: int,
        accuracy_level: int,
        zero_points: MLOperand | None = None,
        *,
        label: str = "",
    ) -> MLOperand:
        """`a` times the transpose of weights quantised in blocks along their rows, as ONNX Runtime's MatMulNBits.

        `b` is `[columns, blocks, bytes]`, with values of `bits` bits packed from the low end of each byte, and the
        last block padded. `zero_points` is packed in the same way; without it they lie in the middle of the range.
        """
        call = self._call("_matmul_packed", label)
        left = call.operand("a", a, FLOATS, min_rank=1)
        columns, blocks, block_bytes = call.operand("b", b, ("uint8",), rank=3).sizes
        if call.keep("bits", bits) not in (2, 4, 8):
            call.fail(f"bits must be 2, 4 or 8; got {bits}")
        call.keep("accuracy_level", accuracy_level)
        call.operand("scales", scales, (left.data_type,), shape=(columns, blocks))
        if zero_points is not None:
            call.operand("zero_points", zero_points, ("uint8",), shape=(columns, dims.ceil_divide(blocks * bits, 8)))
        if call.differ(dims.ceil_divide(left.shape[-1], block_bytes * 8 // bits), blocks):
            call.fail(f"the {left.shape[-1]} columns of a do not fill the {blocks} blocks of b")
        return call.result((*left.shape[:-1], columns), left.data_type)

    def _gelu_tanh(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """GELU as GPT-2 approximates it, with `tanh`."""
        return self._unary("_gelu_tanh", input, label, FLOATS)

    def _rms_norm(self, input: MLOperand, scale: MLOperand, epsilon: float, *, label: str = "") -> MLOperand:
        """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis."""
        call = self._call("_rms_norm", label)
        x = call.operand("input", input, FLOATS, min_rank=1)
        call.operand("scale", scale, (x.data_type,), shape=x.shape[-1:])
        call.keep("epsilon", epsilon)
        return call.result_like(x)

    def _rotary(
        self, input: MLOperand, positions: MLOperand, cos: MLOperand, sin: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """Turns each pair of elements half a row apart in `[batch, heads, length, width]`.

        `positions` is `[batch, length]`, and picks rows of the tables, which are half as wide as the input.
        """
        call = self._call("_rotary", label)
        x = call.operand("input", input, FLOATS, rank=4)
        call.operand("positions", positions, ("int64",), shape=(x.shape[0], x.shape[2]))
        for role, table in (("cos", cos), ("sin", sin)):
            call.operand(role, table, (x.data_type,), shape=(cos.shape[0], x.shape[3] // 2))
        return call.result_like(x)

    def _attention(
        self,
        query: MLOperand,
        key: MLOperand,
        value: MLOperand,
        heads: int,
        scale: float,
        mask: MLOperand | None = None,
        *,
        label: str = "",
    ) -> MLOperand:
        """`softmax(query @ key.T * scale + mask) @ value` for each head.

        The query and the result are `[batch, length, heads * width]`. The key and the value are both like that, or
        both `[batch, heads, positions, width]`. The mask is `[batch or 1, heads or 1, length, positions]`.
        """
        call = self._call("_attention", label)
        q = call.operand("query", query, FLOATS, rank=3)
        k = call.operand("key", key, (q.data_type,), min_rank=3)
        v = call.operand("value", value, (q.data_type,), rank=k.rank)
        call.keep("heads", heads)
        call.keep("scale", scale)
        if mask is not None:
            call.operand("mask", mask, (q.data_type,), shape=(*mask.shape[:2], q.shape[1], k.shape[-2]))
        return call.result((*q.shape[:2], v.shape[-1] * (heads if v.rank == 4 else 1)), q.data_type)
