"""Matmuls."""

from collections.abc import Callable

from ....ir.data_types import FLOATS
from ....ops import Builder, MLOperand
from ..node import OnnxNode, Unsupported, lowers
from .elementwise import filled, fused_activation


def swapped(b: Builder, x: MLOperand) -> MLOperand:
    """Each matrix transposed. A vector stays as it is."""
    rank = len(x.shape)
    return b.transpose(x, permutation=[*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else x


def product(
    builder: Builder, a: MLOperand, b: MLOperand, multiply: Callable[[MLOperand, MLOperand], MLOperand] | None = None
) -> MLOperand:
    """NumPy's matmul, where a vector stands for a row on the left and a column on the right."""
    left = builder.reshape(a, [1, *a.shape]) if len(a.shape) == 1 else a
    right = builder.reshape(b, [*b.shape, 1]) if len(b.shape) == 1 else b
    if multiply is not None or a.data_type in FLOATS:
        result = (multiply or builder.matmul)(left, right)
    else:
        terms = builder.reshape(left, [*left.shape, 1]) * builder.reshape(
            right, [*right.shape[:-2], 1, *right.shape[-2:]]
        )
        result = builder.reduce_sum(terms, axes=[len(terms.shape) - 2])
    *batch, rows, columns = result.shape
    shape = (*batch, *[rows] * (len(a.shape) > 1), *[columns] * (len(b.shape) > 1))
    return result if shape == result.shape else builder.reshape(result, shape)


@lowers("MatMul")
def _matmul(n: OnnxNode) -> MLOperand:
    left, right = n.shape(0), n.shape(1)
    if min(len(left), len(right)) > 1 and left[-1] == 0 == right[-2]:  # As in an adapter of rank 0.
        return filled(n, 0, [*n.b._broadcast(left[:-2], right[:-2]), left[-2], right[-1]])
    return product(n.b, n[0], n[1])


@lowers("com.microsoft.FusedMatMul")
def _fused_matmul(n: OnnxNode) -> MLOperand:
    n.refuse(transBatchA=0, transBatchB=0)
    a, b = (
        swapped(n.b, n[index]) if n.attribute(flag, 0) else n[index] for index, flag in enumerate(("transA", "transB"))
    )
    return n.b.linear(product(n.b, a, b), alpha=n.attribute("alpha", 1.0))


@lowers("Gemm")
def _gemm(n: OnnxNode) -> MLOperand:
    return gemm(n, n[0], n[1], n.optional(2))


@lowers("com.microsoft.FusedGemm")
def _fused_gemm(n: OnnxNode) -> MLOperand:
    given = [n.attribute(f"activation_{name}", None) for name in ("alpha", "beta")]
    return fused_activation(n, _gemm(n), [value for value in given if value is not None])


def gemm(n: OnnxNode, a: MLOperand, b: MLOperand, c: MLOperand | None) -> MLOperand:
    alpha, beta = n.attribute("alpha", 1.0), n.attribute("beta", 1.0)
    a_transpose, b_transpose = bool(n.attribute("transA", 0)), bool(n.attribute("transB", 0))
    if a.data_type in FLOATS and len(a.shape) == 2:
        return n.b.gemm(
            a, b, c=c if beta else None, alpha=alpha, beta=beta, a_transpose=a_transpose, b_transpose=b_transpose
        )
    if a.data_type not in FLOATS and not (alpha.is_integer() and beta.is_integer()):
        raise Unsupported("on integers, with a fractional alpha or beta")
    left = swapped(n.b, a) if a_transpose else a
    result = product(n.b, left, swapped(n.b, b) if b_transpose else b)
    scaled = result if alpha == 1 else result * alpha
    return scaled if c is None or not beta else scaled + (c if beta == 1 else c * beta)
