"""Gathers, scatters, and what is made from them."""

from collections.abc import Sequence

from ....ir import dims
from ....ir.dims import Shape
from ....ops import Builder, MLOperand
from ....ops.movement import with_size
from ....passes.legalize.decompositions.movement import part
from ..node import OnnxNode, Result, lowers
from ..tensors import Tensor
from .elementwise import converted


def positions_along(b: Builder, shape: Shape, axis: int) -> MLOperand:
    """Each element's own index on `axis`, as int64, in a shape that broadcasts to `shape`."""
    return b.reshape(b._arange(shape[axis]), with_size((1,) * len(shape), axis, shape[axis]))


def coordinates(b: Builder, columns: Sequence[MLOperand], shape: Shape) -> MLOperand:
    """Indices for `gather_nd` and `scatter_nd`, from one operand for each axis, broadcast to `shape`."""
    return b.concat(
        [b.reshape(b.expand(converted(b, column, "int64"), shape), [*shape, 1]) for column in columns], len(shape)
    )


@lowers("Gather")
def _gather(n: OnnxNode) -> MLOperand:
    axis, index = n.axis(0), n.tensor(1).values()
    shape = n.shape()
    # Picking one element of a dynamic axis, such as the last, is a slice and needs no clamping at run time.
    if index is not None and index.ndim == 0 and index.dtype != object and not isinstance(shape[axis], int):
        start = index.item() + shape[axis] if index < 0 else index.item()
        return n.b.reshape(part(n.b, n[0], axis, start, 1), shape[:axis] + shape[axis + 1 :])
    return n.b.gather(n[0], n[1], axis=axis)


@lowers("GatherElements")
def _gather_elements(n: OnnxNode) -> MLOperand:
    x, indices, axis = n[0], n[1], n.axis(0)
    used = with_size(indices.shape, axis, x.shape[axis])  # ONNX lets the indices be shorter on the other axes.
    return n.b.gather_elements(x if used == x.shape else n.b.slice(x, [0] * len(used), used), indices, axis=axis)


@lowers("GatherND")
def _gather_nd(n: OnnxNode) -> MLOperand:
    b, indices, batch_axes = n.b, n[1], n.attribute("batch_dims", 0)
    if batch_axes:
        count = indices.shape[:-1]
        batch = coordinates(b, [positions_along(b, count, axis) for axis in range(batch_axes)], count)
        indices = b.concat([batch, converted(b, indices, "int64")], len(count))
    return b.gather_nd(n[0], indices)


@lowers("ScatterElements", "Scatter")
def _scatter_elements(n: OnnxNode) -> MLOperand:
    n.refuse(reduction="none")
    b, (x, indices, updates), axis = n.b, n.operands(), n.axis(0)
    shape = indices.shape
    if with_size(shape, axis, x.shape[axis]) == x.shape:
        return b.scatter_elements(x, indices, updates, axis=axis)
    columns = [indices if other == axis else positions_along(b, shape, other) for other in range(len(shape))]
    return b.scatter_nd(x, coordinates(b, columns, shape), updates)


@lowers("ScatterND")
def _scatter_nd(n: OnnxNode) -> Result:
    n.refuse(reduction="none")
    return n.tensor(0) if n.tensor(2).is_empty else n.b.scatter_nd(*n.operands())


@lowers("TensorScatter")
def _tensor_scatter(n: OnnxNode) -> MLOperand:
    b, cache, update, axis = n.b, n[0], n[1], n.axis(-2)
    shape = update.shape[: axis + 1]
    columns = [positions_along(b, shape, other) for other in range(axis + 1)]
    if n.has(2):
        columns[axis] += b.reshape(n[2], [shape[0], *[1] * axis])
    if n.choice("mode", "linear", "circular") == "circular":
        size = dims.number(cache.shape[axis])
        columns[axis] -= columns[axis] / size * size
    return b.scatter_nd(cache, coordinates(b, columns, shape), update)


@lowers("OneHot")
def _one_hot(n: OnnxNode) -> Tensor:
    b, shape, depth = n.b, n.shape(), int(n.numbers(1).item())
    axis = n.axis(-1, len(shape) + 1)
    indices = b.reshape(converted(b, n[0], "int64"), [*shape[:axis], 1, *shape[axis:]])
    classes = positions_along(b, with_size(indices.shape, axis, depth), axis)
    hot = b.logical_or(b.equal(indices, classes), b.equal(indices, classes - depth))
    off, on = b.split(n[2], 2)
    return Tensor(n.tensor(2).type, hot.shape, operand=b.where(hot, on, off))


@lowers("ReverseSequence")
def _reverse_sequence(n: OnnxNode) -> MLOperand:
    return reversed_within(n.b, n[0], n[1], *n.axes([n.attribute("time_axis", 0), n.attribute("batch_axis", 1)]))


def reversed_within(b: Builder, x: MLOperand, lengths: MLOperand, time_axis: int, batch_axis: int) -> MLOperand:
    """Each sequence reversed up to its int64 length. The padding after that stays."""
    lengths = b.reshape(lengths, with_size((1,) * len(x.shape), batch_axis, x.shape[batch_axis]))
    steps = positions_along(b, x.shape, time_axis)
    sources = b.where(b.lesser(steps, lengths), lengths - 1 - steps, steps)
    return b.gather_elements(x, b.expand(sources, x.shape), axis=time_axis)
