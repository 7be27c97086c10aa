"""Decompositions of convolution, pooling and resampling."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir import dims, windows
from ....ir.data_types import FLOATS, Array, value_range
from ....ops import MLOperand
from ...rewriter import Rewriter
from .elementwise import scalar
from .movement import take
from .registry import decomposes

Sizes = Sequence[int]
_POOLS = ("average_pool2d", "l2_pool2d", "max_pool2d")


def _in_layout(b: Rewriter, x: MLOperand, source: str, target: str) -> MLOperand:
    return x if source == target else b.transpose(x, permutation=windows.permutation(source, target))


@decomposes("conv2d", "conv_transpose2d")
def _convolution_in_preferred_layout(
    b: Rewriter, op: str, input: MLOperand, filter: MLOperand, input_layout: str, filter_layout: str, **options: Any
) -> MLOperand | None:
    wanted = "ohwi" if b.layout == "nhwc" else "oihw" if op == "conv2d" else "iohw"
    if (input_layout, filter_layout) == (b.layout, wanted):
        return None
    x, kernel = _in_layout(b, input, input_layout, b.layout), _in_layout(b, filter, filter_layout, wanted)
    (y,) = b.call(op, input=x, filter=kernel, input_layout=b.layout, filter_layout=wanted, **options)
    return _in_layout(b, y, b.layout, input_layout)


@decomposes("conv_transpose2d")
def _conv_transpose2d(
    b: Rewriter,
    input: MLOperand,
    filter: MLOperand,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    output_padding: Sizes,
    groups: int,
    input_layout: Any,
    filter_layout: str,
    bias: MLOperand | None = None,
) -> MLOperand:
    """Spread the image out with zeros, and convolve it with the filter turned round."""
    kernel = _in_layout(b, filter, filter_layout, "ohwi")
    features, height, width, channels = kernel.shape
    by_group = b.transpose(
        b.reshape(kernel, [features, height * width, groups, channels // groups]), permutation=[2, 0, 1, 3]
    )
    turned = b.reshape(b.reverse(by_group, axes=[2]), [groups * features, height, width, channels // groups])
    x = input
    for i, (axis, window) in enumerate(zip(_image_axes(input_layout), (height, width))):
        size, margin = dims.number(x.shape[axis]), dims.number(windows.reach(window, dilations[i])) - 1
        places = np.arange(
            padding[2 * i] - margin, (size - 1) * strides[i] + 1 + margin - padding[2 * i + 1] + output_padding[i]
        )
        real = (places % strides[i] == 0) & (places >= 0) & (places < size * strides[i])
        with_zero = b.pad(x, [0] * 4, [int(other == axis) for other in range(4)])
        x = take(b, with_zero, axis, np.where(real, places // strides[i], size))
    return b.conv2d(
        x, turned, dilations=dilations, groups=groups, input_layout=input_layout, filter_layout="ohwi", bias=bias
    )


@decomposes(*_POOLS)
def _pool_in_preferred_layout(b: Rewriter, op: str, input: MLOperand, layout: str, **options: Any) -> MLOperand | None:
    if layout == b.layout:
        return None
    (y,) = b.call(op, input=_in_layout(b, input, layout, b.layout), layout=b.layout, **options)
    return _in_layout(b, y, b.layout, layout)


def _image_axes(layout: str) -> tuple[int, int]:
    return layout.index("h"), layout.index("w")


def _whole_padding(x: MLOperand, layout: str, padding: Sizes, output_sizes: Sizes, window: dict[str, Any]) -> Sizes:
    return windows.whole_window_padding(windows.rearranged(x.shape, layout, "hw"), padding, output_sizes, **window)


@decomposes(*_POOLS)
def _pool_without_padding(
    b: Rewriter, op: str, input: MLOperand, layout: str, padding: Sizes, output_sizes: Sizes, **window: Sizes
) -> MLOperand | None:
    """Pad with a value that changes nothing, pool whole windows, then correct those that held padding."""
    top, bottom, left, right = _whole_padding(input, layout, padding, output_sizes, window)
    if not (top or bottom or left or right):
        return None
    image = dims.numbers(windows.rearranged(input.shape, layout, "hw"))
    neutral = value_range(input.data_type)[0] if op == "max_pool2d" else 0
    before, after = (
        windows.rearranged(widths, "nchw", layout) for widths in ([0, 0, top, left], [0, 0, bottom, right])
    )
    (pooled,) = b.call(op, input=b.pad(input, before, after, value=neutral), layout=layout, **window)

    def inside(axis: int) -> Array:
        """How many of each window's taps fall in the image."""
        starts = np.arange(output_sizes[axis]) * window["strides"][axis] - padding[2 * axis]
        taps, dilation = window["window_dimensions"][axis], window["dilations"][axis]
        return (-((starts - image[axis]) // dilation)).clip(0, taps) - (-(starts // dilation)).clip(0, taps)

    counts = np.outer(inside(0), inside(1)).reshape(windows.rearranged((1, 1, *output_sizes), "nchw", layout))
    if op == "average_pool2d":
        return pooled * (np.prod(window["window_dimensions"]) / np.maximum(counts, 1))
    if op == "max_pool2d" and not counts.all():
        return b.where(b.constant(counts > 0), pooled, scalar(b, 0, input))
    return pooled


@decomposes("l2_pool2d")
def _l2_pool2d(
    b: Rewriter, input: MLOperand, layout: str, padding: Sizes, output_sizes: Sizes, **window: Any
) -> MLOperand | None:
    if any(_whole_padding(input, layout, padding, output_sizes, window)):
        return None
    return b.sqrt(
        b.call("average_pool2d", input=input * input, layout=layout, **window)[0] * np.prod(window["window_dimensions"])
    )


@decomposes("average_pool2d", "max_pool2d")
def _pool_by_slices(
    b: Rewriter, op: str, input: MLOperand, layout: str, padding: Sizes, output_sizes: Sizes, **window: Sizes
) -> MLOperand | None:
    """Combine one strided slice for each tap: down the rows first, then across the columns."""
    if any(_whole_padding(input, layout, padding, output_sizes, window)):
        return None
    for axis, (taps, stride, dilation, size) in enumerate(
        zip(window["window_dimensions"], window["strides"], window["dilations"], output_sizes), start=layout.index("h")
    ):
        starts, spans, strides = [0] * 4, list(input.shape), [1] * 4
        spans[axis], strides[axis] = (size - 1) * stride + 1, stride
        slices = []
        for tap in range(taps):
            starts[axis] = tap * dilation
            slices.append(b.slice(input, starts, spans, strides=strides))
        input = functools.reduce(b.max, slices) if op == "max_pool2d" else functools.reduce(b.add, slices) / taps
    return input


@decomposes("resample2d")
def _resample_integers(b: Rewriter, input: MLOperand, mode: Any, axes: Sizes, sizes: Sizes) -> MLOperand | None:
    if input.data_type in FLOATS or mode != "linear":
        return None
    return b.cast(
        b.round_even(b.resample2d(b.cast(input, "float32"), mode=mode, axes=axes, sizes=sizes) + 2**-10),
        input.data_type,
    )


@decomposes("resample2d")
def _resample_by_gathers(b: Rewriter, input: MLOperand, mode: str, axes: Sizes, sizes: Sizes) -> MLOperand | None:
    if mode == "linear" and input.data_type not in FLOATS:
        return None
    for axis, size in zip(axes, sizes):
        old = dims.number(input.shape[axis])
        centers = (2 * np.arange(size) + 1) * old  # In units of 1 / (2 * size) of an input element.
        if mode == "nearest-neighbor":
            input = take(b, input, axis, (centers - 1) // (2 * size))
        elif size != old:
            position = (centers / (2 * size) - 0.5).clip(0, old - 1)
            below, above = np.floor(position).astype(int), np.ceil(position).astype(int)
            weight = (position - below).reshape([size if other == axis else 1 for other in range(4)])
            input = take(b, input, axis, below) * (1 - weight) + take(b, input, axis, above) * weight
    return input
