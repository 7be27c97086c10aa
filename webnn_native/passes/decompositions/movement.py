"""Decompositions of operators that move elements."""

import itertools
from collections.abc import Sequence

import numpy as np

from ...ir import dims
from ...ir.data_types import Array
from ...ir.dims import Dim
from ...ops import MLOperand
from ...ops.movement import with_size
from ..rewriter import Rewriter
from .elementwise import scalar
from .registry import decomposes


def part(b: Rewriter, x: MLOperand, axis: int, start: Dim, size: Dim) -> MLOperand:
    """A slice along one axis."""
    return b.slice(x, with_size((0,) * len(x.shape), axis, start), with_size(x.shape, axis, size))


def take(b: Rewriter, x: MLOperand, axis: int, indices: Array) -> MLOperand:
    """A gather at indices that are known now."""
    if np.array_equal(indices, np.arange(dims.number(x.shape[axis]))):
        return x
    return b.gather(x, b.constant(indices, "int32"), axis=axis)


@decomposes("split")
def _split(b: Rewriter, input: MLOperand, splits: Sequence[int], axis: int) -> list[MLOperand]:
    return [part(b, input, axis, start, size) for start, size in zip(itertools.accumulate(splits, initial=0), splits)]


@decomposes("reverse")
def _reverse(b: Rewriter, input: MLOperand, axes: Sequence[int]) -> MLOperand:
    for axis in axes:
        input = take(b, input, axis, np.arange(dims.number(input.shape[axis]))[::-1])
    return input


@decomposes("tile")
def _tile(b: Rewriter, input: MLOperand, repetitions: Sequence[int]) -> MLOperand:
    for axis, (size, count) in enumerate(zip(dims.numbers(input.shape), repetitions)):
        input = take(b, input, axis, np.arange(size * count) % size)
    return input


@decomposes("pad")
def _pad(
    b: Rewriter,
    input: MLOperand,
    beginning_padding: Sequence[int],
    ending_padding: Sequence[int],
    mode: str,
    value: float,
) -> MLOperand:
    for axis, (size, before, after) in enumerate(zip(dims.numbers(input.shape), beginning_padding, ending_padding)):
        if mode != "constant":
            positions = np.arange(-before, size + after)
            inside = positions.clip(0, size - 1)
            input = take(b, input, axis, inside if mode == "edge" else 2 * inside - positions)
        elif before or after:
            head, tail = (
                [b.expand(scalar(b, value, input), with_size(input.shape, axis, width))] if width else []
                for width in (before, after)
            )
            input = b.concat([*head, input, *tail], axis)
    return input


@decomposes("triangular")
def _triangular(b: Rewriter, input: MLOperand, upper: bool, diagonal: int) -> MLOperand:
    rows, columns = dims.numbers(input.shape[-2:])
    # A row and a column are compared in the graph, so that a large mask is never a constant.
    boundary = b.constant((np.arange(rows)[:, None] + diagonal).clip(-1, columns), "int32")
    kept = (b.greater_or_equal if upper else b.lesser_or_equal)(b.constant(np.arange(columns), "int32"), boundary)
    return b.where(kept, input, scalar(b, 0, input))


@decomposes("transpose")
def _transpose(b: Rewriter, input: MLOperand, permutation: Sequence[int]) -> MLOperand | None:
    moved = [axis for axis in permutation if input.shape[axis] != 1]
    return b.reshape(input, [input.shape[axis] for axis in permutation]) if moved == sorted(moved) else None
