"""Matmuls that may quantise their input as they run, for targets with no such kernel. The weights stay small."""

from typing import Any

import numpy as np

from ....ir import dims
from ....ops import MLOperand
from ...rewriter import Rewriter
from .registry import decomposes


def _dequantized(b: Rewriter, weights: MLOperand, scales: MLOperand) -> MLOperand:
    zero_points = np.full(dims.numbers(scales.shape), 128 if weights.data_type == "uint8" else 0)
    return b.dequantize_linear(weights, scales, b.constant(zero_points, weights.data_type))


@decomposes("_matmul_dynamic")
def _matmul_dynamic(b: Rewriter, input: MLOperand, weights: MLOperand, scales: MLOperand) -> MLOperand:
    rows = b.reshape(input, (dims.product(input.shape[:-1]), input.shape[-1]))
    y = b.gemm(rows, _dequantized(b, weights, scales), b_transpose=True)
    return b.reshape(y, (*input.shape[:-1], weights.shape[0]))


@decomposes("_conv2d_dynamic")
def _conv2d_dynamic(b: Rewriter, input: MLOperand, filter: MLOperand, scales: MLOperand, **options: Any) -> MLOperand:
    shape = [size if axis == "o" else 1 for axis, size in zip(options["filter_layout"], filter.shape)]
    return b.conv2d(input, _dequantized(b, filter, b.reshape(scales, shape)), **options)
