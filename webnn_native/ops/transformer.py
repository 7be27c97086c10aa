"""Private operators for the parts of a transformer, which keep a runtime's fused kernels reachable."""

from ..ir import dims
from ..ir.conditions import Condition
from ..ir.data_types import FLOATS
from ..ir.dims import Dim
from ..ir.graph import Node, Value
from .base import BuilderBase
from .call import Call
from .operand import MLOperand


class TransformerOps(BuilderBase):
    def _gelu_tanh(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """GELU as GPT-2 approximates it, with `tanh`."""
        return self._unary("_gelu_tanh", input, label, FLOATS)

    def _rms_norm(self, input: MLOperand, scale: MLOperand, epsilon: float, *, label: str = "") -> MLOperand:
        """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis."""
        call = self._call("_rms_norm", label)
        x = call.operand("input", input, FLOATS, min_rank=1)
        call.operand("scale", scale, (x.data_type,), shape=x.shape[-1:])
        call.keep("epsilon", epsilon)
        return call.result_like(x)

    def _rotary(
        self,
        input: MLOperand,
        positions: MLOperand,
        cos: MLOperand,
        sin: MLOperand,
        interleaved: bool = False,
        *,
        label: str = "",
    ) -> MLOperand:
        """Rotary position embedding of `[batch, heads, length, width]`.

        `positions` is `[batch, length]`, and picks rows of the tables. These have a column for each pair of elements
        that turns, and the elements after those stay. A pair is two neighbours, or else one element from each half.
        """
        call = self._call("_rotary", label)
        x = call.operand("input", input, FLOATS, rank=4)
        call.operand("positions", positions, ("int32", "int64"), shape=(x.shape[0], x.shape[2]))
        _check_rotary(call, x.data_type, x.shape[3], cos, sin, interleaved)
        return call.result_like(x)

    def _attention(
        self,
        query: MLOperand,
        key: MLOperand,
        value: MLOperand,
        heads: int,
        scale: float,
        mask: MLOperand | None = None,
        causal: bool = False,
        softcap: float = 0.0,
        *,
        label: str = "",
    ) -> MLOperand:
        """`softmax(query @ key.T * scale + mask) @ value` for each head.

        The query and the result are `[batch, length, heads * width]`. The key and the value are both like that, or
        both `[batch, heads, positions, width]`. They may have fewer heads, each of which serves several of the query's
        in a row. The mask has rank 4, and broadcasts to `[batch, heads, length, positions]`.

        If `causal`, the queries are the last positions, and none sees a later one. A `softcap` bounds the scores with
        `tanh`, before the mask is added.
        """
        call = self._call("_attention", label)
        q = call.operand("query", query, FLOATS, rank=3)
        k = call.operand("key", key, (q.data_type,), min_rank=3)
        v = call.operand("value", value, (q.data_type,), shape=(*k.shape[:-1], value.shape[-1]))
        width = _head_width(call, q, heads)
        shared = dims.number(k.shape[1] if k.rank == 4 else k.shape[2] // width)
        wanted = (q.shape[0], shared, k.shape[2], width) if k.rank == 4 else (q.shape[0], k.shape[1], shared * width)
        if not shared or heads % shared or call.shapes_differ(k.shape, wanted):
            call.fail(f"a key of the shape {list(k.shape)} does not fit {heads} heads in {list(q.shape)}")
        _check_scores(call, q, heads, k.shape[-2], scale, mask, softcap)
        call.keep("causal", causal)
        value_width = v.shape[3] if v.rank == 4 else _head_width(call, v, shared)
        return call.result((*q.shape[:2], heads * value_width), q.data_type)

    def _cached_attention(
        self,
        query: MLOperand,
        last_positions: MLOperand,
        heads: int,
        key_heads: int,
        scale: float,
        capacity: Dim,
        key: MLOperand | None = None,
        value: MLOperand | None = None,
        past_key: MLOperand | None = None,
        past_value: MLOperand | None = None,
        cos: MLOperand | None = None,
        sin: MLOperand | None = None,
        mask: MLOperand | None = None,
        interleaved: bool = False,
        window: int | None = None,
        softcap: float = 0.0,
        *,
        label: str = "",
    ) -> list[MLOperand]:
        """Causal `_attention` that adds its keys and values to a KV cache: the result, and the cache's two parts.

        The query, key and value are `[batch, length, heads * width]`, or else all lie side by side in the query. The
        cache is `[batch, key_heads, capacity, width]`. A shorter past, which may be empty, is padded to it with zeros.

        Each sequence's new tokens end at its entry of `last_positions`, or start at 0 if they would not fit before it.
        The tables turn the query and the key, as in `_rotary`. A query sees at most `window` keys, its own included.
        """
        call = self._call("_cached_attention", label)
        q = call.operand("query", query, FLOATS, rank=3)
        batch, length, _ = q.shape
        call.operand("last_positions", last_positions, ("int32",), shape=(batch,))
        if heads % call.keep("key_heads", key_heads):
            call.fail(f"{key_heads} key heads cannot be shared evenly by {heads} heads")
        width = _head_width(call, q, heads + 2 * key_heads if key is None else heads)
        for role, new in (("key", key), ("value", value)) if key is not None else ():
            call.operand(role, new, (q.data_type,), shape=(batch, length, key_heads * width))
        if past_key is not None:
            held = call.operand("past_key", past_key, (q.data_type,), rank=4).shape[2]
            wanted = (batch, key_heads, held, width)
            call.operand("past_value", past_value, (q.data_type,), shape=wanted)
            if call.shapes_differ(past_key.shape, wanted) or call.exceeds(held, capacity):
                call.fail(
                    f"past_key must have the shape {list(wanted)}, and fit in {capacity}; got {list(past_key.shape)}"
                )
        if call.exceeds(length, call.keep("capacity", capacity)):
            call.fail(f"{length} tokens do not fit in a cache of {capacity}")
        if cos is not None:
            _check_rotary(call, q.data_type, width, cos, sin, interleaved)
        _check_scores(call, q, heads, capacity, scale, mask, softcap)
        call.keep("window", window)
        cache = (batch, key_heads, capacity, width)
        return call.results([(batch, length, heads * width), cache, cache], q.data_type)


def key_heads(attention: Node) -> int:
    """How many heads the key of an `_attention` has."""
    query, key = attention.inputs[:2]
    return dims.number(key.shape[1] if key.rank == 4 else key.shape[2] * attention.options["heads"] // query.shape[2])


def _head_width(call: Call, x: Value, heads: int) -> Dim:
    if call.differ(x.shape[2] % heads, 0):
        call.fail(f"a width of {x.shape[2]} cannot be divided among {heads} heads")
    return x.shape[2] // heads


def _check_rotary(call: Call, type: str, width: Dim, cos: MLOperand, sin: object, interleaved: bool) -> None:
    table = call.operand("cos", cos, (type,), rank=2)
    call.operand("sin", sin, (type,), shape=table.shape)
    if call.exceeds(2 * table.shape[1], width):
        call.fail(f"the tables turn {table.shape[1]} pairs, but a head has {width} elements")
    call.keep("interleaved", bool(interleaved))


def _check_scores(
    call: Call, query: Value, heads: int, positions: Dim, scale: float, mask: MLOperand | None, softcap: float
) -> None:
    call.keep("heads", heads)
    call.keep("scale", scale)
    call.keep("softcap", softcap)
    if mask is not None:
        scores = (query.shape[0], heads, query.shape[1], positions)
        sizes = call.operand("mask", mask, (query.data_type,), rank=4).shape
        if any(size != 1 and call.violates(Condition(size, "to be 1 or", full)) for size, full in zip(sizes, scores)):
            call.fail(f"mask must broadcast to {list(scores)}; got {list(sizes)}")
