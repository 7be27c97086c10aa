"""Matmuls."""

from ..ir.data_types import FLOATS
from ..ir.dims import Shape
from ..ir.graph import Value
from .base import BuilderBase
from .call import Call
from .operand import MLOperand


class MatrixOps(BuilderBase):
    def matmul(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """The matmul over the last two axes. The axes before them are broadcast."""
        call = self._call("matmul", label)
        left = call.operand("a", a, FLOATS, min_rank=2)
        right = call.operand("b", b, (left.data_type,), min_rank=2)
        return call.result(matmul_shape(call, left, right), left.data_type)

    def gemm(
        self,
        a: MLOperand,
        b: MLOperand,
        *,
        c: MLOperand | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        a_transpose: bool = False,
        b_transpose: bool = False,
        label: str = "",
    ) -> MLOperand:
        """`alpha * a @ b + beta * c` for two matrices, either of them transposed first. `c` is broadcast."""
        call = self._call("gemm", label)
        left = call.operand("a", a, FLOATS, rank=2)
        right = call.operand("b", b, (left.data_type,), rank=2)
        call.finite("alpha", alpha, left)
        call.finite("beta", beta, left)
        rows, left_depth = left.shape[:: -1 if call.flag("a_transpose", a_transpose) else 1]
        right_depth, columns = right.shape[:: -1 if call.flag("b_transpose", b_transpose) else 1]
        if call.differ(left_depth, right_depth):
            call.fail(f"the columns of a {[rows, left_depth]} do not match the rows of b {[right_depth, columns]}")
        if c is not None:
            call.check_broadcasts_to("c", call.operand("c", c, (left.data_type,)).shape, (rows, columns))
        return call.result((rows, columns), left.data_type)


def matmul_shape(call: Call, a: Value, b: Value) -> Shape:
    if call.differ(a.shape[-1], b.shape[-2]):
        call.fail(f"the columns of a {list(a.shape)} do not match the rows of b {list(b.shape)}")
    return (*call.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
