"""Decompositions of gathers and scatters into one `gather` of rows."""

from ....ir import dims
from ....ir.dims import Dim
from ....ops import MLOperand
from ....ops.movement import with_size
from ...rewriter import Rewriter
from ..guards import indices_from_zero, size_operand
from .movement import positions
from .registry import decomposes

_MAX_COMPARISONS = 1 << 22


def _row_numbers(b: Rewriter, x: MLOperand, indices: MLOperand) -> tuple[MLOperand, MLOperand]:
    """`x` as a matrix with a row for each slice that `indices` can address, and the rows that it does address."""
    depth = dims.number(indices.shape[-1])
    sizes = x.shape[:depth]
    listed = b.reshape(indices, [dims.product(indices.shape[:-1]), depth])
    steps = size_operand(b, [dims.product(sizes[axis + 1 :]) for axis in range(depth)], "int32")
    rows = b.reduce_sum(indices_from_zero(b, listed, sizes) * steps, axes=[1])
    return b.reshape(x, [dims.product(sizes), dims.product(x.shape[depth:])]), rows


def _element_numbers(b: Rewriter, x: MLOperand, indices: MLOperand, axis: int) -> MLOperand:
    """Where in the flattened `x` each of `indices` points."""
    before, size, after = dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])
    along = indices_from_zero(b, b.reshape(indices, [before, indices.shape[axis], after]), [size])
    lines = b.reshape(positions(b, before), [before, 1, 1]) * size_operand(b, [size], "int32") + along
    return b.reshape(lines * size_operand(b, [after], "int32") + positions(b, after), [dims.product(indices.shape)])


def _with_rows(b: Rewriter, matrix: MLOperand, rows: MLOperand, updates: MLOperand) -> MLOperand:
    """Read each row from the last update that names it, or else from where it was. Nothing is added or multiplied."""
    count = matrix.shape[0]
    writers = b._last_positions(rows, count)
    sources = b.where(
        b.lesser(writers, b.constant(0)), positions(b, count), writers + size_operand(b, [count], "int32")
    )
    return b.gather(b.concat([matrix, b.reshape(updates, with_size(matrix.shape, 0, rows.shape[0]))], 0), sources)


@decomposes("_last_positions")
def _last_positions(b: Rewriter, input: MLOperand, count: Dim) -> MLOperand | None:
    """Compares each number with each element, which suits a few updates, as to a decoder's cache."""
    (length,) = dims.numbers(input.shape)
    if dims.number(count) * length > _MAX_COMPARISONS:
        return None
    matches = b.equal(b.reshape(positions(b, count), [count, 1]), b.reshape(input, [1, length]))
    return b.reduce_max(b.where(matches, positions(b, length), b.constant(-1)), axes=[1])


@decomposes("gather_nd")
def _gather_nd(b: Rewriter, input: MLOperand, indices: MLOperand) -> MLOperand:
    shape = indices.shape[:-1] + input.shape[dims.number(indices.shape[-1]) :]
    return b.reshape(b.gather(*_row_numbers(b, input, indices)), shape)


@decomposes("gather_elements")
def _gather_elements(b: Rewriter, input: MLOperand, indices: MLOperand, axis: int) -> MLOperand:
    flat = b.reshape(input, [dims.product(input.shape)])
    return b.reshape(b.gather(flat, _element_numbers(b, input, indices, axis)), indices.shape)


@decomposes("scatter_nd")
def _scatter_nd(b: Rewriter, input: MLOperand, indices: MLOperand, updates: MLOperand) -> MLOperand:
    return b.reshape(_with_rows(b, *_row_numbers(b, input, indices), updates), input.shape)


@decomposes("scatter_elements")
def _scatter_elements(b: Rewriter, input: MLOperand, indices: MLOperand, updates: MLOperand, axis: int) -> MLOperand:
    flat = b.reshape(input, [dims.product(input.shape)])
    return b.reshape(_with_rows(b, flat, _element_numbers(b, input, indices, axis), updates), input.shape)


@decomposes("scatter_elements")
def _as_scatter_nd(b: Rewriter, input: MLOperand, indices: MLOperand, updates: MLOperand, axis: int) -> MLOperand:
    flat, new = (b.reshape(x, [dims.product(x.shape)]) for x in (input, updates))
    places = b.reshape(_element_numbers(b, input, indices, axis), [*new.shape, 1])
    return b.reshape(b.scatter_nd(flat, places, new), input.shape)
