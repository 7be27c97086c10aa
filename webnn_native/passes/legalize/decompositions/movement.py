"""Decompositions of operators that move elements."""

import itertools
from collections.abc import Sequence

import numpy as np

from ....ir import dims
from ....ir.data_types import Array
from ....ir.dims import Dim
from ....ops import Builder, MLOperand
from ....ops.movement import with_size
from ...rewriter import Rewriter
from ..guards import size_operand
from .elementwise import scalar
from .registry import decomposes


def part(b: Builder, x: MLOperand, axis: int, start: Dim, size: Dim) -> MLOperand:
    """A slice along one axis."""
    return b.slice(x, with_size((0,) * len(x.shape), axis, start), with_size(x.shape, axis, size))


def take(b: Builder, x: MLOperand, axis: int, indices: Array) -> MLOperand:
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
    for axis, (size, count) in enumerate(zip(input.shape, repetitions)):
        if count != 1:
            input = take(b, input, axis, np.arange(dims.number(size * count)) % dims.number(size))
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
    for axis, (size, before, after) in enumerate(zip(input.shape, beginning_padding, ending_padding)):
        if before == after == 0:
            continue
        if mode != "constant":
            positions = np.arange(-dims.number(before), dims.number(size + after))
            inside = positions.clip(0, dims.number(size) - 1)
            input = take(b, input, axis, inside if mode == "edge" else 2 * inside - positions)
        else:
            head, tail = (
                [b.expand(scalar(b, value, input), with_size(input.shape, axis, width))] if width else []
                for width in (before, after)
            )
            input = b.concat([*head, input, *tail], axis)
    return input


@decomposes("triangular")
def _triangular(b: Rewriter, input: MLOperand, upper: bool, diagonal: int) -> MLOperand:
    rows, columns = input.shape[-2:]
    # A row and a column are compared in the graph, so that a large mask is never a constant.
    offsets = positions(b, columns) - b.reshape(positions(b, rows), [rows, 1])
    kept = (b.greater_or_equal if upper else b.lesser_or_equal)(offsets, b.constant(diagonal, "int32"))
    return b.where(kept, input, scalar(b, 0, input))


@decomposes("transpose")
def _transpose(b: Rewriter, input: MLOperand, permutation: Sequence[int]) -> MLOperand | None:
    moved = [axis for axis in permutation if input.shape[axis] != 1]
    return b.reshape(input, [input.shape[axis] for axis in permutation]) if moved == sorted(moved) else None


def positions(b: Builder, count: Dim) -> MLOperand:
    """0, 1, ... as int32. A number gives a constant however large it is, which no backend then has to compute."""
    return b.constant(np.arange(count), "int32") if isinstance(count, int) else b.cast(b._arange(count), "int32")


def dimension(b: Builder, size: Dim, data_type: str) -> MLOperand:
    """A size as a scalar operand."""
    return b.reshape(b.cast(b._dimensions([size]), data_type), [])


@decomposes("_arange")
def _arange(b: Rewriter, count: Dim) -> MLOperand:
    return b.constant(np.arange(dims.number(count)), "int64")


@decomposes("transpose")
def _transpose_by_rotations(b: Rewriter, input: MLOperand, permutation: Sequence[int]) -> MLOperand:
    """Move each axis to the end in turn, which takes only rank 3."""
    order, x = list(range(len(permutation))), input
    for axis in permutation:
        place, sizes = order.index(axis), [input.shape[other] for other in order]
        grouped = b.reshape(x, [dims.product(sizes[:place]), sizes[place], dims.product(sizes[place + 1 :])])
        x = b.transpose(grouped, permutation=[0, 2, 1])
        order.append(order.pop(place))
    return b.reshape(x, [input.shape[axis] for axis in permutation])


@decomposes("slice")
def _slice(
    b: Rewriter, input: MLOperand, starts: Sequence[Dim], sizes: Sequence[Dim], strides: Sequence[int]
) -> MLOperand:
    for axis, (start, size, stride) in enumerate(zip(starts, sizes, strides)):
        if all(isinstance(dim, int) for dim in (start, size, input.shape[axis])):
            input = take(b, input, axis, np.arange(dims.number(start), dims.number(start + size), stride))
        elif (size, stride) != (input.shape[axis], 1):
            indices = positions(b, dims.ceil_divide(size, stride)) * stride + size_operand(b, [start], "int32")
            input = b.gather(input, indices, axis=axis)
    return input


@decomposes("expand")
def _expand(b: Rewriter, input: MLOperand, new_shape: Sequence[int]) -> MLOperand | None:
    return None if new_shape else input


@decomposes("concat")
def _concat_in_fours(b: Rewriter, inputs: list[MLOperand], axis: int) -> MLOperand | None:
    if len(inputs) <= 4:
        return None
    while len(inputs) > 1:
        inputs = [b.concat(inputs[start : start + 4], axis) for start in range(0, len(inputs), 4)]
    return inputs[0]
