"""What ONNX's shape operators mean, worked out once for both known arrays and operands."""

import math
from typing import NamedTuple

from ...ir import dims
from ...ir.dims import Dim, Shape
from ...ops.call import MAX_DIMENSION
from .node import Invalid, OnnxNode

# A slice that ends at a number this large is taken to be a limit that the axis stays under, as in `x[:, :512]`.
# One that ends sooner is taken to be a cut. A wrong guess costs a build for that shape, never a wrong answer.
LIKELY_A_LIMIT = 64
# To ONNX Runtime these mean "as far as it goes" in a backward slice too, where ONNX's text has an empty result.
_TO_THE_END = (2**31 - 1, 2**63 - 1)


def new_shape(n: OnnxNode) -> Shape:
    """The result of Reshape, Flatten, Squeeze or Unsqueeze."""
    shape = n.shape()
    if n.op == "Flatten":
        axis = n.attribute("axis", 1)
        return dims.product(shape[:axis]), dims.product(shape[axis:])
    if n.op == "Unsqueeze":
        added = n.integers(1, "axes")
        axes, rest = n.axes(added, len(shape) + len(added)), iter(shape)
        return tuple(1 if axis in axes else next(rest) for axis in range(len(shape) + len(added)))
    if n.op == "Squeeze":
        axes = n.axes(n.integers(1, "axes", [])) or [
            axis for axis, size in enumerate(shape) if not n.assume_at_most(2, size) and size != 0
        ]
        return tuple(size for axis, size in enumerate(shape) if axis not in axes)
    wanted = n.dims(1)
    if not n.attribute("allowzero", 0):
        wanted = [shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    if wanted.count(-1) == 1:
        wanted[wanted.index(-1)] = dims.product(shape) // dims.product(size for size in wanted if size != -1)
    return tuple(wanted)


class Cut(NamedTuple):
    """`length` elements, from `first` in steps of `step`, which may be negative."""

    first: Dim
    length: Dim
    step: int


def slice_cuts(n: OnnxNode) -> list[Cut]:
    """What Slice takes from each axis."""
    shape, starts, ends = n.shape(), n.dims(1, "starts"), n.dims(2, "ends")
    axes = n.axes(n.integers(3, "axes", list(range(len(starts)))))
    steps = n.integers(4, "steps", [1] * len(starts))
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise Invalid(
            f"starts {starts}, ends {ends}, axes {axes} and steps {steps} must be equally long, with no step of 0"
        )
    cuts = [Cut(0, size, 1) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps):
        size = shape[axis]
        if step > 0:
            first, last = _position(n, start, size, 0, size), _position(n, end, size, 0, size)
        else:
            end = -MAX_DIMENSION if end in _TO_THE_END else end
            first, last = _position(n, start, size, 0, size - 1), _position(n, end, size, -1, size - 1)
        distance = last - first if step > 0 else first - last
        step = max(-MAX_DIMENSION, min(step, MAX_DIMENSION))
        cuts[axis] = Cut(
            first, dims.ceil_divide(distance, abs(step)) if size != 0 and n.assume_at_most(0, distance) else 0, step
        )
    return cuts


def _position(n: OnnxNode, index: Dim, size: Dim, lowest: int, highest: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= MAX_DIMENSION:
        return highest if index > 0 else lowest
    if dims.never_negative(-index) and index != 0 and n.assume_at_most(index, -1):
        return index + size if n.assume_at_most(lowest, index + size) else lowest
    if not n.assume_at_most(0, index):
        return lowest
    if dims.never_negative(index - highest):
        return highest
    if isinstance(index, int) and index >= LIKELY_A_LIMIT:
        return highest if n.assume_at_most(highest, index) else index
    return index if n.assume_at_most(index, highest) else highest


def expanded_shape(n: OnnxNode) -> Shape:
    return n.b._broadcast(n.shape(), tuple(n.dims(1)))


def range_length(n: OnnxNode) -> Dim:
    start, limit, delta = n.values(0).item(), n.values(1).item(), n.numbers(2).item()
    if isinstance(delta, float):
        if not any(isinstance(end, dims.Expression) for end in (start, limit)):
            return max(math.ceil((limit - start) / delta), 0)
        if any(isinstance(item, float) and not item.is_integer() for item in (start, limit, delta)):
            raise dims.NeedsNumber("it counts in fractions up to a dynamic dimension")
        start, limit, delta = (int(item) if isinstance(item, float) else item for item in (start, limit, delta))
    distance = limit - start if delta > 0 else start - limit
    return dims.ceil_divide(distance, abs(delta)) if n.assume_at_most(0, distance) else 0
