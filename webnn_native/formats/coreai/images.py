"""Convolution, pooling and resampling. Core AI's have no padding or bias of their own."""

import math
from collections.abc import Sequence

from ...ir import dims, windows
from ...ir.dims import Dim
from ...ir.graph import Value
from .emitter import Emitter, Lowering, tensor_type, unsigned
from .library import Tensor, ai

Sizes = Sequence[int]


def _padded(e: Emitter, x: Tensor, data_type: str, padding: Sizes, value: float = 0) -> Tensor:
    return ai.pad(x, unsigned(0, 0, 0, 0, *padding), e.constant(value, data_type)) if any(padding) else x


def _biased(e: Emitter, y: Tensor, bias: Value | None) -> Tensor:
    return y if bias is None else ai.broadcasting_add(y, e.reshape(e[bias], [1, *bias.shape, 1, 1]))


def _conv2d(
    e: Emitter,
    input: Value,
    filter: Value,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    groups: int,
    bias: Value | None = None,
    **layouts: str,
) -> Tensor:
    x = _padded(e, e[input], input.data_type, padding)
    y = ai.conv2d(x, e[filter], unsigned(*strides), unsigned(*dilations), e.constant(groups, "uint32"))
    return _biased(e, y, bias)


def _conv_transpose2d(
    e: Emitter,
    input: Value,
    filter: Value,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    output_padding: Sizes,
    groups: int,
    bias: Value | None = None,
    **layouts: str,
) -> Tensor:
    """Core AI's padding is the same on both sides, so the whole result is made, and then cut."""
    none, (bottom, right) = unsigned(0, 0), output_padding
    count = e.constant(groups, "uint32")
    y = ai.conv_transpose2d(e[input], e[filter], unsigned(*strides), none, unsigned(*dilations), none, count)
    shape = [input.shape[0], filter.shape[1] * groups]
    shape += [(input.shape[2 + i] - 1) * strides[i] + windows.reach(filter.shape[2 + i], dilations[i]) for i in (0, 1)]
    y = _padded(e, e.shaped(y, shape), input.data_type, [0, bottom, 0, right])
    shape[2:] = shape[2] + bottom, shape[3] + right
    for axis, before, after in ((2, *padding[:2]), (3, *padding[2:])):
        if before or after:
            y = e.part(y, shape, axis, before, shape[axis] - after)
            shape[axis] -= before + after
    return _biased(e, y, bias)


def _pool(is_average: bool) -> Lowering:
    def lower(
        e: Emitter,
        input: Value,
        layout: str,
        padding: Sizes,
        output_sizes: Sequence[Dim],
        window_dimensions: Sequence[Dim],
        strides: Sizes,
        dilations: Sizes,
    ) -> Tensor:
        x, image, data_type = e[input], input.shape[2:], input.data_type
        if window_dimensions == image and not any(padding):
            return (ai.reduce_mean if is_average else ai.reduce_max)(x, [2, 3])
        pads = windows.whole_window_padding(image, padding, output_sizes, window_dimensions, strides, dilations)
        window = [e.constant(pair, "uint32") for pair in (dims.numbers(window_dimensions), strides, dilations)]
        if not is_average:
            result = tensor_type([*input.shape[:2], *output_sizes], data_type)
            return ai.maxpool2d(result, _padded(e, x, data_type, pads, -math.inf), *window, False)
        counts = e.constant(dims.product(window_dimensions), data_type)
        if any(pads):  # The padding does not count.
            ones = e.broadcast(e.constant(1, data_type), [1, 1, *image])
            counts = ai.sumpool2d(_padded(e, ones, data_type, pads), *window)
        return ai.broadcasting_divide(ai.sumpool2d(_padded(e, x, data_type, pads), *window), counts)

    return lower


def _resample2d(e: Emitter, input: Value, mode: str, axes: Sizes, sizes: Sequence[Dim]) -> Tensor:
    shape = [*input.shape[:2], *(size for _, size in sorted(zip(axes, sizes)))]
    scales = ai.divide(*(ai.cast(e.sizes([1, 1, *image[2:]]), ai.float32) for image in (shape, input.shape)))
    kind = "linear" if mode == "linear" else "nearest_neighbor"
    return ai.interpolate(e[input], e.sizes(shape), scales, e.constant([0] * 4, "float32"), kind)


LOWERINGS: dict[str, Lowering] = {
    "average_pool2d": _pool(is_average=True),
    "conv2d": _conv2d,
    "conv_transpose2d": _conv_transpose2d,
    "max_pool2d": _pool(is_average=False),
    "resample2d": _resample2d,
}
