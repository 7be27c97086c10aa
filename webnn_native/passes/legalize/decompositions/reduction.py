"""Decompositions of reductions, softmax and matmuls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import dims
from ....ir.data_types import FLOATS
from ....ops import MLOperand
from ....ops.reduction import reduced_shape
from ...rewriter import Rewriter
from .movement import dimension, part
from .registry import decomposes

_PAIRWISE = {"reduce_max": "max", "reduce_min": "min", "reduce_product": "mul", "reduce_sum": "add"}


@decomposes("reduce_sum")
def _integer_sum(b: Rewriter, input: MLOperand, axes: Sequence[int], keep_dimensions: bool) -> MLOperand | None:
    """The last of the running totals, which is exact, and unlike halving needs no number for the size."""
    if input.data_type in FLOATS:
        return None
    x = input
    for axis in axes:
        x = part(b, b.cumulative_sum(x, axis), axis, x.shape[axis] - 1, 1)
    return b.reshape(x, reduced_shape(input.shape, axes, keep_dimensions))


@decomposes(*_PAIRWISE)
def _by_halves(b: Rewriter, op: str, input: MLOperand, axes: Sequence[int], keep_dimensions: bool) -> MLOperand:
    """Combine one half of an axis with the other until one element is left."""
    combine = getattr(b, _PAIRWISE[op])
    x = input
    for axis in axes:
        odd_ones = []
        while (size := dims.number(x.shape[axis])) > 1:
            half = size // 2
            if size % 2:
                odd_ones.append(part(b, x, axis, size - 1, 1))
            x = combine(part(b, x, axis, 0, half), part(b, x, axis, half, half))
        for odd_one in odd_ones:
            x = combine(x, odd_one)
    return b.reshape(x, reduced_shape(input.shape, axes, keep_dimensions))


@decomposes("reduce_l1")
def _reduce_l1(b: Rewriter, input: MLOperand, axes: Sequence[int], keep_dimensions: bool) -> MLOperand:
    magnitudes = input if input.data_type.startswith("u") else b.abs(input)
    return b.reduce_sum(magnitudes, axes=axes, keep_dimensions=keep_dimensions)


@decomposes("reduce_sum_square")
def _reduce_sum_square(b: Rewriter, input: MLOperand, axes: Sequence[int], keep_dimensions: bool) -> MLOperand:
    return b.reduce_sum(input * input, axes=axes, keep_dimensions=keep_dimensions)


@decomposes("reduce_l2")
def _reduce_l2(b: Rewriter, input: MLOperand, axes: Sequence[int], keep_dimensions: bool) -> MLOperand:
    return b.sqrt(b.reduce_sum_square(input, axes=axes, keep_dimensions=keep_dimensions))


@decomposes("reduce_log_sum")
def _reduce_log_sum(b: Rewriter, input: MLOperand, axes: Sequence[int], keep_dimensions: bool) -> MLOperand:
    return b.log(b.reduce_sum(input, axes=axes, keep_dimensions=keep_dimensions))


@decomposes("reduce_mean")
def _reduce_mean(b: Rewriter, input: MLOperand, axes: Sequence[int], keep_dimensions: bool) -> MLOperand:
    count = dimension(b, dims.product(input.shape[axis] for axis in axes), input.data_type)
    return b.reduce_sum(input, axes=axes, keep_dimensions=keep_dimensions) / count


@decomposes("reduce_log_sum_exp")
def _reduce_log_sum_exp(b: Rewriter, input: MLOperand, axes: Sequence[int], keep_dimensions: bool) -> MLOperand:
    # The shift is kept finite, since taking an infinite peak from itself gives NaN.
    limit = float(np.finfo(input.data_type).max)
    shift = b.clamp(b.reduce_max(input, axes=axes, keep_dimensions=True), min_value=-limit, max_value=limit)
    result = b.reduce_log_sum(b.exp(input - shift), axes=axes, keep_dimensions=True) + shift
    return b.reshape(result, reduced_shape(input.shape, axes, keep_dimensions))


def _with_axis_last(
    b: Rewriter, x: MLOperand, axis: int, apply: Callable[[MLOperand, int], list[MLOperand]]
) -> list[MLOperand] | None:
    last = len(x.shape) - 1
    if axis == last:
        return None
    swap = [{axis: last, last: axis}.get(other, other) for other in range(last + 1)]
    return [b.transpose(y, permutation=swap) for y in apply(b.transpose(x, permutation=swap), last)]


@decomposes("softmax")
def _softmax_on_last_axis(b: Rewriter, input: MLOperand, axis: int) -> list[MLOperand] | None:
    return _with_axis_last(b, input, axis, lambda x, last: [b.softmax(x, last)])


@decomposes("_top_k")
def _top_k_on_last_axis(b: Rewriter, input: MLOperand, k: int, axis: int, largest: bool) -> list[MLOperand] | None:
    return _with_axis_last(b, input, axis, lambda x, last: b._top_k(x, k, last, largest))


@decomposes("_top_k")
def _smallest_as_largest(b: Rewriter, input: MLOperand, k: int, axis: int, largest: bool) -> list[MLOperand] | None:
    if largest or input.data_type.startswith("u"):
        return None
    offset = 0 if input.data_type in FLOATS else -1  # -1 - x reverses the order of integers, and cannot overflow.
    values, indices = b._top_k(offset - input, k, axis, True)
    return [offset - values, indices]


@decomposes("arg_max", "arg_min")
def _first_match(b: Rewriter, op: str, input: MLOperand, axis: int, **options: Any) -> MLOperand:
    extreme = (b.reduce_max if op == "arg_max" else b.reduce_min)(input, axes=[axis], keep_dimensions=True)
    return b.arg_max(b.cast(b.equal(input, extreme), "float32"), axis, **options)


@decomposes("softmax")
def _softmax(b: Rewriter, input: MLOperand, axis: int) -> MLOperand:
    weights = b.exp(input - b.reduce_max(input, axes=[axis], keep_dimensions=True))
    return weights / b.reduce_sum(weights, axes=[axis], keep_dimensions=True)


@decomposes("gemm")
def _gemm(
    builder: Rewriter,
    /,
    a: MLOperand,
    b: MLOperand,
    alpha: float,
    beta: float,
    a_transpose: bool,
    b_transpose: bool,
    c: MLOperand | None = None,
) -> MLOperand:
    product = (builder.transpose(a) if a_transpose else a) @ (builder.transpose(b) if b_transpose else b)
    scaled = builder.linear(product, alpha=alpha)
    return scaled if c is None else scaled + builder.linear(c, alpha=beta)
