"""Decompositions of quantisation."""

import numpy as np

from ....ir import dims
from ....ir.data_types import INTEGER_RANGE
from ....ir.graph import Value
from ....ops import MLOperand
from ...rewriter import Rewriter
from .movement import part, take
from .registry import decomposes


def _per_element(b: Rewriter, parameter: MLOperand, x: MLOperand) -> MLOperand:
    """Repeat each value over its block, along the axes where broadcasting would not."""
    for axis, (blocks, size) in enumerate(zip(parameter.shape, x.shape)):
        if blocks not in (1, size):
            parameter = take(b, parameter, axis, np.arange(dims.number(size)) // dims.number(size // blocks))
    return parameter


def _exact_type(quantized_type: str) -> str:
    """A type that holds the difference of any two quantised values."""
    return "int64" if quantized_type in ("int32", "uint32") else "float32"


@decomposes("dequantize_linear")
def _dequantize_linear(b: Rewriter, input: MLOperand, scale: MLOperand, zero_point: MLOperand) -> MLOperand:
    zeros = zero_point._value.weight
    if input.data_type == "int32" and zeros is not None and not zeros.array().any():  # A bias, which needs no int64.
        return b.cast(input, scale.data_type) * _per_element(b, scale, input)
    exact = _exact_type(input.data_type)
    steps = b.cast(input, exact) - _per_element(b, b.cast(zero_point, exact), input)
    return b.cast(steps, scale.data_type) * _per_element(b, scale, input)


@decomposes("quantize_linear")
def _quantize_linear(b: Rewriter, input: MLOperand, scale: MLOperand, zero_point: MLOperand) -> MLOperand:
    target, exact = zero_point.data_type, _exact_type(zero_point.data_type)
    steps = b.round_even(input / _per_element(b, scale, input))
    if exact == "int64":  # A cast is unspecified out of range; these bounds saturate any 32-bit result all the same.
        steps = b.clamp(steps, min_value=-(2.0**33), max_value=2.0**33)
    lowest, highest = INTEGER_RANGE[target]
    shifted = b.cast(steps, exact) + _per_element(b, b.cast(zero_point, exact), input)
    return b.cast(b.clamp(shifted, min_value=lowest, max_value=highest), target)


@decomposes("_dynamic_quantize")
def _dynamic_quantize(b: Rewriter, input: MLOperand) -> list[MLOperand]:
    def to_byte(x: MLOperand) -> MLOperand:
        return b.cast(b.clamp(x, min_value=0, max_value=255), "uint8")

    lowest, highest = b.clamp(b.reduce_min(input), max_value=0), b.relu(b.reduce_max(input))
    scale = b.where(b.equal(lowest, highest), b.constant(1.0), (highest - lowest) / 255)
    zero_point = b.round_even(b.clamp(-lowest / scale, min_value=0, max_value=255))
    return [to_byte(b.round_even(input / scale) + zero_point), scale, to_byte(zero_point)]


@decomposes("_matmul_integer")
def _matmul_integer(
    builder: Rewriter, /, a: MLOperand, b: MLOperand, a_zero_point: MLOperand, b_zero_point: MLOperand
) -> MLOperand:
    """A matmul of int8 values with no zero points, and then the terms that those would have added."""

    def signed(x: MLOperand) -> MLOperand:
        if x.data_type == "int8":
            return x
        if (weight := x._value.weight) is not None:
            return builder.constant((weight.array() ^ 0x80).view(np.int8))
        return builder.cast(builder.cast(x, "int32") - 128, "int8")

    def sums(x: MLOperand, axis: int) -> MLOperand:
        if (weight := x._value.weight) is not None:
            return builder.constant(weight.array().sum(axis, np.int32, keepdims=True))
        return builder.reduce_sum(builder.cast(x, "int32"), axes=[len(x.shape) + axis], keep_dimensions=True)

    left, right, zero = signed(a), signed(b), builder.constant(0, "int8")
    left_zero, right_zero = (builder.cast(signed(point), "int32") for point in (a_zero_point, b_zero_point))
    total = builder._matmul_integer(left, right, zero, zero)
    total -= left_zero * (sums(right, -2) - right_zero * dims.number(a.shape[-1]))
    known = right_zero._value.weight
    return total if known is not None and not known.array().any() else total - sums(left, -1) * right_zero


@decomposes("_matmul_packed")
def _matmul_packed(
    builder: Rewriter,
    /,
    a: MLOperand,
    b: MLOperand,
    scales: MLOperand,
    bits: int,
    accuracy_level: int,
    zero_points: MLOperand | None = None,
) -> MLOperand:
    """Dequantise at each run, so that the weights stay packed in memory."""

    def unpacked(packed: MLOperand) -> MLOperand:
        *lead, count = dims.numbers(packed.shape)
        if bits == 4 and (weight := packed._value.weight) is not None:
            nibbles = weight.reinterpreted((*lead, 2 * count), "uint4")
            return builder.cast(builder._operand(Value.of(nibbles)), a.data_type)
        shifted = builder.floor(
            builder.reshape(builder.cast(packed, a.data_type), [*lead, count, 1]) / 2.0 ** np.arange(0, 8, bits)
        )
        return builder.reshape(shifted - builder.floor(shifted / 2**bits) * 2**bits, [*lead, count * 8 // bits])

    columns, blocks, _ = b.shape
    zeros = (
        2 ** (bits - 1)
        if zero_points is None
        else builder.reshape(part(builder, unpacked(zero_points), 1, 0, blocks), [columns, blocks, 1])
    )
    weights = (unpacked(b) - zeros) * builder.reshape(scales, [columns, blocks, 1])
    rows = part(builder, builder.reshape(weights, [columns, blocks * weights.shape[2]]), 1, 0, a.shape[-1])
    flat = builder.reshape(a, [dims.product(a.shape[:-1]), a.shape[-1]])
    return builder.reshape(builder.gemm(flat, rows, b_transpose=True), [*a.shape[:-1], columns])
