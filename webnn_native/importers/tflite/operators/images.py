"""Convolutions, pooling and resizing. TFLite's images are always NHWC."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ....ir import dims, windows
from ....ir.data_types import BYTES, FLOATS, Array
from ....ir.dims import Dim
from ....ops import MLOperand
from ..flatbuffer import Damaged
from ..node import TfliteNode, lowers
from ..quantization import dequantize
from ..tensors import Unsupported

_VALID = 1
MAX_RESIZED_SIDE = 1 << 20


def _of_rank_four(x: MLOperand) -> MLOperand:
    if len(x.shape) != 4:
        raise Damaged(f"it takes tensors of rank 4; got {list(x.shape)}")
    return x


def _strides(n: TfliteNode) -> tuple[int, int]:
    if min(strides := (n.option("stride_h"), n.option("stride_w"))) < 1:
        raise Damaged(f"its strides are {list(strides)}")
    return strides


def _padding(n: TfliteNode, image: Sequence[Dim], reaches: Sequence[Dim]) -> list[int]:
    """SAME pads so that the result has the size over the stride, rounded up, and puts an odd element last."""
    if n.option("padding") == _VALID:
        return [0] * 4
    totals = (
        max(dims.number((dims.ceil_divide(size, stride) - 1) * stride + reach - size), 0)
        for size, reach, stride in zip(image, reaches, _strides(n))
    )
    return [part for total in totals for part in (total // 2, total - total // 2)]


def _depthwise_filter(n: TfliteNode, x: MLOperand) -> MLOperand:
    """From IHWO to OHWI. Integers move before they are dequantised, or the convolution would lose its int8 kernel."""
    tensor, order = n.tensor(1), (3, 1, 2, 0)
    if tensor.is_quantized and n.value(1).data_type in BYTES and not tensor.blocks:
        moved = n.b.transpose(_of_rank_four(n.stored(1)), permutation=order)
        return dequantize(n.b, moved, replace(tensor, axis=0), ())
    return n.b.transpose(_of_rank_four(n.like(1, x)), permutation=order)


@lowers("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(n: TfliteNode) -> MLOperand:
    x = _of_rank_four(n.x())
    channels, depthwise = dims.number(x.shape[3]), n.code != "CONV_2D"
    convolve: Callable[..., MLOperand] = n.b.conv2d
    if depthwise:
        filter = _depthwise_filter(n, x)
    elif n.tensor(1).type == "int8" and (scales := n.dynamic_range_scales()) is not None:
        filter = _of_rank_four(n.stored(1))
        convolve = functools.partial(n.b._conv2d_dynamic, scales=n.b.constant(scales[:, 0]))
    else:
        filter = _of_rank_four(n.like(1, x))
    dilations = n.option("dilation_h", 1), n.option("dilation_w", 1)
    return convolve(
        x,
        filter,
        padding=_padding(n, x.shape[1:3], list(map(windows.reach, filter.shape[1:3], dilations))),
        strides=_strides(n),
        dilations=dilations,
        groups=channels // dims.number(filter.shape[3]),
        input_layout="nhwc",
        filter_layout="ohwi",
        bias=n.like(2, x) if n.has(2) else None,
    )


@lowers("TRANSPOSE_CONV")
def _transposed_convolution(n: TfliteNode) -> MLOperand:
    x, shape = _of_rank_four(n.x(2)), n.dims(0)
    filter = _of_rank_four(n.like(1, x))
    if len(shape) != 4:
        raise Damaged(f"its result must have rank 4; got {shape}")
    # It is padded as the convolution from its result would be. The rest is cut from, or added to, the far side.
    before = _padding(n, shape[1:3], filter.shape[1:3])[0::2]
    after = [
        dims.number((size - 1) * stride + window - cut - wanted)
        for size, stride, window, cut, wanted in zip(x.shape[1:3], _strides(n), filter.shape[1:3], before, shape[1:3])
    ]
    return n.b.conv_transpose2d(
        x,
        filter,
        padding=[before[0], max(after[0], 0), before[1], max(after[1], 0)],
        strides=_strides(n),
        output_padding=[max(-cut, 0) for cut in after],
        input_layout="nhwc",
        filter_layout="ohwi",
        bias=n.like(3, x) if n.has(3) else None,
    )


@lowers("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
def _pool(n: TfliteNode) -> MLOperand:
    x, window = _of_rank_four(n.x()), (n.option("filter_height"), n.option("filter_width"))
    pool = n.b.max_pool2d if n.code == "MAX_POOL_2D" else n.b.average_pool2d
    is_norm, padding = n.code == "L2_POOL_2D", _padding(n, x.shape[1:3], window)
    # TFLite's norm is the root of the mean square, and WebNN's that of the sum.
    y = pool(x * x if is_norm else x, window_dimensions=window, padding=padding, strides=_strides(n), layout="nhwc")
    return n.b.sqrt(y) if is_norm else y


@lowers("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(n: TfliteNode) -> MLOperand:
    b, x = n.b, _of_rank_four(n.x())
    channels = dims.number(x.shape[3])
    radius = min(n.option("radius"), channels)
    rows = b.reshape(x * x, (dims.product(x.shape[:3]), 1, 1, channels))
    ones = b.expand(b.constant(1, x.data_type), (1, 1, 1, 2 * radius + 1))
    sums = b.reshape(b.conv2d(rows, ones, padding=(0, 0, radius, radius)), x.shape)
    scaled = b.linear(sums, alpha=n.option("alpha"), beta=n.option("bias"))
    return x * b.pow(scaled, b.constant(-n.option("beta"), x.data_type))


@lowers("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(n: TfliteNode) -> MLOperand:
    b, x, sizes = n.b, _of_rank_four(n.x()), n.dims(1)
    if len(sizes) != 2 or any(dims.exceeds(1, size) for size in sizes):
        raise Damaged(f"its new sizes are {sizes}")
    linear = n.code == "RESIZE_BILINEAR"
    is_fixed_point = linear and n.tensor(0).type == "int16"
    if linear and n.option("half_pixel_centers") and not is_fixed_point:
        return b.resample2d(x, mode="linear", sizes=sizes, axes=(1, 2))
    enlarges = all(isinstance(new // old, int) and new % old == 0 for old, new in zip(x.shape[1:3], sizes))
    if not linear and enlarges and not n.option("align_corners") and x.data_type in FLOATS:
        return b.resample2d(x, sizes=sizes, axes=(1, 2))
    # WebNN has only half-pixel centres, and breaks ties the other way.
    for axis, old, new in zip((1, 2), dims.numbers(x.shape[1:3]), dims.numbers(sizes)):
        if new > MAX_RESIZED_SIDE:
            raise Unsupported(f"to a side of over {MAX_RESIZED_SIDE:,}")
        places = _places_in_1024ths(n, old, new) if is_fixed_point else _places(n, old, new)
        lower = np.floor(places + 0.5 if n.option("align_corners") and not linear else places).astype(np.int32)
        taken = b.gather(x, b.constant(lower.clip(0, old - 1)), axis=axis)
        if linear:
            following = b.gather(x, b.constant(np.ceil(places).astype(np.int32).clip(0, old - 1)), axis=axis)
            taken += (following - taken) * (places - lower).astype(np.float32).reshape(-1, *(1,) * (3 - axis))
        x = taken
    return x


def _places(n: TfliteNode, old: int, new: int) -> Array:
    """Where each new element lies among the old ones. The kernel works in float32, which decides its ties."""
    corners = int(n.option("align_corners") and new > 1)
    scale = np.float32(old - corners) / np.float32(new - corners)
    return (np.arange(new, dtype=np.float32) + np.float32(n.option("half_pixel_centers") / 2)) * scale


def _places_in_1024ths(n: TfliteNode, old: int, new: int) -> Array:
    """The kernel for int16 rounds the distance between two, so they drift along the axis."""
    corners = int(n.option("align_corners") and new > 1)
    stride = (1024 * (old - corners) + (new - corners) // 2) // (new - corners)
    return (np.arange(new) * stride + (stride // 2 - 512 if n.option("half_pixel_centers") else 0)) / 1024


@lowers("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks_and_channels(n: TfliteNode) -> MLOperand:
    x, block = _of_rank_four(n.x()), n.option("block_size")
    if block < 1:
        raise Damaged(f"its block size is {block}")
    batch, height, width, channels = x.shape
    # A block's columns and its channels stay side by side, so rank 4 is enough, which every GPU takes.
    if n.code == "DEPTH_TO_SPACE":
        split = batch * height, width, block, channels // block
        joined = batch, height * block, width * block, channels // block**2
    else:
        split = batch * (height // block), block, width // block, block * channels
        joined = batch, height // block, width // block, channels * block**2
    return n.b.reshape(n.b.transpose(n.b.reshape(x, split), permutation=(0, 2, 1, 3)), joined)


@lowers("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND")
def _blocks_and_batch(n: TfliteNode) -> MLOperand:
    """Converters put these around a dilated convolution."""
    b, x, blocks, edges = n.b, n.x(), n.integers(1), n.integers(2)
    count = len(blocks)
    if len(x.shape) != count + 2 or len(edges) != 2 * count or min(blocks, default=0) < 1:
        raise Damaged(f"its blocks {blocks} and edges {edges} do not suit the shape {list(x.shape)}")
    before, after = [0, *edges[0::2], 0], [0, *edges[1::2], 0]
    # From [batch, rows, block, columns, block, channels] to [block, block, batch, rows, columns, channels].
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 1, 2), 2 * count + 1]
    if n.code == "SPACE_TO_BATCH_ND":
        x = b.pad(x, before, after)
        image = [size // block for size, block in zip(x.shape[1:], blocks)]
        split = b.reshape(x, [x.shape[0], *(size for pair in zip(image, blocks) for size in pair), x.shape[-1]])
        return b.reshape(
            b.transpose(split, permutation=order), [x.shape[0] * dims.product(blocks), *image, x.shape[-1]]
        )
    batch = x.shape[0] // dims.product(blocks)
    moved = b.transpose(b.reshape(x, [*blocks, batch, *x.shape[1:]]), permutation=np.argsort(order).tolist())
    whole = b.reshape(moved, [batch, *(size * block for size, block in zip(x.shape[1:], blocks)), x.shape[-1]])
    return b.slice(whole, before, [size - first - last for size, first, last in zip(whole.shape, before, after)])
