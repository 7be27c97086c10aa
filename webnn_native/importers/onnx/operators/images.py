"""Convolution and pooling, in one or two dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....ir import dims, windows
from ....ir.dims import Dim
from ....ops import MLOperand
from ..node import Invalid, OnnxNode, Unsupported, lowers
from .elementwise import converted


class _Sliding(NamedTuple):
    """A node's options for two dimensions. One dimension is taken as an image that is one row high."""

    image: list[Dim]
    window: list[Dim]
    strides: list[int]
    dilations: list[int]
    padding: list[int]

    def reach(self, axis: int) -> Dim:
        return windows.reach(self.window[axis], self.dilations[axis])

    def options(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "padding": self.padding}


def _two(n: OnnxNode, name: str, count: int, default: int) -> list[int]:
    values = n.attribute(name, [default] * count)
    if len(values) != count:
        raise Invalid(f"{name} must have {count} items; got {values}")
    return [default] * (2 - count) + values


def _sliding(n: OnnxNode, x: MLOperand, window: Sequence[Dim]) -> _Sliding:
    count = len(x.shape) - 2
    if count not in (1, 2):
        raise Unsupported(f"in {count} dimensions")
    lead: list[Dim] = [1] * (2 - count)
    pads = n.attribute("pads", [0] * 2 * count)
    if len(pads) != 2 * count or len(window) != count:
        raise Invalid(f"pads {pads} and the kernel {list(window)} do not fit {count} dimensions")
    padding = [0, 0] * (2 - count) + [pad for axis in range(count) for pad in pads[axis::count]]
    return _Sliding(
        lead + list(x.shape[2:]),
        lead + list(window),
        _two(n, "strides", count, 1),
        _two(n, "dilations", count, 1),
        padding,
    )


def _auto_pad(n: OnnxNode) -> str:
    return n.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "")


def _halves(n: OnnxNode, total: int) -> list[int]:
    first = total // 2 if _auto_pad(n) == "SAME_UPPER" else total - total // 2
    return [first, total - first]


def _with_auto_padding(n: OnnxNode, s: _Sliding) -> _Sliding:
    if not _auto_pad(n).startswith("SAME"):
        return s
    totals = [
        (dims.ceil_divide(s.image[i], s.strides[i]) - 1) * s.strides[i] + s.reach(i) - s.image[i] for i in range(2)
    ]
    return s._replace(padding=[pad for total in totals for pad in _halves(n, max(dims.number(total), 0))])


def _as_image(n: OnnxNode, x: MLOperand) -> MLOperand:
    return n.b.reshape(x, [*x.shape[:2], 1, x.shape[2]]) if len(x.shape) == 3 else x


def _as_given(n: OnnxNode, y: MLOperand, x: MLOperand) -> MLOperand:
    return n.b.reshape(y, [*y.shape[:2], y.shape[3]]) if len(x.shape) == 3 else y


@lowers("Conv")
def _conv(n: OnnxNode) -> MLOperand:
    return convolve(n, n[0], n[1], n.optional(2))


def convolve(n: OnnxNode, x: MLOperand, kernel: MLOperand, bias: MLOperand | None) -> MLOperand:
    s = _with_auto_padding(n, _sliding(n, x, kernel.shape[2:]))
    y = n.b.conv2d(_as_image(n, x), _as_image(n, kernel), bias=bias, groups=n.attribute("group", 1), **s.options())
    return _as_given(n, y, x)


@lowers("ConvTranspose")
def _conv_transpose(n: OnnxNode) -> MLOperand:
    b, x, kernel, bias = n.b, n[0], n[1], n.optional(2)
    s, count = _sliding(n, x, kernel.shape[2:]), len(x.shape) - 2
    extra, padding = _two(n, "output_padding", count, 0), s.padding
    wanted = [1, *n.attribute("output_shape", [])][-2:] if n.attribute("output_shape", []) else None
    if wanted or _auto_pad(n).startswith("SAME"):
        sizes = wanted or [size * stride for size, stride in zip(s.image, s.strides)]
        totals = [dims.number((s.image[i] - 1) * s.strides[i] + s.reach(i) + extra[i] - sizes[i]) for i in range(2)]
        padding = [pad for total in totals for pad in (_halves(n, total) if total >= 0 else [0, total])]
    # What is added at the end first undoes the cut there. Beyond a stride, it can only be more of the bias.
    net = [extra[i] - padding[2 * i + 1] for i in range(2)]
    inside = [min(max(more, 0), stride - 1) for more, stride in zip(net, s.strides)]
    beyond = [max(more, 0) - taken for more, taken in zip(net, inside)]
    options = s._replace(padding=[padding[0], max(-net[0], 0), padding[2], max(-net[1], 0)]).options()
    y = b.conv_transpose2d(
        _as_image(n, x),
        _as_image(n, kernel),
        bias=None if any(beyond) else bias,
        groups=n.attribute("group", 1),
        output_padding=inside,
        **options,
    )
    if any(beyond):
        y = b.pad(y, [0] * 4, [0, 0, *beyond])
        y = y if bias is None else y + b.reshape(bias, [*bias.shape, 1, 1])
    return _as_given(n, y, x)


@lowers("MaxPool", "AveragePool", "LpPool")
def _pool(n: OnnxNode) -> MLOperand:
    return pool(n, n[0], n.op)


def pool(n: OnnxNode, x: MLOperand, op: str) -> MLOperand:
    b, s = n.b, _with_auto_padding(n, _sliding(n, x, n.attribute("kernel_shape")))
    image, declared, padding = _as_image(n, x), s.padding, list(s.padding)
    for i in range(2) if n.attribute("ceil_mode", 0) and _auto_pad(n) in ("NOTSET", "") else ():
        free = s.image[i] + declared[2 * i] + declared[2 * i + 1] - s.reach(i)
        overhang = dims.number(-free % s.strides[i])
        # A last, partial window counts only if it starts before the padding at the end.
        if overhang and dims.exceeds(s.image[i] + declared[2 * i], free + overhang):
            padding[2 * i + 1] += overhang
    if op == "AveragePool" and n.attribute("count_include_pad", 0) and any(declared):
        image = b.pad(image, [0, 0, *declared[0::2]], [0, 0, *declared[1::2]])
        padding = [total - part for total, part in zip(padding, declared)]
    options = s._replace(padding=padding).options() | {"window_dimensions": s.window}
    if op == "LpPool" and (p := n.attribute("p", 2)) != 2:
        powers = b.pad(_power(n, b.abs(image), p), [0, 0, *padding[0::2]], [0, 0, *padding[1::2]])
        mean = b.average_pool2d(powers, **options | {"padding": None})
        return _as_given(n, _power(n, mean * dims.number(dims.product(s.window)), 1 / p), x)
    method = {"MaxPool": b.max_pool2d, "AveragePool": b.average_pool2d, "LpPool": b.l2_pool2d}[op]
    return _as_given(n, method(image, **options), x)


def _power(n: OnnxNode, x: MLOperand, exponent: float) -> MLOperand:
    return n.b.pow(x, n.b.constant(exponent, x.data_type))


@lowers("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(n: OnnxNode) -> MLOperand:
    b, x = n.b, n[0]
    everywhere: dict[str, Any] = {"axes": range(2, len(x.shape)), "keep_dimensions": True}
    if n.op == "GlobalLpPool":
        p = n.attribute("p", 2)
        return _power(n, b.reduce_sum(_power(n, b.abs(x), p), **everywhere), 1 / p)
    if len(x.shape) == 4:
        return b.average_pool2d(x) if n.op == "GlobalAveragePool" else b.max_pool2d(x)
    return (b.reduce_mean if n.op == "GlobalAveragePool" else b.reduce_max)(x, **everywhere)


@lowers("LRN")
def _local_response_normalization(n: OnnxNode) -> MLOperand:
    b, x, size = n.b, converted(n.b, n[0], "float32"), n.attribute("size")
    # With the channels laid down the rows, the sum over neighbouring channels is a pool.
    squares = b.reshape(x * x, [x.shape[0], 1, x.shape[1], dims.product(x.shape[2:])])
    mean = b.average_pool2d(
        b.pad(squares, [0, 0, (size - 1) // 2, 0], [0, 0, size // 2, 0]), window_dimensions=[size, 1]
    )
    base = b.linear(b.reshape(mean, x.shape), alpha=n.attribute("alpha", 1e-4), beta=n.attribute("bias", 1.0))
    return converted(b, x / _power(n, base, n.attribute("beta", 0.75)), n[0].data_type)
