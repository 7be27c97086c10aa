"""Conversion between floats and quantised integers."""

from ..ir.data_types import BYTES, FLOATS, NIBBLES
from ..ir.graph import Value
from .base import BuilderBase
from .call import Call
from .operand import MLOperand

QUANTIZED = (*BYTES, "int32", "uint32", *NIBBLES)


class QuantizationOps(BuilderBase):
    def quantize_linear(
        self, input: MLOperand, scale: MLOperand, zero_point: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """`round_even(input / scale) + zero_point`, limited to the range of the type of `zero_point`.

        `scale` and `zero_point` have the input's rank. Each of their elements serves a block of the input, so each
        of their dimensions divides the input's.
        """
        call = self._call("quantize_linear", label)
        x = call.operand("input", input, FLOATS)
        step = call.operand("scale", scale, (x.data_type,), rank=x.rank)
        _check_blocks(call, x, step)
        return call.result(x.shape, call.operand("zero_point", zero_point, QUANTIZED, shape=step.shape).data_type)

    def dequantize_linear(
        self, input: MLOperand, scale: MLOperand, zero_point: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """`(input - zero_point) * scale`, in the type of `scale`. Blocks are as in `quantize_linear`."""
        call = self._call("dequantize_linear", label)
        x = call.operand("input", input, QUANTIZED)
        step = call.operand("scale", scale, FLOATS, rank=x.rank)
        _check_blocks(call, x, step)
        call.operand("zero_point", zero_point, (x.data_type,), shape=step.shape)
        return call.result(x.shape, step.data_type)


def _check_blocks(call: Call, x: Value, scale: Value) -> None:
    if any(call.differ(size % blocks, 0) for size, blocks in zip(x.shape, scale.shape)):
        call.fail(f"each dimension of scale {list(scale.shape)} must divide that of the input {list(x.shape)}")
