"""Decompositions of the private operators that stand for a transformer's parts.

Positions are int32, because decompositions come after int64 has been narrowed for the runtimes that lack it.
"""

import math
from typing import Any

from ....ir import dims
from ....ir.dims import Dim
from ....ops import Builder, MLOperand
from ...rewriter import Rewriter
from .elementwise import scalar
from .movement import dimension, part
from .movement import positions as counted
from .registry import decomposes


def heads_together(b: Builder, x: MLOperand) -> MLOperand:
    """From `[batch, heads, length, width]` to `[batch, length, heads * width]`."""
    batch, heads, length, width = x.shape
    return b.reshape(b.transpose(x, permutation=[0, 2, 1, 3]), [batch, length, heads * width])


def heads_apart(b: Builder, x: MLOperand, heads: int) -> MLOperand:
    batch, length, width = x.shape
    return b.transpose(b.reshape(x, [batch, length, heads, width // heads]), permutation=[0, 2, 1, 3])


def all_heads_apart(b: Builder, query: MLOperand, key: MLOperand, value: MLOperand, heads: int) -> list[MLOperand]:
    """The operands of `_attention`, whichever form they have."""
    q = heads_apart(b, query, heads)
    if len(key.shape) == 4:
        return [q, key, value]
    return [q, *(heads_apart(b, x, dims.number(key.shape[2] // q.shape[3])) for x in (key, value))]


def _in_parts(b: Builder, x: MLOperand, axis: int, sizes: list[Dim]) -> list[MLOperand]:
    """By slices, because XNNPACK has no split into unequal parts."""
    return [part(b, x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)] if sizes[1:] else [x]


def attend(
    b: Builder,
    query: MLOperand,
    keys: list[MLOperand],
    values: list[MLOperand],
    scale: float,
    mask: MLOperand | None,
    softcap: float = 0.0,
) -> MLOperand:
    """With the heads apart, over keys and values that may come in parts, such as a cache and the new tokens.

    None of them is copied: the parts' scores are joined, and query heads that share a key head become more rows.
    """
    batch, heads, length, width = query.shape
    shared, sizes = keys[0].shape[1], [key.shape[2] for key in keys]
    grouped = [batch, shared, heads // shared * length]
    rows = b.reshape(query if scale == 1 else query * scale, [*grouped, width])
    parts = [b.matmul(rows, b.transpose(key, permutation=[0, 1, 3, 2])) for key in keys]
    scores = b.concat(parts, 3) if len(parts) > 1 else parts[0]
    if softcap:
        scores = b.tanh(scores / softcap) * softcap
    if mask is not None and mask.shape[1:3] != (1, 1):
        scores = b.reshape(scores, [batch, heads, length, sum(sizes)])
    weights = b.reshape(b.softmax(scores if mask is None else scores + mask, 3), [*grouped, sum(sizes)])
    first, *rest = map(b.matmul, _in_parts(b, weights, 3, sizes), values)
    return b.reshape(sum(rest, first), [batch, heads, length, values[0].shape[3]])


def causal_mask(
    b: Builder,
    own: MLOperand,
    count: Dim,
    mask: MLOperand | None,
    type: str,
    window: int | None = None,
    hiding: float = -math.inf,
) -> MLOperand:
    """`mask`, with `hiding` for each of `count` keys that lies after a query or before its window.

    `own` has the queries' positions, as `[batch or 1, length]`.
    """
    keys, own = counted(b, count), b.reshape(own, [own.shape[0], 1, own.shape[1], 1])
    visible = b.lesser_or_equal(keys, own)
    if window is not None:
        visible = b.logical_and(visible, b.greater(keys, own - window))
    return b.where(visible, b.constant(0, type) if mask is None else mask, b.constant(hiding, type))


def counting_from(b: Builder, start: Dim, count: Dim) -> MLOperand:
    """The positions of one sequence's tokens."""
    return b.reshape(counted(b, count) + dimension(b, start, "int32"), [1, count])


def new_positions(b: Builder, last_positions: MLOperand, length: Dim) -> MLOperand:
    """Those of the tokens that `_cached_attention` adds, as `[batch, length]`."""
    last = b.reshape(last_positions, [last_positions.shape[0], 1])
    return b.max(last - dimension(b, length - 1, "int32"), scalar(b, 0, last)) + counted(b, length)


def unpacked(
    b: Builder, query: MLOperand, key: MLOperand | None, value: MLOperand | None, heads: int, key_heads: int
) -> list[MLOperand]:
    """The query, key and value of `_cached_attention`, with their heads apart."""
    if key is None or value is None:
        width = query.shape[2] // (heads + 2 * key_heads)
        query, key, value = _in_parts(b, query, 2, [heads * width, key_heads * width, key_heads * width])
    return all_heads_apart(b, query, key, value, heads)


@decomposes("_attention")
def _causal_as_mask(
    b: Rewriter, query: MLOperand, key: MLOperand, causal: bool, mask: MLOperand | None = None, **others: Any
) -> MLOperand | None:
    if not causal:
        return None
    length, count = query.shape[1], key.shape[-2]
    if length != 1:  # A lone query sees every key.
        mask = causal_mask(b, counting_from(b, count - length, length), count, mask, query.data_type)
    return b._attention(query, key, mask=mask, **others)


@decomposes("_attention")
def _attention(
    b: Rewriter,
    query: MLOperand,
    key: MLOperand,
    value: MLOperand,
    heads: int,
    scale: float,
    causal: bool,
    softcap: float,
    mask: MLOperand | None = None,
) -> MLOperand | None:
    if causal:
        return None
    q, k, v = all_heads_apart(b, query, key, value, heads)
    return heads_together(b, attend(b, q, [k], [v], scale, mask, softcap))


@decomposes("_cached_attention")
def _cached_attention(
    b: Rewriter,
    query: MLOperand,
    last_positions: MLOperand,
    heads: int,
    key_heads: int,
    scale: float,
    capacity: Dim,
    window: int | None,
    softcap: float,
    key: MLOperand | None = None,
    value: MLOperand | None = None,
    past_key: MLOperand | None = None,
    past_value: MLOperand | None = None,
    cos: MLOperand | None = None,
    sin: MLOperand | None = None,
    mask: MLOperand | None = None,
    interleaved: bool = False,
) -> list[MLOperand]:
    q, k, v = unpacked(b, query, key, value, heads, key_heads)
    batch, _, length, width = k.shape
    positions = new_positions(b, last_positions, length)
    if cos is not None and sin is not None:
        q, k = (b._rotary(x, positions, cos, sin, interleaved) for x in (q, k))
    # With the cache as a matrix, these are the rows of the new tokens.
    lines = batch * key_heads
    starts = b.reshape(counted(b, lines) * dimension(b, capacity, "int32"), [batch, key_heads, 1])
    rows = b.reshape(starts + b.reshape(positions, [batch, 1, length]), [lines * length, 1])

    def present(past: MLOperand | None, new: MLOperand) -> MLOperand:
        held = 0 if past is None else past.shape[2]
        parts = [] if past is None else [b.reshape(past, [batch, key_heads, held, width])]
        if held != capacity:
            parts.append(b.expand(scalar(b, 0, new), [batch, key_heads, capacity - held, width]))
        matrix = b.reshape(b.concat(parts, 2), [lines * capacity, width])
        written = b.scatter_nd(matrix, rows, b.reshape(new, [lines * length, width]))
        return b.reshape(written, [batch, key_heads, capacity, width])

    k, v = present(past_key, k), present(past_value, v)
    mask = causal_mask(b, positions, capacity, mask, query.data_type, window)
    return [b._attention(heads_together(b, q), k, v, heads, scale, mask, softcap=softcap), k, v]


@decomposes("_gelu_tanh")
def _gelu_tanh(b: Rewriter, input: MLOperand) -> MLOperand:
    return input * 0.5 * (b.tanh((input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)) + 1)


@decomposes("_rms_norm")
def _rms_norm(b: Rewriter, input: MLOperand, scale: MLOperand, epsilon: float) -> MLOperand:
    mean = b.reduce_mean(input * input, axes=[len(input.shape) - 1], keep_dimensions=True)
    return input / b.sqrt(mean + epsilon) * scale


@decomposes("_rotary")
def rotated(
    b: Builder, input: MLOperand, positions: MLOperand, cos: MLOperand, sin: MLOperand, interleaved: bool
) -> MLOperand:
    """What is made from the angles alone is the same in every layer, and so is computed once."""
    (batch, heads, length, width), pairs = input.shape, dims.number(cos.shape[1])
    axis, half = (4, [pairs, 1]) if interleaved else (3, [pairs])
    c, s = (b.reshape(b.gather(table, positions), [batch, 1, length, *half]) for table in (cos, sin))
    x = input if width == 2 * pairs else part(b, input, 3, 0, 2 * pairs)
    x = b.reshape(x, [batch, heads, length, pairs, 2]) if interleaved else x
    first, second = b.split(x, 2, axis=axis)
    turned = x * b.concat([c, c], axis) + b.concat([second, first], axis) * b.concat([-s, s], axis)
    turned = b.reshape(turned, [batch, heads, length, 2 * pairs])
    return turned if width == 2 * pairs else b.concat([turned, part(b, input, 3, 2 * pairs, width - 2 * pairs)], 3)
