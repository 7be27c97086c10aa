"""Decompositions of the normalisations."""

from collections.abc import Sequence

from ....ops import MLOperand
from ...rewriter import Rewriter
from .registry import decomposes


def _aligned(b: Rewriter, parameter: MLOperand, axes: Sequence[int], x: MLOperand) -> MLOperand:
    """`parameter`, whose axes are `axes` of `x`, in a shape that broadcasts against `x`."""
    if list(axes) != sorted(axes):
        parameter = b.transpose(parameter, permutation=[axes.index(axis) for axis in sorted(axes)])
    return b.reshape(parameter, [size if axis in axes else 1 for axis, size in enumerate(x.shape)])


def _affine(
    b: Rewriter, x: MLOperand, axes: Sequence[int], scale: MLOperand | None = None, bias: MLOperand | None = None
) -> MLOperand:
    scaled = x if scale is None else x * _aligned(b, scale, axes, x)
    return scaled if bias is None else scaled + _aligned(b, bias, axes, x)


def _standardized(b: Rewriter, x: MLOperand, axes: Sequence[int], epsilon: float) -> MLOperand:
    centered = x - b.reduce_mean(x, axes=axes, keep_dimensions=True)
    return centered / b.sqrt(b.reduce_mean(centered * centered, axes=axes, keep_dimensions=True) + epsilon)


@decomposes("batch_normalization")
def _batch_normalization(
    b: Rewriter, input: MLOperand, mean: MLOperand, variance: MLOperand, axis: int, epsilon: float, **affine: MLOperand
) -> MLOperand:
    deviation = _aligned(b, b.sqrt(variance + epsilon), [axis], input)
    return _affine(b, (input - _aligned(b, mean, [axis], input)) / deviation, [axis], **affine)


@decomposes("instance_normalization")
def _instance_normalization(
    b: Rewriter, input: MLOperand, layout: str, epsilon: float, **affine: MLOperand
) -> MLOperand:
    standardized = _standardized(b, input, [layout.index("h"), layout.index("w")], epsilon)
    return _affine(b, standardized, [layout.index("c")], **affine)


@decomposes("layer_normalization")
def _layer_normalization(
    b: Rewriter, input: MLOperand, axes: Sequence[int], epsilon: float, **affine: MLOperand
) -> MLOperand:
    return _affine(b, _standardized(b, input, axes, epsilon), axes, **affine)
