"""Convolution and pooling, in up to three dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir import dims, windows
from ....ir.dims import Dim
from ....ops import MLOperand
from ....ops.movement import with_size
from ..node import Invalid, OnnxNode, Unsupported, lowers
from .elementwise import converted, fused_activation

MAX_SLICES_READ = 1 << 20


class _Sliding(NamedTuple):
    """A node's options for two or three dimensions. One dimension is taken as an image that is one row high."""

    image: list[Dim]
    window: list[Dim]
    strides: list[int]
    dilations: list[int]
    padding: list[int]

    def reach(self, axis: int) -> Dim:
        return windows.reach(self.window[axis], self.dilations[axis])

    def plane(self) -> "_Sliding":
        """The last two of three dimensions."""
        return _Sliding(self.image[1:], self.window[1:], self.strides[1:], self.dilations[1:], self.padding[2:])

    def depth(self, width: Dim) -> "_Sliding":
        """The first of three dimensions, as the rows of an image."""
        return _Sliding(
            [self.image[0], width],
            [self.window[0], 1],
            [self.strides[0], 1],
            [self.dilations[0], 1],
            [*self.padding[:2], 0, 0],
        )

    def options(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "padding": self.padding}


def _two(n: OnnxNode, name: str, count: int, default: int) -> list[int]:
    values = n.attribute(name, [default] * count)
    if len(values) != count:
        raise Invalid(f"{name} must have {count} items; got {values}")
    return [default] * (2 - count) + values


def _sliding(n: OnnxNode, x: MLOperand, window: Sequence[Dim]) -> _Sliding:
    count = len(x.shape) - 2
    if count not in ((1, 2) if n.op == "ConvTranspose" else (1, 2, 3)):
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
        return s._replace(padding=[0] * len(s.padding)) if _auto_pad(n) == "VALID" else s
    totals = [
        (dims.ceil_divide(s.image[i], s.strides[i]) - 1) * s.strides[i] + s.reach(i) - s.image[i]
        for i in range(len(s.image))
    ]
    # ONNX Runtime moves the windows here, by rules that differ between its kernels. Its MaxPool refuses the first.
    if min(dims.numbers(totals)) < -1 and n.op != "MaxPool":
        raise Unsupported("with auto_pad, and strides that skip the end of the input")
    if max(s.dilations) > 1 and n.op in ("LpPool", "MaxPool"):
        raise Unsupported("with auto_pad and dilations")
    return s._replace(padding=[pad for total in dims.numbers(totals) for pad in _halves(n, max(total, 0))])


def _as_image(n: OnnxNode, x: MLOperand) -> MLOperand:
    return n.b.reshape(x, [*x.shape[:2], 1, x.shape[2]]) if len(x.shape) == 3 else x


def _as_given(n: OnnxNode, y: MLOperand, x: MLOperand) -> MLOperand:
    return n.b.reshape(y, [*y.shape[:2], y.shape[3]]) if len(x.shape) == 3 else y


@lowers("Conv")
def _conv(n: OnnxNode) -> MLOperand:
    return convolve(n, n[0], n[1], n.optional(2))


@lowers("com.microsoft.FusedConv")
def _fused_conv(n: OnnxNode) -> MLOperand:
    y = _conv(n)
    return fused_activation(n, y + n[3] if n.has(3) else y, n.attribute("activation_params", []))


def convolve(n: OnnxNode, x: MLOperand, kernel: MLOperand, bias: MLOperand | None) -> MLOperand:
    s = _with_auto_padding(n, _sliding(n, x, kernel.shape[2:]))
    if len(x.shape) == 5:
        return _convolve_volume(n, s, x, kernel, bias)
    y = n.b.conv2d(_as_image(n, x), _as_image(n, kernel), bias=bias, groups=n.attribute("group", 1), **s.options())
    return _as_given(n, y, x)


def _convolve_volume(n: OnnxNode, s: _Sliding, x: MLOperand, kernel: MLOperand, bias: MLOperand | None) -> MLOperand:
    """Each slice of the result is one image of a batch, whose channels hold all the slices that it reads."""
    b, (batch, channels, _, height, width) = n.b, x.shape
    x = b.pad(x, [0, 0, s.padding[0], 0, 0], [0, 0, s.padding[1], 0, 0]) if any(s.padding[:2]) else x
    count, window = dims.numbers([(x.shape[2] - s.reach(0)) // s.strides[0] + 1, s.window[0]])
    if count * window > MAX_SLICES_READ:
        raise Unsupported(f"that reads over {MAX_SLICES_READ:,} slices of a volume")
    read = np.arange(count)[:, None] * s.strides[0] + np.arange(window) * s.dilations[0]
    slices = b.transpose(b.gather(x, b.constant(read, "int32"), axis=2), permutation=[0, 2, 1, 3, 4, 5])
    y = b.conv2d(
        b.reshape(slices, [batch * count, channels * window, height, width]),
        b.reshape(kernel, with_size(kernel.shape[:1] + kernel.shape[2:], 1, kernel.shape[1] * window)),
        bias=bias,
        groups=n.attribute("group", 1),
        **s.plane().options(),
    )
    return b.transpose(b.reshape(y, [batch, count, *y.shape[1:]]), permutation=[0, 2, 1, 3, 4])


@lowers("ConvTranspose")
def _conv_transpose(n: OnnxNode) -> MLOperand:
    b, x, kernel, bias = n.b, n[0], n[1], n.optional(2)
    s, count = _sliding(n, x, kernel.shape[2:]), len(x.shape) - 2
    extra, padding = _two(n, "output_padding", count, 0), s.padding
    wanted = [1, *n.attribute("output_shape", [])][-2:] if n.attribute("output_shape", []) else None
    if wanted or _auto_pad(n).startswith("SAME"):
        sizes = wanted or [size * stride for size, stride in zip(s.image, s.strides)]
        totals = [dims.number((s.image[i] - 1) * s.strides[i] + s.reach(i) + extra[i] - sizes[i]) for i in range(2)]
        # Only `output_shape` makes ONNX Runtime add to a result that is too small.
        totals = totals if wanted else [max(total, 0) for total in totals]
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
    if len(x.shape) < 5:
        return _as_given(n, _pool_image(n, _as_image(n, x), s, op), x)
    # Every kind of pool can be taken over the planes first, and then over the depth.
    batch, channels, depth, *plane = x.shape
    planes = _pool_image(n, b.reshape(x, [batch, channels * depth, *plane]), s.plane(), op)
    area = dims.product(planes.shape[2:])
    y = _pool_image(n, b.reshape(planes, [batch, channels, depth, area]), s.depth(area), op)
    return b.reshape(y, y.shape[:3] + planes.shape[2:])


def _pool_image(n: OnnxNode, image: MLOperand, s: _Sliding, op: str) -> MLOperand:
    b, declared, padding = n.b, s.padding, list(s.padding)
    rounds_up = n.attribute("ceil_mode", 0) and not _auto_pad(n).startswith("SAME")
    for i in range(2):
        free = s.image[i] + declared[2 * i] + declared[2 * i + 1] - s.reach(i)
        # ONNX Runtime rounds towards zero, so a window that is too large by less than a stride still counts.
        is_too_large = isinstance(free, int) and -s.strides[i] < free < 0
        if is_too_large and not rounds_up and n.attribute("count_include_pad", 0):
            raise Unsupported("with count_include_pad and a window that is larger than the image")
        if not (rounds_up or is_too_large):
            continue
        overhang = dims.number(-free % s.strides[i])
        # A last, partial window counts only if it starts before the padding at the end.
        if overhang and dims.exceeds(s.image[i] + declared[2 * i], free + overhang):
            padding[2 * i + 1] += overhang
    counts_padding = op == "AveragePool" and n.attribute("count_include_pad", 0)
    # PyTorch and ONNX Runtime do not count what ceil_mode adds. ONNX's own test of a dilated volume does.
    if counts_padding and len(n.shape()) == 5 and max(n.attribute("dilations", [1])) > 1:
        declared = padding
    if counts_padding and any(declared):
        image = b.pad(image, [0, 0, *declared[0::2]], [0, 0, *declared[1::2]])
        padding = [total - part for total, part in zip(padding, declared)]
    options: dict[str, Any] = {**s._replace(padding=padding).options(), "window_dimensions": s.window}
    if op == "LpPool" and (p := _norm(n)) != 2:
        powers = b.pad(_power(n, b.abs(image), p), [0, 0, *padding[0::2]], [0, 0, *padding[1::2]])
        options["padding"] = None
        mean = b.average_pool2d(powers, **options)
        return _power(n, mean * dims.number(dims.product(s.window)), 1 / p)
    method = {"MaxPool": b.max_pool2d, "AveragePool": b.average_pool2d, "LpPool": b.l2_pool2d}[op]
    return method(image, **options)


def _norm(n: OnnxNode) -> int:
    if (p := n.attribute("p", 2)) < 1:
        raise Invalid(f"p must be 1 or more; got {p}")
    return p


def _power(n: OnnxNode, x: MLOperand, exponent: float) -> MLOperand:
    return n.b.pow(x, n.b.constant(exponent, x.data_type))


@lowers("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(n: OnnxNode) -> MLOperand:
    b, x = n.b, n[0]
    everywhere: dict[str, Any] = {"axes": range(2, len(x.shape)), "keep_dimensions": True}
    if n.op == "GlobalLpPool":
        p = _norm(n)
        return _power(n, b.reduce_sum(_power(n, b.abs(x), p), **everywhere), 1 / p)
    if len(x.shape) == 4:
        return b.average_pool2d(x) if n.op == "GlobalAveragePool" else b.max_pool2d(x)
    return (b.reduce_mean if n.op == "GlobalAveragePool" else b.reduce_max)(x, **everywhere)


@lowers("ImageScaler")
def _image_scaler(n: OnnxNode) -> MLOperand:
    """ONNX has dropped it, but the first models of its zoo start with it."""
    bias = np.reshape(n.attribute("bias", [0.0]), (-1, 1, 1))
    return n[0] * n.attribute("scale", 1.0) + n.b.constant(bias, n[0].data_type)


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
