"""Kernels that combine elements along axes: reductions, matmuls and normalisations."""

from collections.abc import Callable, Sequence

import numpy as np

from ..ir.data_types import Array
from .table import KernelTable

Axes = tuple[int, ...]


def _reduction(reduce: Callable[[Array, Axes], Array]) -> Callable[..., Array]:
    def kernel(input: Array, axes: Axes, keep_dimensions: bool) -> Array:
        reduced = np.asarray(reduce(input, axes))
        return reduced if keep_dimensions else reduced.squeeze(axes)

    return kernel


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, dtype=x.dtype, keepdims=True)


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = x.max(axes, keepdims=True)
    shift = np.where(np.isfinite(peak), peak, 0)
    return np.log(_sum(np.exp(x - shift), axes)) + shift


def _softmax(input: Array, axis: int) -> Array:
    weights = np.exp(input - input.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _cumulative_sum(input: Array, axis: int, exclusive: bool, reversed: bool) -> Array:
    step = -1 if reversed else 1
    totals = np.cumsum(np.moveaxis(input, axis, 0)[::step], 0, dtype=input.dtype)
    if exclusive:
        totals = np.concatenate([np.zeros_like(totals[:1]), totals[:-1]])
    return np.moveaxis(totals[::step], 0, axis)


def _gemm(
    a: Array, b: Array, alpha: float, beta: float, a_transpose: bool, b_transpose: bool, c: Array | None = None
) -> Array:
    product = alpha * ((a.T if a_transpose else a) @ (b.T if b_transpose else b))
    return product if c is None else product + beta * c


def _spread(parameter: Array, axes: Sequence[int], rank: int) -> Array:
    """Put each axis of `parameter` at its place in `axes`, so that it broadcasts."""
    padded = parameter.reshape(parameter.shape + (1,) * (rank - len(axes)))
    return np.moveaxis(padded, range(len(axes)), axes)


def _normalize(
    x: Array,
    mean: Array,
    variance: Array,
    axes: Sequence[int],
    epsilon: float,
    scale: Array | None = None,
    bias: Array | None = None,
) -> Array:
    y = (x - mean) / np.sqrt(variance + epsilon)
    y = y if scale is None else y * _spread(scale, axes, x.ndim)
    return y if bias is None else y + _spread(bias, axes, x.ndim)


def _batch_normalization(
    input: Array, mean: Array, variance: Array, axis: int, epsilon: float, **affine: Array
) -> Array:
    mean, variance = _spread(mean, [axis], input.ndim), _spread(variance, [axis], input.ndim)
    return _normalize(input, mean, variance, [axis], epsilon, **affine)


def _instance_normalization(input: Array, layout: str, epsilon: float, **affine: Array) -> Array:
    image = (layout.index("h"), layout.index("w"))
    mean, variance = input.mean(image, keepdims=True), input.var(image, keepdims=True)
    return _normalize(input, mean, variance, [layout.index("c")], epsilon, **affine)


def _layer_normalization(input: Array, axes: Axes, epsilon: float, **affine: Array) -> Array:
    return _normalize(input, input.mean(axes, keepdims=True), input.var(axes, keepdims=True), axes, epsilon, **affine)


KERNELS = KernelTable()
KERNELS.exact(
    arg_max=lambda input, axis, keep_dimensions, output_data_type: input.argmax(axis, keepdims=keep_dimensions),
    arg_min=lambda input, axis, keep_dimensions, output_data_type: input.argmin(axis, keepdims=keep_dimensions),
    reduce_max=_reduction(lambda x, axes: x.max(axes, keepdims=True)),
    reduce_min=_reduction(lambda x, axes: x.min(axes, keepdims=True)),
)
KERNELS.computing(
    batch_normalization=_batch_normalization,
    cumulative_sum=_cumulative_sum,
    gemm=_gemm,
    instance_normalization=_instance_normalization,
    layer_normalization=_layer_normalization,
    matmul=lambda a, b: a @ b,
    reduce_l1=_reduction(lambda x, axes: _sum(np.abs(x), axes)),
    reduce_l2=_reduction(lambda x, axes: np.sqrt(_sum(x * x, axes))),
    reduce_log_sum=_reduction(lambda x, axes: np.log(_sum(x, axes))),
    reduce_log_sum_exp=_reduction(_log_sum_exp),
    reduce_mean=_reduction(lambda x, axes: x.mean(axes, keepdims=True)),
    reduce_product=_reduction(lambda x, axes: x.prod(axes, dtype=x.dtype, keepdims=True)),
    reduce_sum=_reduction(_sum),
    reduce_sum_square=_reduction(lambda x, axes: _sum(x * x, axes)),
    softmax=_softmax,
)
