"""The attention and rotary operators that ONNX Runtime's tools write into transformers.

Inside, queries, keys and values are `[batch, heads, length, size]`.
"""

import math

from ....ir import dims
from ....ir.dims import Dim
from ....ops import Builder, MLOperand
from ....passes.legalize.decompositions.elementwise import scalar
from ....passes.legalize.decompositions.movement import dimension, part
from ..node import OnnxNode, Unsupported, lowers
from .elementwise import converted
from .indexing import coordinates, positions_along
from .matrix import swapped
from .quantization import integer_product


def _split_heads(b: Builder, x: MLOperand, heads: int) -> MLOperand:
    batch, length, width = x.shape
    return b.transpose(b.reshape(x, [batch, length, heads, width // heads]), permutation=[0, 2, 1, 3])


def _merge_heads(b: Builder, x: MLOperand) -> MLOperand:
    batch, heads, length, size = x.shape
    return b.reshape(b.transpose(x, permutation=[0, 2, 1, 3]), [batch, length, heads * size])


def _scores(n: OnnxNode, q: MLOperand, k: MLOperand) -> MLOperand:
    # Heads that share keys are stacked along the rows, so the keys are never repeated.
    b, (batch, heads, length, size), shared = n.b, q.shape, k.shape[1]
    scaled = q * (n.attribute("scale", 0.0) or 1 / math.sqrt(dims.number(size)))
    scores = b.reshape(scaled, [batch, shared, heads // shared * length, size]) @ swapped(b, k)
    return b.reshape(scores, [batch, heads, length, k.shape[2]])


def _attended(b: Builder, scores: MLOperand, v: MLOperand) -> MLOperand:
    (batch, heads, length, total), shared = scores.shape, v.shape[1]
    mixed = b.reshape(b.softmax(scores, 3), [batch, shared, heads // shared * length, total]) @ v
    return _merge_heads(b, b.reshape(mixed, [batch, heads, length, v.shape[3]]))


def _visible(n: OnnxNode, mask: MLOperand, batch: Dim, total: Dim) -> MLOperand:
    """A key padding mask in any of its forms, as truth values that broadcast against the scores."""
    b = n.b
    if len(mask.shape) in (2, 3):
        shape = [mask.shape[0], 1, mask.shape[1] if len(mask.shape) == 3 else 1, mask.shape[-1]]
        return b.reshape(b.greater(mask, scalar(b, 0, mask)), shape)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Unsupported(
            f"with a mask of the shape {list(dims.numbers(mask.shape))}, in a batch of {dims.number(batch)}"
        )
    keys = b.cast(b._arange(total), mask.data_type)
    ends, *starts = (b.reshape(bound, [batch, 1, 1, 1]) for bound in b.split(mask, 1 if mask.shape == (batch,) else 2))
    return b.logical_and(b.lesser(keys, ends), b.greater_or_equal(keys, starts[0])) if starts else b.lesser(keys, ends)


def _masked_attention(
    n: OnnxNode, q: MLOperand, k: MLOperand, v: MLOperand, mask: MLOperand | None, bias: MLOperand | None
) -> MLOperand:
    b, scores = n.b, _scores(n, q, k)
    batch, _, length, total = scores.shape
    if bias is not None:
        scores += bias
    if mask is not None:
        filtered = scalar(b, n.attribute("mask_filter_value", -10000.0), scores)
        scores += b.where(_visible(n, mask, batch, total), scalar(b, 0, scores), filtered)
    if n.attribute("unidirectional", 0):
        own = positions_along(b, scores.shape, 2) + dimension(b, total - length, "int64")
        scores = b.where(b.lesser_or_equal(b._arange(total), own), scores, scalar(b, -math.inf, scores))
    return _attended(b, scores, v)


@lowers("com.microsoft.Attention")
def _attention(n: OnnxNode) -> list[MLOperand]:
    n.refuse(do_rotary=0, past_present_share_buffer=0)
    projected = n[0] @ n[1]
    return _self_attention(n, projected + n[2] if n.has(2) else projected, n.optional(3), n.optional(4), n.optional(5))


@lowers("com.microsoft.QAttention")
def _quantized_attention(n: OnnxNode) -> list[MLOperand]:
    n.refuse(do_rotary=0, past_present_share_buffer=0)
    total = integer_product(n, n[0], n[1], n.optional(6), n.optional(7))
    projected = n.b.cast(total, "float32") * converted(n.b, n[3] * n[4], "float32")
    return _self_attention(n, converted(n.b, projected, n[2].data_type) + n[2], n.optional(5), n.optional(8), None)


def _self_attention(
    n: OnnxNode, projected: MLOperand, mask: MLOperand | None, past: MLOperand | None, bias: MLOperand | None
) -> list[MLOperand]:
    b = n.b
    parts = b.split(projected, n.attribute("qkv_hidden_sizes", None) or 3, axis=2)
    q, k, v = (_split_heads(b, x, n.attribute("num_heads")) for x in parts)
    if past is not None:
        k, v = (b.concat([b.reshape(old, past.shape[1:]), new], 2) for old, new in zip(b.split(past, 2), (k, v)))
    y = _masked_attention(n, q, k, v, mask, bias)
    return [y, b.concat([b.reshape(x, [1, *x.shape]) for x in (k, v)], 0)] if n.wants(1) else [y]


@lowers("com.microsoft.MultiHeadAttention")
def _multi_head_attention(n: OnnxNode) -> list[MLOperand]:
    n.refuse_inputs(past_sequence_length=8, cache_indirection=9)
    b, heads = n.b, n.attribute("num_heads")
    given = [n[index] for index in range(3) if n.has(index)]
    if len(given[-1].shape) == 5:  # Packed as [batch, length, heads, 2 or 3, size].
        batch, length, _, count, size = (packed := given.pop()).shape
        given += [b.reshape(x, [batch, length, heads * size]) for x in b.split(packed, dims.number(count), axis=3)]
    if n.has(3):
        widths = [x.shape[2] if len(x.shape) == 3 else heads * x.shape[3] for x in given]
        # Keys and values that come already split into heads have had their bias added.
        given = [x + bias if len(x.shape) == 3 else x for x, bias in zip(given, b.split(n[3], widths))]
    q, k, v = (_split_heads(b, x, heads) if len(x.shape) == 3 else x for x in given)
    if n.optional(6) is not None:
        k, v = b.concat([n[6], k], 2), b.concat([n[7], v], 2)
    return [_masked_attention(n, q, k, v, n.optional(4), n.optional(5)), k, v]


def _rotated(
    b: Builder,
    x: MLOperand,
    positions: MLOperand,
    cos_cache: MLOperand,
    sin_cache: MLOperand,
    interleaved: bool,
    width: Dim = 0,
) -> MLOperand:
    """Turn pairs among the first `width` features, or as many as the caches hold, by their positions' angles."""
    *lead, size = x.shape
    half = width // 2 if width else cos_cache.shape[1]
    pairs, axis = ([half, 2], 4) if interleaved else ([2, half], 3)
    angle_shape = [positions.shape[0], 1, positions.shape[1], *([half, 1] if interleaved else [1, half])]
    cos, sin = (
        b.reshape(part(b, b.gather(cache, positions), 2, 0, half), angle_shape) for cache in (cos_cache, sin_cache)
    )
    first, second = b.split(b.reshape(part(b, x, 3, 0, 2 * half), [*lead, *pairs]), 2, axis=axis)
    turned = b.reshape(b.concat([first * cos - second * sin, second * cos + first * sin], axis), [*lead, 2 * half])
    return turned if 2 * half == size else b.concat([turned, part(b, x, 3, 2 * half, size - 2 * half)], 3)


@lowers("com.microsoft.RotaryEmbedding")
def _rotary_embedding(n: OnnxNode) -> MLOperand:
    n.refuse(is_packed_batching=0, scale=1.0)
    b, x, positions = n.b, n[0], n[1]
    flat = len(x.shape) == 3
    if flat:
        x = _split_heads(b, x, n.attribute("num_heads", 0) or dims.number(x.shape[2] // (2 * n.shape(2)[1])))
    if len(positions.shape) < 2:  # Only the first position is given.
        positions = b.reshape(positions + b._arange(x.shape[2]), [1, x.shape[2]])
    y = _rotated(b, x, positions, n[2], n[3], n.attribute("interleaved", 0), n.attribute("rotary_embedding_dim", 0))
    return _merge_heads(b, y) if flat else y


@lowers("com.microsoft.GroupQueryAttention")
def _group_query_attention(n: OnnxNode) -> list[MLOperand]:
    n.refuse(causal=1, sliding_window_cache=0, k_quant_type="NONE", v_quant_type="NONE")
    n.refuse_inputs(head_sink=11, k_scale=12, v_scale=13, q_norm_weight=14, k_norm_weight=15, query_seqlens=16)
    if n.attribute("smooth_softmax", 0) == 1:
        raise Unsupported("with smooth_softmax")
    b, heads, shared = n.b, n.attribute("num_heads"), n.attribute("kv_num_heads")
    if n.has(1):
        q, k, v = _split_heads(b, n[0], heads), _split_heads(b, n[1], shared), _split_heads(b, n[2], shared)
    else:
        q, k, v = b.split(_split_heads(b, n[0], heads + 2 * shared), [heads, shared, shared], axis=1)
    batch, _, length, _ = q.shape
    # Each sequence's new tokens follow its own past. A prompt, padded on the right or not, starts at 0.
    filled = b.reshape(converted(b, n[5], "int64"), [batch, 1]) + 1
    positions = b.relu(filled - dimension(b, length, "int64")) + b._arange(length)
    if n.attribute("do_rotary", 0):
        angles = n[9] if n.has(9) else positions
        q, k = (_rotated(b, x, angles, n[7], n[8], n.attribute("rotary_interleaved", 0)) for x in (q, k))

    (total,) = n.dims(6)
    rows = k.shape[:3]
    slots = coordinates(
        b, [positions_along(b, rows, 0), positions_along(b, rows, 1), b.reshape(positions, [batch, 1, length])], rows
    )
    k, v = (b.scatter_nd(_cache(n, n.optional(index), new, total), slots, new) for index, new in ((3, k), (4, v)))

    scores = _scores(n, q, k)
    if cap := n.attribute("softcap", 0.0):
        scores = b.tanh(scores / cap) * cap
    if n.has(10):
        scores += n[10]
    keys, own = b._arange(k.shape[2]), b.reshape(positions, [batch, 1, length, 1])
    visible = b.lesser_or_equal(keys, own)
    if (window := n.attribute("local_window_size", -1)) >= 0:
        visible = b.logical_and(visible, b.greater(keys, own - window))
    return [_attended(b, b.where(visible, scores, scalar(b, -math.inf, scores)), v), k, v]


def _cache(n: OnnxNode, past: MLOperand | None, new: MLOperand, total: Dim) -> MLOperand:
    """The past with room for `total` tokens. One that is longer than that is a buffer of fixed size, and stays so."""
    held = 0 if past is None else past.shape[2]
    if past is not None and (held == total or not n.assume_at_most(held + 1, total)):
        return past
    room = n.b.expand(scalar(n.b, 0, new), [*new.shape[:2], total - held, new.shape[3]])
    return room if past is None else n.b.concat([past, room], 2)
