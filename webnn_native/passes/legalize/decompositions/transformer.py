"""Decompositions of the private operators that stand for a transformer's parts."""

import math

from ....ir import dims
from ....ops import Builder, MLOperand
from ...rewriter import Rewriter
from .registry import decomposes


def heads_together(b: Builder, x: MLOperand) -> MLOperand:
    """From `[batch, heads, length, width]` to `[batch, length, heads * width]`."""
    batch, heads, length, width = x.shape
    return b.reshape(b.transpose(x, permutation=[0, 2, 1, 3]), [batch, length, heads * width])


def heads_apart(b: Builder, x: MLOperand, heads: int) -> MLOperand:
    batch, length, width = x.shape
    return b.transpose(b.reshape(x, [batch, length, heads, width // heads]), permutation=[0, 2, 1, 3])


def attend(
    b: Builder, query: MLOperand, key: MLOperand, value: MLOperand, scale: float, mask: MLOperand | None
) -> MLOperand:
    """With the heads apart. Query heads that share a key head become more rows of one product, so nothing is copied."""
    batch, heads, length, width = query.shape
    shared, positions = key.shape[1:3]
    grouped = [batch, shared, heads // shared * length]
    rows = b.reshape(query if scale == 1 else query * scale, [*grouped, width])
    scores = b.matmul(rows, b.transpose(key, permutation=[0, 1, 3, 2]))
    if mask is not None and mask.shape[1:3] != (1, 1):
        scores = b.reshape(scores, [batch, heads, length, positions])
    weights = b.softmax(scores if mask is None else scores + mask, 3)
    result = b.matmul(b.reshape(weights, [*grouped, positions]), value)
    return b.reshape(result, [batch, heads, length, value.shape[3]])


@decomposes("_attention")
def _attention(
    b: Rewriter,
    query: MLOperand,
    key: MLOperand,
    value: MLOperand,
    heads: int,
    scale: float,
    mask: MLOperand | None = None,
) -> MLOperand:
    q, k, v = (x if len(x.shape) == 4 else heads_apart(b, x, heads) for x in (query, key, value))
    return heads_together(b, attend(b, q, k, v, scale, mask))


@decomposes("_gelu_tanh")
def _gelu_tanh(b: Rewriter, input: MLOperand) -> MLOperand:
    return input * 0.5 * (b.tanh((input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)) + 1)


@decomposes("_rms_norm")
def _rms_norm(b: Rewriter, input: MLOperand, scale: MLOperand, epsilon: float) -> MLOperand:
    mean = b.reduce_mean(input * input, axes=[len(input.shape) - 1], keep_dimensions=True)
    return input / b.sqrt(mean + epsilon) * scale


@decomposes("_rotary")
def _rotary(b: Rewriter, input: MLOperand, positions: MLOperand, cos: MLOperand, sin: MLOperand) -> MLOperand:
    batch, _, length, width = input.shape
    c, s = (b.reshape(b.gather(table, positions), [batch, 1, length, dims.number(width) // 2]) for table in (cos, sin))
    first, second = b.split(input, 2, axis=3)
    return b.concat([first * c - second * s, second * c + first * s], 3)
