"""Constants, shapes, and operators that move elements."""

from collections.abc import Sequence

import numpy as np

from ....errors import ValidationError
from ....ir import data_types, dims
from ....ir.dims import Dim
from ....ops import MLOperand
from ....ops.movement import with_size
from ....passes.legalize.decompositions.movement import take
from ...arithmetic import counted_up
from ...source import inner_type
from .. import geometry
from ..node import Invalid, OnnxNode, Result, Unsupported, as_operand, empty_tensor, lowers, refuse_type
from ..tensors import Tensor, type_name
from .elementwise import converted

MAX_COUNTED = 1 << 26  # The longest run of indices that is written out.


@lowers("Constant")
def _constant(n: OnnxNode) -> Tensor:
    for suffix, type in (("float", "float32"), ("floats", "float32"), ("int", "int64"), ("ints", "int64")):
        if (value := n.attribute(f"value_{suffix}", None)) is not None:
            return Tensor.known(np.array(value, type), type)
    if (tensor := n.attribute("value", None) or n.attribute("sparse_value", None)) is None:
        raise Unsupported("of strings")
    return tensor


@lowers("Identity", "OptionalGetElement")
def _identity(n: OnnxNode) -> Tensor:
    return n.tensor(0)


@lowers("OptionalHasElement")
def _optional_has_element(n: OnnxNode) -> Tensor:
    return Tensor.known(np.array(n.has(0)), "bool")


@lowers("Dropout")
def _dropout(n: OnnxNode) -> list[Tensor]:
    if n.has(2) and n.numbers(2).item():
        raise Unsupported("in training mode")
    return [n.tensor(0), Tensor("bool", n.shape(), operand=n.b.expand(n.b.constant(True), n.shape()))]


@lowers("Shape", "Size")
def _shape(n: OnnxNode) -> Tensor:
    shape = n.shape()[n.attribute("start", 0) : n.attribute("end", None)]
    return Tensor.known(np.array(shape if n.op == "Shape" else dims.product(shape), object), "int64")


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(n: OnnxNode) -> Result:
    shape = geometry.new_shape(n)
    return n.empty(shape) if 0 in shape and n.tensor(0).is_empty else n.b.reshape(n[0], shape)


@lowers("Transpose")
def _transpose(n: OnnxNode) -> MLOperand:
    return n.b.transpose(n[0], permutation=n.attribute("perm", None))


@lowers("Expand")
def _expand(n: OnnxNode) -> Result:
    shape = geometry.expanded_shape(n)
    return n.empty(shape) if 0 in shape else n.b.expand(n[0], shape)


@lowers("ConstantOfShape")
def _constant_of_shape(n: OnnxNode) -> Tensor:
    shape, fill = tuple(n.dims(0)), n.attribute("value", Tensor.known(np.zeros(1, np.float32), "float32"))
    if not all(n.assume_at_most(0, size) for size in shape):
        raise ValidationError(f"ConstantOfShape {n.b.label!r} cannot make the shape {list(shape)}")
    if 0 in shape:
        return empty_tensor(fill.type, shape)
    filled = n.b.expand(n.b.reshape(as_operand(n.b, fill), []), shape)
    return Tensor(fill.type, shape, operand=filled, fill=fill.values())


@lowers("NonZero")
def _non_zero(n: OnnxNode) -> Tensor:
    """Before opset 11, PyTorch writes `arange` as this of a vector of ones."""
    if len(n.shape()) != 1 or (fill := n.tensor(0).fill) is None or not fill.all():
        raise Unsupported
    return Tensor("int64", (1, *n.shape()), operand=n.b.reshape(n.b._arange(n.shape()[0]), [1, *n.shape()]))


@lowers("Range")
def _range(n: OnnxNode) -> Result:
    length, start, delta = geometry.range_length(n), n[0], n[2]
    if length == 0:
        return n.empty([0])
    if dims.exceeds(length, MAX_COUNTED):
        raise Unsupported(f"of over {MAX_COUNTED:,} elements")
    if isinstance(length, int) and start.data_type == "float32" and n.values(0).dtype != object:
        return n.b.constant(counted_up(n.values(0), n.values(2), length))
    steps = converted(n.b, n.b._arange(length), start.data_type)
    scaled = steps if n.values(2).item() == 1 else steps * delta
    return scaled if n.values(0).item() == 0 else scaled + start


@lowers("EyeLike")
def _eye_like(n: OnnxNode) -> Tensor:
    rows, columns = n.shape()
    type = type_name(n.attribute("dtype")) if n.attribute("dtype", 0) else n.tensor(0).type
    if inner_type(type) not in data_types.STANDARD:
        refuse_type(type)
    eye = n.b.equal(n.b.reshape(n.b._arange(rows), [rows, 1]) + n.attribute("k", 0), n.b._arange(columns))
    return Tensor(type, eye.shape, operand=converted(n.b, eye, inner_type(type)))


@lowers("Tile")
def _tile(n: OnnxNode) -> Result:
    repeats = n.dims(1)
    return (
        n.empty([size * count for size, count in zip(n.shape(), repeats)]) if 0 in repeats else n.b.tile(n[0], repeats)
    )


@lowers("Concat")
def _concat(n: OnnxNode) -> Result:
    # PyTorch starts a cache as a tensor of shape [0], whatever the rank of what it is joined to.
    full = [index for index in range(len(n.inputs)) if not n.tensor(index).is_empty]
    if full:
        return n.b.concat([n[index] for index in full], n.axis(rank=len(n.shape(full[0]))))
    axis = n.axis()
    return n.empty(with_size(n.shape(), axis, dims.total(n.shape(index)[axis] for index in range(len(n.inputs)))))


@lowers("Split")
def _split(n: OnnxNode) -> list[Result]:
    axis, count = n.axis(0), len(n.outputs)
    size, sizes = n.shape()[axis], n.dims(1, "split", [])
    if not sizes:
        each = dims.ceil_divide(size, count)
        if n.attribute("num_outputs", count) != count:
            raise Invalid(f"num_outputs is {n.attribute('num_outputs')}, for {count} outputs")
        sizes = [each] * (count - 1) + [size - each * (count - 1)]
    if len(sizes) != count:
        raise Invalid(f"split has {len(sizes)} sizes for {count} outputs")
    if not all(n.assume_at_most(0, part) for part in sizes) or dims.differ(dims.total(sizes), size):
        n.b._call("split", "").fail(f"an axis of {size} elements cannot be split into {sizes}")
    shapes = [with_size(n.shape(), axis, part) for part in sizes]
    parts = iter(() if n.tensor(0).is_empty else n.b.split(n[0], [part for part in sizes if part != 0], axis=axis))
    return [n.empty(shape) if 0 in shape else next(parts) for shape in shapes]


@lowers("Slice")
def _slice(n: OnnxNode) -> Result:
    cuts = geometry.slice_cuts(n)
    if any(cut.length == 0 for cut in cuts):
        return n.empty([cut.length for cut in cuts])
    # A backward cut is the forward one over the same elements, reversed.
    spans = [(cut.length - 1) * abs(cut.step) + 1 for cut in cuts]
    starts = [cut.first if cut.step > 0 else cut.first - span + 1 for cut, span in zip(cuts, spans)]
    result = n.b.slice(n[0], starts, spans, strides=[abs(cut.step) for cut in cuts])
    backward = [axis for axis, cut in enumerate(cuts) if cut.step < 0]
    return n.b.reverse(result, axes=backward) if backward else result


@lowers("Pad")
def _pad(n: OnnxNode) -> Result:
    b, shape, mode = n.b, n.shape(), n.choice("mode", "constant", "reflect", "edge", "wrap")
    axes, amounts = n.axes(n.integers(3, default=list(range(len(shape))))), n.dims(1, "pads")
    if len(amounts) != 2 * len(axes):
        raise Invalid(f"pads must have {2 * len(axes)} items; got {amounts}")
    starts, ends = (
        [dict(zip(axes, half)).get(axis, 0) for axis in range(len(shape))] for half in (amounts, amounts[len(axes) :])
    )
    named = any(isinstance(amount, dims.Expression) for amount in amounts)
    fill = n.tensor(2).values() if n.optional(2) else np.array(n.attribute("value", 0))
    joins = mode == "constant" and (named or fill is None or fill.dtype == object) and not n.tensor(0).is_empty
    if joins and all(n.assume_at_most(0, amount) for amount in amounts):
        return _joined_to_padding(n, starts, ends)
    before, after = dims.numbers(starts), dims.numbers(ends)
    value = n.numbers(2).item() if n.optional(2) else n.attribute("value", 0)
    padded = [size + first + last for size, first, last in zip(shape, before, after)]
    if 0 in padded:
        return n.empty(padded)
    if inner_type(n.tensor(0).type) not in data_types.ALL:
        refuse_type(n.tensor(0).type)
    kept = [size + min(first, 0) + min(last, 0) for size, first, last in zip(shape, before, after)]
    if any(dims.exceeds(1, size) for size in kept):
        return b.expand(b.constant(value, inner_type(n.tensor(0).type)), padded)
    x = b.slice(n[0], [max(-first, 0) for first in before], kept) if min(before + after, default=0) < 0 else n[0]
    before, after = tuple(max(first, 0) for first in before), tuple(max(last, 0) for last in after)
    if mode in ("constant", "edge"):
        return b.pad(x, before, after, mode="edge" if mode == "edge" else "constant", value=value)
    if mode == "reflect" and all(
        n.assume_at_most(max(pair) + 1, size) for size, *pair in zip(kept, before, after) if any(pair)
    ):
        return b.pad(x, before, after, mode="reflection")
    if any(dims.exceeds(new, MAX_COUNTED) for old, new in zip(kept, padded) if new != old):
        raise Unsupported(f"in the mode {mode!r}, to over {MAX_COUNTED:,} elements")
    for axis, widths in enumerate(zip(before, after)):
        if any(widths):
            x = take(
                b, x, axis, np.pad(np.arange(dims.number(kept[axis])), widths, "wrap" if mode == "wrap" else "reflect")
            )
    return x


def _joined_to_padding(n: OnnxNode, before: Sequence[Dim], after: Sequence[Dim]) -> MLOperand:
    """For amounts that are named, or a value that is computed. WebNN's `pad` takes neither."""
    b, x = n.b, n[0]
    fill = b.reshape(n.optional(2) or b.constant(0, x.data_type), [])
    for axis, pair in enumerate(zip(before, after)):
        first, last = ([b.expand(fill, with_size(x.shape, axis, size))] if size != 0 else [] for size in pair)
        x = b.concat([*first, x, *last], axis) if first or last else x
    return x


@lowers("Trilu")
def _trilu(n: OnnxNode) -> MLOperand:
    b, x, upper = n.b, n[0], bool(n.attribute("upper", 1))
    if (diagonal := n.scalar(1) if n.has(1) else 0) is not None:
        return b.triangular(x, upper=upper, diagonal=min(max(diagonal, -(2**31)), 2**31 - 1))
    rows, columns = x.shape[-2:]
    offsets = b._arange(columns) - b.reshape(b._arange(rows), [rows, 1])
    return b.where((b.greater_or_equal if upper else b.lesser_or_equal)(offsets, n[1]), x, b.constant(0, x.data_type))


def rearranged(
    n: OnnxNode, x: MLOperand, split: Sequence[Dim], order: Sequence[int], merged: Sequence[Dim]
) -> MLOperand:
    return n.b.reshape(n.b.transpose(n.b.reshape(x, split), permutation=order), merged)


@lowers("DepthToSpace")
def _depth_to_space(n: OnnxNode) -> MLOperand:
    (batch, channels, height, width), block = n.shape(), n.attribute("blocksize")
    depth = channels // (block * block)
    merged = [batch, depth, height * block, width * block]
    if n.choice("mode", "DCR", "CRD") == "DCR":
        return rearranged(n, n[0], [batch, block, block, depth, height, width], [0, 3, 4, 1, 5, 2], merged)
    return rearranged(n, n[0], [batch, depth, block, block, height, width], [0, 1, 4, 2, 5, 3], merged)


@lowers("SpaceToDepth")
def _space_to_depth(n: OnnxNode) -> MLOperand:
    (batch, channels, height, width), block = n.shape(), n.attribute("blocksize")
    order = [0, 3, 5, 1, 2, 4] if n.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    split = [batch, channels, height // block, block, width // block, block]
    return rearranged(n, n[0], split, order, [batch, channels * block * block, height // block, width // block])
