"""Convolutions as MIL operators.

Core ML's own kernels get only constant filters. With a filter that is computed at run time, `conv` fails on the GPU
and `conv_transpose` on the CPU too, so those become matmuls.
"""

from collections.abc import Sequence
from typing import Any

from ...ir.graph import Value
from .emitter import Emitter, Var

Sizes = Sequence[int]


def conv2d(
    e: Emitter,
    input: Value,
    filter: Value,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    groups: int,
    bias: Value | None = None,
    **layouts: str,
) -> Var:
    if not e.is_constant(filter):
        padded = _padded(e, e.plain(input), padding, input)
        return _plus(e, _as_matmul(e, padded, e.plain(filter), strides, dilations, groups), bias)
    return _native(e, "conv", input, filter, bias, pad=padding, strides=strides, dilations=dilations, groups=groups)


def conv_transpose2d(
    e: Emitter,
    input: Value,
    filter: Value,
    padding: Sizes,
    output_padding: Sizes,
    strides: Sizes,
    groups: int,
    bias: Value | None = None,
    **settled: Any,
) -> Var:
    top, bottom, left, right = padding
    bottom, right = bottom - output_padding[0], right - output_padding[1]
    if not e.is_constant(filter):
        whole = _plus(e, _transposed_as_matmul(e, input, filter, strides, groups), bias)
    elif top == bottom == left == right:
        return _native(e, "conv_transpose", input, filter, bias, pad=[top] * 4, strides=strides, groups=groups)
    else:  # Off the CPU, Core ML shifts the result when the pads differ.
        whole = _native(e, "conv_transpose", input, filter, bias, pad=[0] * 4, strides=strides, groups=groups)
    return e.cut(e.cut(whole, 2, top, -bottom or None), 3, left, -right or None)


def _native(e: Emitter, op: str, input: Value, filter: Value, bias: Value | None, **options: Any) -> Var:
    """Their bias has to be a constant too."""
    if bias is None or e.is_constant(bias):
        return e.op(op, x=input, weight=filter, bias=bias, pad_type="custom", **options)
    return _plus(e, e.op(op, x=input, weight=filter, pad_type="custom", **options), bias)


def _plus(e: Emitter, image: Var, bias: Value | None) -> Var:
    return image if bias is None else e.op("add", x=image, y=e.reshape(bias, [1, *bias.shape, 1, 1]))


def _padded(e: Emitter, x: Var, widths: Sizes, like: Value) -> Var:
    """`widths` are for the last axes."""
    return e.op("pad", x=x, pad=list(widths), constant_val=e.number(0, like)) if any(widths) else x


def _as_matmul(e: Emitter, image: Var, filter: Var, strides: Sizes, dilations: Sizes, groups: int) -> Var:
    """im2col: what each tap of the filter sees is stacked on the channels, and one matmul mixes them."""
    batch, (features, channels, *window) = image.shape[0], filter.shape
    for axis in (3, 2):
        taps, stride, dilation = (sizes[axis - 2] for sizes in (window, strides, dilations))
        span = image.shape[axis] - (taps - 1) * dilation
        seen = [e.cut(image, axis, tap * dilation, tap * dilation + span, stride) for tap in range(taps)]
        image = e.op("concat", values=seen, axis=1) if taps > 1 else seen[0]
    (height, width), taps = image.shape[2:], window[0] * window[1]
    by_tap = e.reshape(image, [batch, taps, groups, channels, height * width])
    columns = e.reshape(
        e.op("transpose", x=by_tap, perm=[0, 2, 3, 1, 4]), [batch, groups, channels * taps, height * width]
    )
    rows = e.reshape(filter, [1, groups, features // groups, channels * taps])
    return e.reshape(e.op("matmul", x=rows, y=columns), [batch, features, height, width])


def _transposed_as_matmul(e: Emitter, input: Value, filter: Value, strides: Sizes, groups: int) -> Var:
    """With no padding. The image is spread out with zeros, and convolved with the filter turned round."""
    (batch, channels, *sizes), (_, features, *window) = input.sizes, filter.sizes
    apart = e.reshape(input, [batch * channels, sizes[0], 1, sizes[1], 1])
    spread = _padded(e, apart, [0, strides[0] - 1, 0, 0, 0, strides[1] - 1], input)
    image = e.reshape(spread, [batch, channels, sizes[0] * strides[0], sizes[1] * strides[1]])
    for axis, size, stride in zip((2, 3), sizes, strides):
        image = e.cut(image, axis, 0, (size - 1) * stride + 1)
    image = _padded(e, image, [taps - 1 for taps in window for _ in range(2)], input)
    grouped = e.reshape(e.op("reverse", x=filter, axes=[2, 3]), [groups, channels // groups, features, *window])
    turned = e.op("transpose", x=grouped, perm=[0, 2, 1, 3, 4])
    return _as_matmul(
        e, image, e.reshape(turned, [groups * features, channels // groups, *window]), (1, 1), (1, 1), groups
    )
