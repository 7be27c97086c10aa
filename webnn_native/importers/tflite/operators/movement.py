"""Operators that make, reshape, join or repeat tensors."""

import math

import numpy as np

from ....errors import ValidationError
from ....ir import dims
from ....ir.dims import Dim
from ....ops import MLOperand
from ....ops.movement import with_size
from ...arithmetic import counted_up
from ..flatbuffer import Damaged
from ..node import Result, TfliteNode, lowers
from ..tensors import MAX_DENSE_BYTES, Unsupported

_SYMMETRIC = 1


def _reshaped(n: TfliteNode, shape: list[Dim]) -> Result:
    return n.empty(shape) if 0 in shape and 0 in n.shape() else n.b.reshape(n.x(), shape)


@lowers("RESHAPE")
def _reshape(n: TfliteNode) -> Result:
    given = n.has(1) and len(n.shape(1)) == 1
    shape: list[Dim] = n.dims(1) if given else list(n.option("new_shape", ()))
    if not given and shape == [0]:  # How old converters wrote a scalar.
        shape = []
    if -1 in shape and (rest := dims.product(size for size in shape if size != -1)) != 0:
        shape[shape.index(-1)] = dims.product(n.shape()) // rest
    return _reshaped(n, shape)


@lowers("EXPAND_DIMS")
def _expand_dims(n: TfliteNode) -> Result:
    shape = list(n.shape())
    shape.insert(n.axis(n.integer(1), len(shape) + 1), 1)
    return _reshaped(n, shape)


@lowers("SQUEEZE")
def _squeeze(n: TfliteNode) -> Result:
    axes = [n.axis(axis) for axis in n.option("squeeze_dims", ())]
    axes = axes or [axis for axis, size in enumerate(dims.numbers(n.shape())) if size == 1]
    return _reshaped(n, [size for axis, size in enumerate(n.shape()) if axis not in axes])


@lowers("TRANSPOSE")
def _transpose(n: TfliteNode) -> MLOperand:
    return n.b.transpose(n.x(), permutation=[n.axis(axis) for axis in n.integers(1)])


@lowers("REVERSE_V2")
def _reverse(n: TfliteNode) -> MLOperand:
    return n.b.reverse(n.x(), axes=[n.axis(axis) for axis in n.integers(1)])


@lowers("CONCATENATION")
def _concatenation(n: TfliteNode) -> Result:
    parts = [n.x(index) for index in range(n.count) if 0 not in n.shape(index)]
    return n.b.concat(parts, n.axis(n.option("axis"))) if parts else n.empty(n.shape())


@lowers("PACK")
def _pack(n: TfliteNode) -> MLOperand:
    shape = list(n.shape())
    shape.insert(axis := n.axis(n.option("axis"), len(shape) + 1), 1)
    return n.b.concat([n.b.reshape(n.x(index), shape) for index in range(n.count)], axis)


@lowers("UNPACK")
def _unpack(n: TfliteNode) -> list[MLOperand]:
    shape, axis = n.shape(), n.axis(n.option("axis"))
    parts = n.b.split(n.x(), [1] * len(n.outputs), axis=axis)
    return [n.b.reshape(part, shape[:axis] + shape[axis + 1 :]) for part in parts]


@lowers("SPLIT")
def _split(n: TfliteNode) -> list[MLOperand]:
    return n.b.split(n.x(1), len(n.outputs), axis=n.axis(n.integer(0), len(n.shape(1))))


@lowers("SPLIT_V")
def _split_by_sizes(n: TfliteNode) -> list[Result]:
    shape, sizes, axis = n.shape(), n.dims(1), n.axis(n.integer(2))
    if -1 in sizes:
        sizes[sizes.index(-1)] = shape[axis] - sum(sizes) - 1
    parts = iter(n.b.split(n.x(), [size for size in sizes if size != 0], axis=axis))
    return [n.empty(with_size(shape, axis, 0)) if size == 0 else next(parts) for size in sizes]


@lowers("TILE")
def _tile(n: TfliteNode) -> MLOperand:
    return n.b.tile(n.x(), n.dims(1))


@lowers("BROADCAST_TO")
def _broadcast_to(n: TfliteNode) -> MLOperand:
    return n.b.expand(n.x(), n.dims(1))


@lowers("FILL")
def _fill(n: TfliteNode) -> Result:
    shape = n.dims(0)
    return n.empty(shape) if 0 in shape else n.b.expand(n.x(1), shape)


@lowers("PAD", "PADV2")
def _pad(n: TfliteNode) -> MLOperand:
    widths = n.integers(1)
    filler = n.number(2) if n.has(2) else 0
    return n.b.pad(n.x(), widths[0::2], widths[1::2], value=filler)


@lowers("MIRROR_PAD")
def _mirror_pad(n: TfliteNode) -> MLOperand:
    b, x, widths = n.b, n.x(), n.integers(1)
    if n.option("mode") != _SYMMETRIC:
        return b.pad(x, widths[0::2], widths[1::2], mode="reflection")
    if len(widths) != 2 * len(x.shape):
        raise Damaged(f"its widths {widths} do not suit the shape {list(x.shape)}")
    for axis, (before, after) in enumerate(zip(widths[0::2], widths[1::2])):
        origin = (0,) * len(x.shape)
        head, tail = (
            [b.reverse(b.slice(x, with_size(origin, axis, start), with_size(x.shape, axis, size)), axes=[axis])]
            if size
            else []
            for start, size in ((0, before), (x.shape[axis] - after, after))
        )
        x = b.concat([*head, x, *tail], axis) if head or tail else x
    return x


@lowers("SHAPE")
def _shape(n: TfliteNode) -> Result:
    return n.vector(n.shape())


@lowers("RANK")
def _rank(n: TfliteNode) -> MLOperand:
    return n.b.constant(len(n.shape()), "int32")


@lowers("BROADCAST_ARGS")
def _broadcast_args(n: TfliteNode) -> Result:
    return n.vector(n.b._broadcast(tuple(n.dims(0)), tuple(n.dims(1))))


@lowers("RANGE")
def _range(n: TfliteNode) -> Result:
    step = n.number(2)
    if step == 0 or not math.isfinite(step):
        raise Damaged(f"its step is {step}")
    if isinstance(step, float):
        return _float_range(n, *(np.float32(n.number(index)) for index in range(3)))
    (start,), (stop,) = (n.dims(index)[:1] or [0] for index in (0, 1))
    if (count := dims.ceil_divide(stop - start if step > 0 else start - stop, abs(step))) == 0:
        return n.empty([0])
    return n.b.cast(n.b._arange(count), n.result_type) * n.stored(2) + n.stored(0)


def _float_range(n: TfliteNode, start: np.float32, stop: np.float32, step: np.float32) -> Result:
    """LiteRT counts the steps in float32."""
    with np.errstate(all="ignore"):
        count = np.ceil((stop - start) / step)
        if not count >= 0:
            raise ValidationError(f"RANGE cannot go from {start} to {stop} by {step}")
        if count > MAX_DENSE_BYTES // 4:
            raise Unsupported(f"of over {MAX_DENSE_BYTES >> 30} GiB")
        return n.b.constant(counted_up(start, step, int(count)), n.result_type) if count else n.empty([0])
