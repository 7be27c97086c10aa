"""Kernels that slide over images: convolution, pooling and resampling."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..ir.data_types import Array
from .table import KernelTable

Sizes = Sequence[int]
_Region = tuple[slice, slice]


def _taps(
    image: Sizes, result: Sizes, window: Sizes, padding: Sizes, strides: Sizes, dilations: Sizes
) -> Iterator[tuple[tuple[int, int], _Region, _Region]]:
    """For each position in the window: the part of the image that it reads, and the part of the result that gets it.

    Result element `i` reads image element `i * stride + tap * dilation - padding`, where that lies in the image.
    """

    def along(axis: int) -> Iterator[tuple[int, slice, slice]]:
        stride = strides[axis]
        for tap in range(window[axis]):
            shift = tap * dilations[axis] - padding[2 * axis]
            first = max(0, -(shift // stride))
            last = min(result[axis] - 1, (image[axis] - 1 - shift) // stride)
            if first <= last:
                yield tap, slice(first * stride + shift, last * stride + shift + 1, stride), slice(first, last + 1)

    for (row, read_y, write_y), (column, read_x, write_x) in itertools.product(along(0), along(1)):
        yield (row, column), (read_y, read_x), (write_y, write_x)


def _mix_channels(x: Array, matrices: Array) -> Array:
    """`[n, groups, in, h, w]` by `[groups, out, in]` gives `[n, groups, out, h, w]`."""
    batch, groups, channels, height, width = x.shape
    mixed = np.ascontiguousarray(matrices) @ x.reshape(batch, groups, channels, height * width)
    return mixed.reshape(batch, groups, -1, height, width)


def _grouped(input: Array, layout: str, groups: int) -> Array:
    x = np.einsum(f"{layout}->nchw", input)
    return x.reshape(x.shape[0], groups, -1, *x.shape[2:])


def _ungrouped(y: Array, bias: Array | None, layout: str) -> Array:
    y = y.reshape(y.shape[0], -1, *y.shape[3:])
    return np.einsum(f"nchw->{layout}", y if bias is None else y + bias[:, None, None])


def _conv2d(
    input: Array,
    filter: Array,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    groups: int,
    input_layout: str,
    filter_layout: str,
    bias: Array | None = None,
) -> Array:
    x = _grouped(input, input_layout, groups)
    w = np.einsum(f"{filter_layout}->oihw", filter)
    w = w.reshape(groups, -1, *w.shape[1:])
    image, window = x.shape[3:], w.shape[3:]
    sizes = [
        (image[i] + padding[2 * i] + padding[2 * i + 1] - (window[i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i in range(2)
    ]
    y = np.zeros((x.shape[0], groups, w.shape[1], *sizes))
    for tap, read, write in _taps(image, sizes, window, padding, strides, dilations):
        y[..., *write] += _mix_channels(x[..., *read], w[..., *tap])
    return _ungrouped(y, bias, input_layout)


def _conv_transpose2d(
    input: Array,
    filter: Array,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    output_padding: Sizes,
    groups: int,
    input_layout: str,
    filter_layout: str,
    bias: Array | None = None,
) -> Array:
    x = _grouped(input, input_layout, groups)
    w = np.einsum(f"{filter_layout}->iohw", filter)
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    image, window = x.shape[3:], w.shape[3:]
    uncut = [(image[i] - 1) * strides[i] + (window[i] - 1) * dilations[i] + 1 + output_padding[i] for i in range(2)]
    sizes = [uncut[i] - padding[2 * i] - padding[2 * i + 1] for i in range(2)]
    y = np.zeros((x.shape[0], groups, w.shape[1], *sizes))
    # The taps of the convolution that this one transposes, with reading and writing exchanged.
    for tap, write, read in _taps(sizes, image, window, padding, strides, dilations):
        y[..., *write] += _mix_channels(x[..., *read], w[..., *tap])
    return _ungrouped(y, bias, input_layout)


def _pooling(
    start: Callable[[Array], Array], combine: np.ufunc, finish: Callable[[Array, Array], Array]
) -> Callable[..., Array]:
    """A kernel that combines `start(input)` over each window, then calls `finish` with the windows' element counts."""

    def kernel(
        input: Array,
        layout: str,
        window_dimensions: Sizes,
        padding: Sizes,
        strides: Sizes,
        dilations: Sizes,
        output_sizes: Sizes,
    ) -> Array:
        x = start(np.einsum(f"{layout}->nchw", input))
        y, count = np.zeros((*x.shape[:2], *output_sizes), x.dtype), np.zeros(output_sizes, np.int64)
        for _, read, write in _taps(x.shape[2:], output_sizes, window_dimensions, padding, strides, dilations):
            y[..., *write] = np.where(count[write] == 0, x[..., *read], combine(y[..., *write], x[..., *read]))
            count[write] += 1
        return np.einsum(f"nchw->{layout}", finish(y, count))

    return kernel


def _resample2d(input: Array, mode: str, axes: Sizes, sizes: Sizes) -> Array:
    y = input
    for axis, size in zip(axes, sizes):
        old = input.shape[axis]
        # The source coordinate is (i + 0.5) * old / size - 0.5. Kept as a fraction, it has exact ties.
        denominator = 2 * size
        numerator = np.clip((2 * np.arange(size) + 1) * old - size, 0, (old - 1) * denominator)
        below, remainder = np.divmod(numerator, denominator)
        if mode == "nearest-neighbor":
            y = y.take(below + (remainder > size), axis)
        else:
            weight = (remainder / denominator).reshape(size, *[1] * (3 - axis))
            y = y.take(below, axis) * (1 - weight) + y.take(below + (remainder > 0), axis) * weight
    # Integers round their halves up. The margin keeps float error from deciding which way.
    return np.rint(y + 2**-10) if input.dtype.kind != "f" else y


KERNELS = KernelTable()
KERNELS.exact(max_pool2d=_pooling(np.asarray, np.maximum, lambda greatest, count: greatest))
KERNELS.computing(
    average_pool2d=_pooling(np.asarray, np.add, lambda total, count: total / np.maximum(count, 1)),
    conv2d=_conv2d,
    conv_transpose2d=_conv_transpose2d,
    l2_pool2d=_pooling(np.square, np.add, lambda total, count: np.sqrt(total)),
    resample2d=_resample2d,
)
