"""Operators beyond WebNN's, which importers and passes make so that a runtime's fused kernels stay reachable."""

from collections.abc import Sequence

from ..ir.data_types import FLOATS
from ..ir.dims import Dim
from .base import BuilderBase
from .movement import with_size
from .operand import MLOperand


class PrivateOps(BuilderBase):
    def _dimensions(self, values: Sequence[Dim], *, label: str = "") -> MLOperand:
        """An int64 vector of numbers that depend on dynamic dimensions."""
        call = self._call("_dimensions", label)
        return call.result((len(call.keep("values", tuple(values))),), "int64")

    def _arange(self, count: Dim, *, label: str = "") -> MLOperand:
        """The int64 vector 0, 1, ... of a length that may be named."""
        call = self._call("_arange", label)
        return call.result((call.keep("count", count),), "int64")

    def _last_positions(self, input: MLOperand, count: Dim, *, label: str = "") -> MLOperand:
        """For each number below `count`, its last position in the int32 vector `input`; negative if it has none."""
        call = self._call("_last_positions", label)
        call.operand("input", input, ("int32",), rank=1)
        return call.result((call.keep("count", count),), "int32")

    def _swish(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`x * sigmoid(x)`."""
        return self._unary("_swish", input, label, FLOATS)

    def _update_slice(
        self, input: MLOperand, update: MLOperand, start: MLOperand, axis: int, *, label: str = ""
    ) -> MLOperand:
        """`input`, with `update` along `axis` from the one element of `start`. The caller sees to it that it fits."""
        call = self._call("_update_slice", label)
        x = call.operand("input", input, FLOATS, min_rank=1)
        new = call.operand("update", update, (x.data_type,), rank=x.rank)
        call.operand("start", start, ("int32",), rank=1)
        if call.exceeds(new.shape[call.axis(axis, x)], x.shape[axis]):
            call.fail(f"the update has {new.shape[axis]} elements along axis {axis}, and the input {x.shape[axis]}")
        return call.result(x.shape, x.data_type)

    def _top_k(self, input: MLOperand, k: Dim, axis: int, largest: bool, *, label: str = "") -> list[MLOperand]:
        """The `k` most extreme elements along `axis` in order, the first of equals first, and their int64 indices."""
        call = self._call("_top_k", label)
        x = call.operand("input", input, min_rank=1)
        axis = call.axis(axis, x)
        if call.exceeds(call.keep("k", k), x.shape[axis]):
            call.fail(f"k is {k}, but axis {axis} has {x.shape[axis]} elements")
        call.flag("largest", largest)
        shape = with_size(x.shape, axis, k)
        return call.results_of([(shape, x.data_type), (shape, "int64")])
