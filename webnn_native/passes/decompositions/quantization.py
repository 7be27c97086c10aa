"""Decompositions of quantisation."""

import numpy as np

from ...ir import dims
from ...ir.data_types import INTEGER_RANGE
from ...ops import MLOperand
from ..rewriter import Rewriter
from .movement import take
from .registry import decomposes


def _per_element(b: Rewriter, parameter: MLOperand, x: MLOperand) -> MLOperand:
    """Repeat each value over its block, along the axes where broadcasting would not."""
    for axis, (blocks, size) in enumerate(zip(dims.numbers(parameter.shape), dims.numbers(x.shape))):
        if blocks > 1:
            parameter = take(b, parameter, axis, np.arange(size) // (size // blocks))
    return parameter


def _exact_type(quantized_type: str) -> str:
    """A type that holds the difference of any two quantised values."""
    return "int64" if quantized_type in ("int32", "uint32") else "float32"


@decomposes("dequantize_linear")
def _dequantize_linear(b: Rewriter, input: MLOperand, scale: MLOperand, zero_point: MLOperand) -> MLOperand:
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
