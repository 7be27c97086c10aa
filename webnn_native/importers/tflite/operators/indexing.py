"""Gathers, scatters and segments."""

import numpy as np

from ....ir import dims
from ....ir.data_types import BYTES, FLOATS, INTEGER_RANGE
from ....ir.dims import Dim
from ....ops import MLOperand
from ....ops.ir_builder import IRBuilder
from ....ops.movement import with_size
from ..flatbuffer import Damaged
from ..node import TfliteNode, lowers

_SEGMENTS = {"MAX": "reduce_max", "MIN": "reduce_min", "PROD": "reduce_product", "SUM": "reduce_sum"}


def _positions(b: IRBuilder, count: Dim, data_type: str, axis: int = 0, rank: int = 1) -> MLOperand:
    """0, 1, ... along one axis."""
    return b.reshape(b.cast(b._arange(count), data_type), with_size((1,) * rank, axis, count))


def _gathered(n: TfliteNode, table: int, indices: MLOperand, axis: int) -> MLOperand:
    """A quantised table is not expanded as a whole, if its rows can be taken first."""
    tensor = n.tensor(table)
    if tensor.scales.size == 1 and not tensor.blocks and n.value(table).data_type not in ("int4", "uint4"):
        return n.real(n.b.gather(n.stored(table), indices, axis=axis), table)
    by_row = tensor.axis == axis == 0 and tensor.scales.size == n.shape(table)[0] and not tensor.zero_points.any()
    if by_row and tensor.is_quantized and tensor.type == "int8":
        scales = n.b.constant(tensor.scales.reshape(-1, *(1,) * (len(n.shape(table)) - 1)))
        return n.b.cast(n.b.gather(n.stored(table), indices), "float32") * n.b.gather(scales, indices)
    return n.b.gather(n.x(table), indices, axis=axis)


@lowers("EMBEDDING_LOOKUP")
def _embedding_lookup(n: TfliteNode) -> MLOperand:
    rows = _gathered(n, 1, n.stored(0), n.axis(0, len(n.shape(1))))
    return n.b.cast(rows, "float32") if rows.data_type == "float16" and n.result_type == "float32" else rows


@lowers("GATHER")
def _gather(n: TfliteNode) -> MLOperand:
    b, shape, indices, axis = n.b, n.shape(), n.stored(1), n.axis(n.option("axis"))
    shared = n.option("batch_dims") + len(indices.shape) * (n.option("batch_dims") < 0)
    if shared == 0:
        return _gathered(n, 0, indices, axis)
    if not 0 < shared <= min(axis, len(indices.shape)):
        raise Damaged(f"it has {shared} batch dimensions before the axis {axis}")
    batch, between, after = (dims.product(part) for part in (shape[:shared], shape[shared:axis], shape[axis + 1 :]))
    count = dims.product(indices.shape[shared:])
    spread = b.expand(b.reshape(indices, (batch, 1, count, 1)), (batch, between, count, after))
    taken = b.gather_elements(b.reshape(n.x(), (batch, between, shape[axis], after)), spread, axis=2)
    return b.reshape(taken, (*shape[:axis], *indices.shape[shared:], *shape[axis + 1 :]))


@lowers("GATHER_ND")
def _gather_nd(n: TfliteNode) -> MLOperand:
    return n.b.gather_nd(n.x(), n.stored(1))


@lowers("ONE_HOT")
def _one_hot(n: TfliteNode) -> MLOperand:
    b, indices, shape = n.b, n.stored(0), list(n.shape())
    shape.insert(axis := n.axis(n.option("axis"), len(shape) + 1), 1)
    classes = _positions(b, n.integer(1), indices.data_type, axis, len(shape))
    return b.where(b.equal(b.reshape(indices, shape), classes), n.x(2), n.x(3))


@lowers("REVERSE_SEQUENCE")
def _reverse_sequence(n: TfliteNode) -> MLOperand:
    b, x, axis, batch = n.b, n.x(), n.axis(n.option("seq_dim")), n.axis(n.option("batch_dim"))
    rank = len(x.shape)
    lengths = b.reshape(b.cast(n.stored(1), "int32"), with_size((1,) * rank, batch, x.shape[batch]))
    steps = _positions(b, x.shape[axis], "int32", axis, rank)
    sources = b.where(b.lesser(steps, lengths), lengths - 1 - steps, steps)
    return b.gather_elements(x, b.expand(sources, x.shape), axis=axis)


def _by_segment(b: IRBuilder, x: MLOperand, ids: MLOperand, count: Dim, kind: str) -> MLOperand:
    """Each segment is reduced over all rows, with those of other segments masked."""
    limit = float(np.finfo(x.data_type).max) if x.data_type in FLOATS else None
    lowest, highest = INTEGER_RANGE[x.data_type] if limit is None else (-limit, limit)
    neutral = b.constant({"MAX": lowest, "MIN": highest, "PROD": 1, "SUM": 0}[kind], x.data_type)
    rows, rest = dims.product(ids.shape), x.shape[len(ids.shape) :]
    members = b.equal(b.reshape(ids, (1, rows, 1)), _positions(b, count, ids.data_type, 0, 3))
    masked = b.where(members, b.reshape(x, (1, rows, dims.product(rest))), neutral)
    return b.reshape(getattr(b, _SEGMENTS[kind])(masked, axes=[1]), (count, *rest))


@lowers(*(f"UNSORTED_SEGMENT_{kind}" for kind in _SEGMENTS))
def _unsorted_segments(n: TfliteNode) -> MLOperand:
    b, x, ids, count, kind = n.b, n.x(), n.stored(1), n.integer(2), n.code.rpartition("_")[2]
    weight = n.value(0).weight
    if kind != "MAX" or weight is None or x.data_type != "int32" or len(x.shape) != 1:
        return _by_segment(b, x, ids, count, kind)
    if not np.array_equal(weight.array(), np.arange(weight.shape[0])):
        return _by_segment(b, x, ids, count, kind)
    # Our own files scatter this way, at sizes that a mask would not fit. A negative id belongs to no segment.
    zero, outside, none = (b.constant(number, "int32") for number in (0, count, INTEGER_RANGE["int32"][0]))
    last = b.slice(b._last_positions(b.where(b.lesser(ids, zero), outside, ids), count + 1), [0], [count])
    return b.where(b.lesser(last, zero), none, last)


@lowers("SCATTER_ND")
def _scatter_nd(n: TfliteNode) -> MLOperand:
    """Updates to one position add up, which WebNN's scatter does not do."""
    b, indices, shape = n.b, n.stored(0), n.integers(2)
    depth = dims.number(indices.shape[n.axis(-1)])
    if depth > len(shape):
        raise Damaged(f"its indices have {depth} coordinates, for the shape {shape}")
    b._call("scatter_nd", "").check_shape(tuple(shape))
    strides = np.array([dims.product(shape[axis + 1 : depth]) for axis in range(depth)])
    flat = b.reduce_sum(indices * strides, axes=[len(indices.shape) - 1])
    x = n.x(1)
    wide = b.cast(x, "int32") if x.data_type in BYTES else x
    return b.cast(b.reshape(_by_segment(b, wide, flat, dims.product(shape[:depth]), "SUM"), shape), x.data_type)
