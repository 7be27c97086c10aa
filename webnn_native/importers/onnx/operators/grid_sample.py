"""GridSample, as a weighted sum of gathers. Deformable attention and optical flow use it."""

import functools
import itertools
import operator
from typing import NamedTuple

from ....ir import dims
from ....ops import Builder, MLOperand
from ....passes.legalize.decompositions.elementwise import scalar
from ..node import Invalid, OnnxNode, Unsupported, lowers
from .elementwise import converted

_CUBIC_A = -0.75


class _Tap(NamedTuple):
    """One neighbour of each point along one axis."""

    position: MLOperand
    weight: MLOperand


@lowers("GridSample", "com.microsoft.GridSample")
def _grid_sample(n: OnnxNode) -> MLOperand:
    b, x, grid = n.b, converted(n.b, n[0], "float32"), converted(n.b, n[1], "float32")
    batch, channels, *image = x.shape
    if len(grid.shape) != len(x.shape) or grid.shape[-1] != len(image):
        raise Invalid(f"the grid {list(grid.shape)} does not fit the input {list(x.shape)}")
    if len(image) > 3:
        raise Unsupported(f"in {len(image)} dimensions")
    sizes, points = dims.numbers(image), dims.product(grid.shape[1:-1])
    # The grid has its coordinates with the last axis first.
    columns = b.split(b.reshape(grid, [batch, points, len(sizes)]), len(sizes), axis=2)[::-1]
    pixels = b.transpose(b.reshape(x, [batch, channels, dims.product(sizes)]), permutation=[0, 2, 1])
    rows = b.reshape(pixels, [batch * dims.product(sizes), channels])
    images = b.reshape(b.cast(b._arange(batch), "int32"), [batch, 1, 1])
    terms = []
    for corner in itertools.product(*(_taps(n, column, size) for column, size in zip(columns, sizes))):
        row = images
        for tap, size in zip(corner, sizes):
            row = row * size + tap.position
        weight = functools.reduce(operator.mul, (tap.weight for tap in corner))
        terms.append(b.gather(rows, b.reshape(row, [batch, points])) * weight)
    y = b.transpose(functools.reduce(operator.add, terms), permutation=[0, 2, 1])
    return converted(b, b.reshape(y, [batch, channels, *grid.shape[1:-1]]), n[0].data_type)


def _taps(n: OnnxNode, column: MLOperand, size: int) -> list[_Tap]:
    b, padding = n.b, n.choice("padding_mode", "zeros", "border", "reflection")
    mode = n.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    low, high = (0.0, size - 1.0) if n.attribute("align_corners", 0) else (-0.5, size - 0.5)
    position = (column + 1) / 2 * (high - low) + low

    def tap(place: MLOperand, weight: MLOperand) -> _Tap:
        mirrored = _reflected(b, place, low, high) if padding == "reflection" and high > low else place
        inside = b.clamp(mirrored, min_value=0, max_value=size - 1)
        kept = b.where(b.equal(inside, place), weight, scalar(b, 0, weight)) if padding == "zeros" else weight
        return _Tap(b.cast(inside, "int32"), kept)

    if mode == "nearest":
        return [tap(b.round_even(position), scalar(b, 1, position))]
    first = b.floor(position)
    rest = position - first
    if mode == "linear":
        return [tap(first, 1 - rest), tap(first + 1, rest)]
    near = [((_CUBIC_A + 2) * d - (_CUBIC_A + 3)) * d * d + 1 for d in (rest, 1 - rest)]
    far = [_CUBIC_A * (((d - 5) * d + 8) * d - 4) for d in (1 + rest, 2 - rest)]
    return [tap(first + offset, weight) for offset, weight in enumerate((far[0], *near, far[1]), start=-1)]


def _reflected(b: Builder, place: MLOperand, low: float, high: float) -> MLOperand:
    """A whole position, folded back and forth between the two mirrors."""
    period, distance = 2 * (high - low), place - low
    return b.round_even(high - b.abs(distance - b.floor(distance / period) * period - period / 2))
