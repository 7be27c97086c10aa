"""Operators that move, repeat or drop elements without computing on them."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal

from ..ir import dims
from ..ir.dims import Dim, Shape
from .base import BuilderBase
from .call import MAX_DIMENSION, MAX_TENSOR_COUNT
from .operand import MLOperand


class MovementOps(BuilderBase):
    def concat(self, inputs: Sequence[MLOperand], axis: int, *, label: str = "") -> MLOperand:
        """Join up to 8,192 operands along `axis`. They agree in type and in every other dimension."""
        call = self._call("concat", label)
        operands = call.check_items("inputs", inputs)
        call.check_integer("the number of inputs", len(operands), 1, MAX_TENSOR_COUNT)
        first = call.operand("inputs", operands[0], min_rank=1)
        axis = call.axis(axis, first)
        sizes = [first.shape[axis]]
        for operand in operands[1:]:
            shape = call.operand("inputs", operand, (first.data_type,), rank=first.rank).shape
            if call.shapes_differ(with_size(shape, axis, 1), with_size(first.shape, axis, 1)):
                call.fail(f"the shapes {list(first.shape)} and {list(shape)} must match on every axis but {axis}")
            sizes.append(shape[axis])
        return call.result(with_size(first.shape, axis, dims.total(sizes)), first.data_type)

    def expand(self, input: MLOperand, new_shape: Sequence[Dim | str], *, label: str = "") -> MLOperand:
        """Broadcast to `new_shape`."""
        call = self._call("expand", label)
        x = call.operand("input", input)
        shape = call.keep("new_shape", call.check_dims("new_shape", new_shape))
        call.check_broadcasts_to("the input", x.shape, shape)
        return call.result(shape, x.data_type)

    def pad(
        self,
        input: MLOperand,
        beginning_padding: Sequence[int],
        ending_padding: Sequence[int],
        *,
        mode: Literal["constant", "edge", "reflection"] = "constant",
        value: float = 0,
        label: str = "",
    ) -> MLOperand:
        """Add elements before and after each axis: `value`, copies of the edge, or a mirror image without the edge."""
        call = self._call("pad", label)
        x = call.operand("input", input)
        before, after = (
            call.integers(name, call.check_items(name, amounts), (0,) * x.rank)
            for name, amounts in (("beginning_padding", beginning_padding), ("ending_padding", ending_padding))
        )
        call.number("value", value, x)
        reflects = call.choice("mode", mode, ("constant", "edge", "reflection")) == "reflection"
        if reflects and any(call.exceeds(max(b, a) + 1, size) for size, b, a in zip(x.shape, before, after)):
            call.fail(f"a reflection must be smaller than the input {list(x.shape)}; got {list(before)}, {list(after)}")
        return call.result(tuple(size + b + a for size, b, a in zip(x.shape, before, after)), x.data_type)

    def reshape(self, input: MLOperand, new_shape: Sequence[Dim | str], *, label: str = "") -> MLOperand:
        """The same elements, in row-major order, under another shape. Every dimension is spelled out: -1 is refused."""
        call = self._call("reshape", label)
        x = call.operand("input", input)
        shape = call.keep("new_shape", call.check_dims("new_shape", new_shape))
        if call.differ(dims.product(x.shape), dims.product(call.check_shape(shape))):
            call.fail(f"the input {list(x.shape)} and new_shape {list(shape)} differ in their number of elements")
        return call.result(shape, x.data_type)

    def reverse(self, input: MLOperand, *, axes: Sequence[int] | None = None, label: str = "") -> MLOperand:
        """Reverse the order along `axes` (all, by default)."""
        call = self._call("reverse", label)
        x = call.operand("input", input)
        call.axes("axes", axes, x, range(x.rank))
        return call.result_like(x)

    def slice(
        self,
        input: MLOperand,
        starts: Sequence[Dim | str],
        sizes: Sequence[Dim | str],
        *,
        strides: Sequence[int] | None = None,
        label: str = "",
    ) -> MLOperand:
        """`input[start : start + size : stride]` on each axis. A size is measured in the input, before the stride."""
        call = self._call("slice", label)
        x = call.operand("input", input)
        first = call.keep("starts", call.check_dims("starts", starts, x.rank, lowest=0))
        spans = call.keep("sizes", call.check_dims("sizes", sizes, x.rank))
        steps = call.integers("strides", strides, (1,) * x.rank, lowest=1)
        if any(call.exceeds(start + span, size) for start, span, size in zip(first, spans, x.shape)):
            call.fail(f"starts {list(first)} and sizes {list(spans)} reach past the input {list(x.shape)}")
        return call.result(tuple(map(dims.ceil_divide, spans, steps)), x.data_type)

    def split(
        self, input: MLOperand, splits: int | Sequence[Dim], *, axis: int = 0, label: str = ""
    ) -> list[MLOperand]:
        """Cut `axis` into up to 8,192 parts. `splits` is the number of equal parts, or the size of each part."""
        call = self._call("split", label)
        x = call.operand("input", input, min_rank=1)
        axis = call.axis(axis, x)
        if isinstance(splits, Integral):
            count = call.check_integer("splits", splits, 1, MAX_TENSOR_COUNT)
            sizes = (x.shape[axis] // count,) * count
        else:
            sizes = call.check_dims("splits", splits)
            call.check_integer("the number of splits", len(sizes), 1, MAX_TENSOR_COUNT)
        if call.differ(sum(sizes), x.shape[axis]):
            call.fail(f"splits={splits} does not use exactly the {x.shape[axis]} elements of axis {axis}")
        return call.results([with_size(x.shape, axis, size) for size in call.keep("splits", sizes)], x.data_type)

    def tile(self, input: MLOperand, repetitions: Sequence[Dim], *, label: str = "") -> MLOperand:
        """Repeat the whole input along each axis, as many times as `repetitions` says."""
        call = self._call("tile", label)
        x = call.operand("input", input)
        counts = call.keep("repetitions", call.check_dims("repetitions", repetitions, x.rank))
        return call.result(tuple(size * count for size, count in zip(x.shape, counts)), x.data_type)

    def transpose(self, input: MLOperand, *, permutation: Sequence[int] | None = None, label: str = "") -> MLOperand:
        """Reorder the axes: axis `i` of the result is axis `permutation[i]` of the input. The default reverses them."""
        call = self._call("transpose", label)
        x = call.operand("input", input)
        given = None if permutation is None else call.check_items("permutation", permutation, x.rank)
        order = call.axes("permutation", given, x, reversed(range(x.rank)))
        return call.result(tuple(x.shape[axis] for axis in order), x.data_type)

    def triangular(self, input: MLOperand, *, upper: bool = True, diagonal: int = 0, label: str = "") -> MLOperand:
        """Keep each matrix from a diagonal up (or down), and zero the rest. Diagonal 1 is just above the main one."""
        call = self._call("triangular", label)
        x = call.operand("input", input, min_rank=2)
        call.flag("upper", upper)
        call.keep("diagonal", call.check_integer("diagonal", diagonal, -MAX_DIMENSION - 1, MAX_DIMENSION))
        return call.result_like(x)


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
