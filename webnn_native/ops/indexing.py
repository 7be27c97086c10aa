"""Gathers and scatters. A negative index counts from the end, and one that is out of range is clamped."""

from ..ir.dims import Shape
from ..ir.graph import Value
from .base import BuilderBase
from .call import Call
from .operand import MLOperand

INDEX_TYPES = ("int32", "uint32", "int64")


class IndexingOps(BuilderBase):
    def gather(self, input: MLOperand, indices: MLOperand, *, axis: int = 0, label: str = "") -> MLOperand:
        """The slices at `indices` along `axis`, which the axes of `indices` replace.

        Here and in the other gathers and scatters, a negative index counts from the end, and one that is out of
        range is clamped.
        """
        call = self._call("gather", label)
        x = call.operand("input", input, min_rank=1)
        chosen = call.operand("indices", indices, INDEX_TYPES)
        axis = call.axis(axis, x)
        return call.result((*x.shape[:axis], *chosen.shape, *x.shape[axis + 1 :]), x.data_type)

    def gather_elements(self, input: MLOperand, indices: MLOperand, *, axis: int = 0, label: str = "") -> MLOperand:
        """One element for each of `indices`: at that index along `axis`, and at its own position on the others."""
        call = self._call("gather_elements", label)
        x = call.operand("input", input, min_rank=1)
        return call.result(_element_indices(call, x, indices, axis), x.data_type)

    def gather_nd(self, input: MLOperand, indices: MLOperand, *, label: str = "") -> MLOperand:
        """The slices at the coordinates that the last axis of `indices` holds."""
        call = self._call("gather_nd", label)
        x = call.operand("input", input, min_rank=1)
        return call.result(_addressed_shape(call, x, indices), x.data_type)

    def scatter_elements(
        self, input: MLOperand, indices: MLOperand, updates: MLOperand, *, axis: int = 0, label: str = ""
    ) -> MLOperand:
        """A copy of `input` with `updates` written where `gather_elements` would read.

        Of several updates to one position, any may win.
        """
        call = self._call("scatter_elements", label)
        x = call.operand("input", input, min_rank=1)
        call.operand("updates", updates, (x.data_type,), shape=_element_indices(call, x, indices, axis))
        return call.result_like(x)

    def scatter_nd(self, input: MLOperand, indices: MLOperand, updates: MLOperand, *, label: str = "") -> MLOperand:
        """A copy of `input` with `updates` written where `gather_nd` would read.

        Of several updates to one position, any may win.
        """
        call = self._call("scatter_nd", label)
        x = call.operand("input", input, min_rank=1)
        call.operand("updates", updates, (x.data_type,), shape=_addressed_shape(call, x, indices))
        return call.result_like(x)


def _element_indices(call: Call, x: Value, indices: MLOperand, axis: int) -> Shape:
    shape = call.operand("indices", indices, INDEX_TYPES, rank=x.rank).shape
    axis = call.axis(axis, x)
    if any(call.differ(size, shape[other]) for other, size in enumerate(x.shape) if other != axis):
        call.fail(f"indices {list(shape)} must match the input {list(x.shape)} on every axis but {axis}")
    return shape


def _addressed_shape(call: Call, x: Value, indices: MLOperand) -> Shape:
    *count, depth = call.operand("indices", indices, INDEX_TYPES, min_rank=1).shape
    depth = call.check_integer(f"the last dimension of indices, for the shape {list(x.shape)},", depth, 1, x.rank)
    return (*count, *x.shape[depth:])
