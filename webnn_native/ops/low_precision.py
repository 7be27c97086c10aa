"""Private operators for matmuls of quantised operands."""

from collections.abc import Sequence

from ..ir import dims
from ..ir.data_types import BYTES, FLOATS
from .base import BuilderBase
from .convolution import convolved
from .matrix import matmul_shape
from .operand import MLOperand


class LowPrecisionOps(BuilderBase):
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
        return call.result(matmul_shape(call, left, right), "int32")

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

    def _matmul_dynamic(
        self, input: MLOperand, weights: MLOperand, scales: MLOperand, bias: MLOperand | None = None, *, label: str = ""
    ) -> MLOperand:
        """`input` times the transpose of `weights * scales`, where a kernel may quantise each row of `input` to 8 bits.

        `weights` is `[columns, depth]`. int8 has a scale for each row, and int4 one for each block of a row, so
        `scales` is `[columns, blocks]`. uint8 stands for int8 with 128 added. Only a late pass adds a `bias`.
        """
        call = self._call("_matmul_dynamic", label)
        x = call.operand("input", input, ("float32",), min_rank=1)
        columns, depth = call.operand("weights", weights, (*BYTES, "int4"), rank=2).sizes
        blocks = scales._value.sizes[-1] if weights.data_type == "int4" else 1
        call.operand("scales", scales, ("float32",), shape=(columns, blocks))
        if bias is not None:
            call.operand("bias", bias, ("float32",), shape=(columns,))
        if call.differ(x.shape[-1], depth) or depth % blocks:
            call.fail(f"the {x.shape[-1]} columns of input do not match {depth} weights in {blocks} blocks")
        return call.result((*x.shape[:-1], columns), "float32")

    def _conv2d_dynamic(
        self,
        input: MLOperand,
        filter: MLOperand,
        scales: MLOperand,
        *,
        padding: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int],
        groups: int,
        input_layout: str,
        filter_layout: str,
        bias: MLOperand | None = None,
        label: str = "",
    ) -> MLOperand:
        """`conv2d` with an int8 filter and a scale for each output channel. A kernel may quantise each image."""
        call = self._call("_conv2d_dynamic", label)
        x = call.operand("input", input, ("float32",), rank=4)
        kernel = call.operand("filter", filter, ("int8",), rank=4)
        call.operand("scales", scales, ("float32",), shape=(kernel.shape[filter_layout.index("o")],))
        return convolved(call, x, kernel, padding, strides, dilations, groups, input_layout, filter_layout, bias)

    def _round_bfloat16(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The nearest bfloat16, held in float32."""
        return self._unary("_round_bfloat16", input, label, ("float32",))
