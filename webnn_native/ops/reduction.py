"""Operators that combine the elements along axes."""

from collections.abc import Sequence

from ..ir.data_types import FLOATS, STANDARD, WIDE_INTEGERS, DataTypeLike, Types
from ..ir.dims import Shape
from .base import BuilderBase
from .operand import MLOperand

_SUMMABLE = (*FLOATS, *WIDE_INTEGERS)


class ReductionOps(BuilderBase):
    def reduce_l1(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The sum of magnitudes over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_l1", input, _SUMMABLE, axes, keep_dimensions, label)

    def reduce_l2(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The Euclidean norm over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_l2", input, FLOATS, axes, keep_dimensions, label)

    def reduce_log_sum(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The logarithm of the sum over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_log_sum", input, FLOATS, axes, keep_dimensions, label)

    def reduce_log_sum_exp(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """`log(sum(exp(x)))` over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_log_sum_exp", input, FLOATS, axes, keep_dimensions, label)

    def reduce_max(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The greatest element over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_max", input, STANDARD, axes, keep_dimensions, label)

    def reduce_mean(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The mean over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_mean", input, FLOATS, axes, keep_dimensions, label)

    def reduce_min(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The least element over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_min", input, STANDARD, axes, keep_dimensions, label)

    def reduce_product(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The product over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_product", input, _SUMMABLE, axes, keep_dimensions, label)

    def reduce_sum(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The sum over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_sum", input, _SUMMABLE, axes, keep_dimensions, label)

    def reduce_sum_square(
        self, input: MLOperand, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The sum of squares over `axes` (all, by default). `keep_dimensions` leaves them with size 1."""
        return self._reduce("reduce_sum_square", input, _SUMMABLE, axes, keep_dimensions, label)

    def arg_max(
        self,
        input: MLOperand,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: DataTypeLike = "int32",
        label: str = "",
    ) -> MLOperand:
        """The index of the greatest element along `axis`, as int32 or int64."""
        return self._find("arg_max", input, axis, keep_dimensions, output_data_type, label)

    def arg_min(
        self,
        input: MLOperand,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: DataTypeLike = "int32",
        label: str = "",
    ) -> MLOperand:
        """The index of the least element along `axis`, as int32 or int64."""
        return self._find("arg_min", input, axis, keep_dimensions, output_data_type, label)

    def cumulative_sum(
        self, input: MLOperand, axis: int, *, exclusive: bool = False, reversed: bool = False, label: str = ""
    ) -> MLOperand:
        """Running totals along `axis`. `exclusive` leaves each element out of its own; `reversed` runs backward."""
        call = self._call("cumulative_sum", label)
        x = call.operand("input", input, _SUMMABLE, min_rank=1)
        call.axis(axis, x)
        call.flag("exclusive", exclusive)
        call.flag("reversed", reversed)
        return call.result_like(x)

    def _reduce(
        self, op: str, input: MLOperand, types: Types, axes: Sequence[int] | None, keep_dimensions: bool, label: str
    ) -> MLOperand:
        call = self._call(op, label)
        x = call.operand("input", input, types)
        reduced = call.axes("axes", axes, x, range(x.rank))
        return call.result(reduced_shape(x.shape, reduced, call.flag("keep_dimensions", keep_dimensions)), x.data_type)

    def _find(
        self, op: str, input: MLOperand, axis: int, keep_dimensions: bool, output_data_type: DataTypeLike, label: str
    ) -> MLOperand:
        call = self._call(op, label)
        x = call.operand("input", input, min_rank=1)
        shape = reduced_shape(x.shape, [call.axis(axis, x)], call.flag("keep_dimensions", keep_dimensions))
        index_type = call.check_data_type(output_data_type, ("int32", "int64"))
        return call.result(shape, call.keep("output_data_type", index_type))


def reduced_shape(shape: Shape, axes: Sequence[int], keep_dimensions: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep_dimensions or axis not in axes)
