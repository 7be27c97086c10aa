"""The attention and rotary operators that ONNX Runtime's tools write into transformers.

Each attribute and input is honoured or refused. Where the operators' text is silent, they follow its CPU kernels.
"""

import math

import numpy as np

from ....ir import dims
from ....ir.data_types import FLOATS
from ....ir.dims import Dim
from ....ops import MLOperand
from ....passes.legalize.decompositions.elementwise import scalar
from ....passes.legalize.decompositions.movement import dimension, part
from ....passes.legalize.decompositions.transformer import (
    causal_mask,
    counting_from,
    heads_apart,
    heads_together,
    unpacked,
)
from ..node import Invalid, OnnxNode, Unsupported, lowers
from ..tensors import Tensor
from .elementwise import converted
from .quantization import integer_matmul

_SHARED_ATTRIBUTES = "num_heads scale mask_filter_value unidirectional"
_SELF_ATTENTION_ATTRIBUTES = f"{_SHARED_ATTRIBUTES} do_rotary past_present_share_buffer"


def _refuse_unknown(n: OnnxNode, input_count: int, attributes: str) -> None:
    """These operators gain attributes and inputs from one release of ONNX Runtime to the next, with no new version."""
    if unknown := sorted(n._attributes.keys() - set(attributes.split())):
        raise Unsupported(f"with the attribute {unknown[0]}")
    n.refuse_inputs(**{str(index): index for index in range(input_count, len(n.inputs))})


def _heads(n: OnnxNode, attribute: str = "num_heads") -> int:
    if (heads := n.attribute(attribute)) < 1:
        raise Invalid(f"{attribute} must be positive; got {heads}")
    return heads


def _scale(n: OnnxNode, width: Dim) -> float:
    return n.attribute("scale", 0.0) or 1 / math.sqrt(dims.number(width))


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


def _lowest(x: MLOperand) -> float:
    return float(np.finfo(x.data_type).min)


def with_lowest_as_hidden(n: OnnxNode) -> list[Tensor | None]:
    """The inputs of ONNX's own Attention. To its kernel, the lowest float in a mask hides as minus infinity does.

    So a query from which it hides every key gives zeros. If the scores are an output, the mask stays as it shows there.
    """
    inputs = list(n.inputs)
    if n.has(3) and n.tensor(3).type in FLOATS and not n.tensor(3).is_empty and not n.wants(3):
        b, mask = n.b, n[3]
        mask = b.where(b.equal(mask, scalar(b, _lowest(mask), mask)), scalar(b, -math.inf, mask), mask)
        inputs[3] = Tensor(mask.data_type, mask.shape, operand=mask)
    return inputs


def _attended(
    n: OnnxNode, q: MLOperand, k: MLOperand, v: MLOperand, past: Dim, padding: MLOperand | None, mask: MLOperand | None
) -> MLOperand:
    """`past` of the keys come from a cache."""
    b, heads, (batch, length, width), total = n.b, _heads(n), q.shape, k.shape[-2]
    lowest, filtered = _lowest(q), n.attribute("mask_filter_value", -10000.0)
    hidden = None
    if padding is not None:
        low = scalar(b, max(filtered, lowest) if math.isfinite(filtered) else filtered, q)
        hidden = b.where(_visible(n, padding, batch, total), scalar(b, 0, q), low)
    causal = n.attribute("unidirectional", 0) == 1
    # The kernel gives later keys the lowest float, so a query whose own keys are all as low attends to those too.
    may_tie = q.data_type == "float32" and (mask is not None or (padding is not None and filtered <= lowest))
    if causal and (may_tie or total != past + length):
        own = counting_from(b, past, length)
        if total != past + length:
            # The kernel lines the first query up with the first new key, and hides nothing from the last query.
            is_last = b.equal(own, dimension(b, past + length - 1, "int32"))
            own = b.where(is_last, dimension(b, total, "int32"), own)
        hidden = causal_mask(b, own, total, hidden, q.data_type, hiding=lowest if may_tie else -math.inf)
        causal = False
    if hidden is not None:
        mask = hidden if mask is None else mask + hidden
    return b._attention(q, k, v, heads, _scale(n, width // heads), mask, causal)


@lowers("com.microsoft.Attention")
def _attention(n: OnnxNode) -> list[MLOperand]:
    _refuse_unknown(n, 7, f"{_SELF_ATTENTION_ATTRIBUTES} qkv_hidden_sizes rotary_embedding_dim")
    projected = n[0] @ n[1]
    return _self_attention(n, projected + n[2] if n.has(2) else projected, n.optional(3), n.optional(4), n.optional(5))


@lowers("com.microsoft.QAttention")
def _quantized_attention(n: OnnxNode) -> list[MLOperand]:
    _refuse_unknown(n, 9, _SELF_ATTENTION_ATTRIBUTES)
    total = integer_matmul(n, n[0], n[1], n.optional(6), n.optional(7))
    projected = n.b.cast(total, "float32") * converted(n.b, n[3] * n[4], "float32")
    return _self_attention(n, converted(n.b, projected, n[2].data_type) + n[2], n.optional(5), n.optional(8), None)


def _self_attention(
    n: OnnxNode, projected: MLOperand, mask: MLOperand | None, past: MLOperand | None, bias: MLOperand | None
) -> list[MLOperand]:
    n.refuse(do_rotary=0, past_present_share_buffer=0)
    b = n.b
    q, k, v = b.split(projected, n.attribute("qkv_hidden_sizes", None) or 3, axis=2)
    if past is None and not n.wants(1):
        return [_attended(n, q, k, v, 0, mask, bias)]
    k, v = (heads_apart(b, x, _heads(n)) for x in (k, v))
    if past is not None:
        k, v = (b.concat([b.reshape(old, past.shape[1:]), new], 2) for old, new in zip(b.split(past, 2), (k, v)))
    y = _attended(n, q, k, v, k.shape[2] - q.shape[1], mask, bias)
    return [y, b.concat([b.reshape(x, [1, *x.shape]) for x in (k, v)], 0)] if n.wants(1) else [y]


@lowers("com.microsoft.MultiHeadAttention")
def _multi_head_attention(n: OnnxNode) -> list[MLOperand]:
    n.refuse_inputs(past_sequence_length=8, cache_indirection=9)
    _refuse_unknown(n, 8, _SHARED_ATTRIBUTES)
    b, heads = n.b, _heads(n)
    given = [n[index] for index in range(3) if n.has(index)]
    if len(given[-1].shape) == 5:  # Packed as [batch, length, heads, 2 or 3, size].
        batch, length, _, count, size = (packed := given.pop()).shape
        given += [b.reshape(x, [batch, length, heads * size]) for x in b.split(packed, dims.number(count), axis=3)]
    if n.has(3):
        widths = [x.shape[2] if len(x.shape) == 3 else heads * x.shape[3] for x in given]
        # Keys and values that come already split into heads have had their bias added.
        given = [x + bias if len(x.shape) == 3 else x for x, bias in zip(given, b.split(n[3], widths))]
    q, k, v = given
    if n.optional(6) is None and not (n.wants(1) or n.wants(2)):
        return [_attended(n, q, k, v, 0, n.optional(4), n.optional(5))]
    k, v = (heads_apart(b, x, heads) if len(x.shape) == 3 else x for x in (k, v))
    if n.optional(6) is not None:
        k, v = b.concat([n[6], k], 2), b.concat([n[7], v], 2)
    return [_attended(n, q, k, v, n.shape(6)[2] if n.has(6) else 0, n.optional(4), n.optional(5)), k, v]


@lowers("com.microsoft.RotaryEmbedding")
def _rotary_embedding(n: OnnxNode) -> MLOperand:
    _refuse_unknown(n, 4, "num_heads interleaved rotary_embedding_dim is_packed_batching scale")
    n.refuse(is_packed_batching=0, scale=1.0)
    b, x, positions, tables = n.b, n[0], converted(n.b, n[1], "int64"), (n[2], n[3])
    flat = len(x.shape) == 3
    if flat:
        x = heads_apart(b, x, n.attribute("num_heads", 0) or dims.number(x.shape[2] // (2 * n.shape(2)[1])))
    batch, _, length, _ = x.shape
    if len(positions.shape) < 2:  # Only the first position is given.
        positions = positions + b._arange(length)
    pairs = n.attribute("rotary_embedding_dim", 0) // 2 or n.shape(2)[1]
    cos, sin = (table if table.shape[1] == pairs else part(b, table, 1, 0, pairs) for table in tables)
    y = b._rotary(x, b.expand(positions, [batch, length]), cos, sin, n.attribute("interleaved", 0) == 1)
    return heads_together(b, y) if flat else y


@lowers("com.microsoft.GroupQueryAttention")
def _group_query_attention(n: OnnxNode) -> list[MLOperand]:
    _refuse_other_group_query_attention(n)
    b, heads, shared = n.b, _heads(n), _heads(n, "kv_num_heads")
    query, (key, value) = n[0], (n[1], n[2]) if n.has(1) else (None, None)
    batch, length, width = *query.shape[:2], query.shape[2] // (heads if n.has(1) else heads + 2 * shared)
    last_positions = converted(b, n[5], "int32")
    if last_positions.shape != (batch,):
        last_positions = b.reshape(last_positions, [batch])
    (total,) = n.dims(6)
    # A past that is longer than the total is a buffer of fixed size, and stays so.
    held = n.shape(3)[2] if n.has(3) else 0
    capacity = total if held != total and n.assume_at_most(held + 1, total) else held
    if not (isinstance(batch, int) and isinstance(length, int)):
        # ONNX Runtime's kernel refuses a batch of several tokens after a past. Such sizes get a build of their own.
        n.assume_at_most((batch - 1) * (length - 1) * (total - length), 0)

    cos, sin = (n[7], n[8]) if n.attribute("do_rotary", 0) == 1 else (None, None)
    interleaved = n.attribute("rotary_interleaved", 0) == 1
    if n.has(14) or (cos is not None and n.has(9)):
        q, k, v = unpacked(b, query, key, value, heads, shared)
        if n.has(14):
            epsilon = n.attribute("qk_norm_epsilon", 1e-6)
            q = b._rms_norm(q, n[14], n.attribute("q_norm_epsilon", epsilon))
            k = b._rms_norm(k, n[15], n.attribute("k_norm_epsilon", epsilon))
        if cos is not None and sin is not None and n.has(9):
            positions = _given_positions(n, batch, length, total)
            q, k = (b._rotary(x, positions, cos, sin, interleaved) for x in (q, k))
            cos = sin = None
        query, key, value = (heads_together(b, x) for x in (q, k, v))
    mask = n.optional(10)
    if mask is not None and mask.shape[3] != capacity:  # It covers the tokens, and not the whole buffer.
        mask = b.concat([mask, b.expand(scalar(b, 0, mask), [*mask.shape[:3], capacity - mask.shape[3]])], 3)
    window = n.attribute("local_window_size", -1)
    return b._cached_attention(
        *(query, last_positions, heads, shared, _scale(n, width), capacity, key, value, n.optional(3), n.optional(4)),
        *(cos, sin, mask, interleaved, window if window > 0 else None, max(n.attribute("softcap", 0.0), 0.0)),
    )


def _refuse_other_group_query_attention(n: OnnxNode) -> None:
    defaults = {"causal": 1, "sliding_window_cache": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}
    n.refuse(**defaults, kv_cache_bit_width=0)
    n.refuse_inputs(head_sink=11, k_scale=12, v_scale=13, query_seqlens=16)
    honoured = "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved qk_output"
    norms = "qk_norm_epsilon q_norm_epsilon k_norm_epsilon"
    _refuse_unknown(n, 16, " ".join([*defaults, "kv_cache_bit_width smooth_softmax", honoured, norms]))
    for name, refused in (("smooth_softmax", 1), ("local_window_size", 0)):
        if n.attribute(name, None) == refused:
            raise Unsupported(f"with {name}={refused}")
    if n.has(1) and dims.differ(n.shape(1)[1], n.shape(0)[1]):
        raise Unsupported("with more or fewer new keys than queries")


def _given_positions(n: OnnxNode, batch: Dim, length: Dim, total: Dim) -> MLOperand:
    """In a first prompt, every sequence counts on from the very first position."""
    b, given = n.b, converted(n.b, n[9], "int64")
    counted = b.slice(given, [0, 0], [1, 1]) + b._arange(length)
    is_first = b.equal(dimension(b, total, "int64"), dimension(b, length, "int64"))
    return b.expand(b.where(is_first, counted, part(b, given, 1, 0, length)), [batch, length])
