"""Attention, norms and rotary embedding, as the composite operators for which Apple's compiler has fused kernels.

The names of each, of its operands and of its attributes are those that `coreai-torch` writes.
"""

from collections.abc import Sequence

import numpy as np

from ...ir import dims
from ...ir.data_types import STORAGE
from ...ir.graph import Value
from ...ir.weights import Weight
from .emitter import Emitter, Lowering, unsigned
from .library import Tensor, ai


def _in_float32(x: Tensor) -> Tensor:
    """The squares of float16 values overflow."""
    return x if x.type.dtype == ai.float32 else ai.cast(x, ai.float32)


def _like(x: Tensor, other: Tensor) -> Tensor:
    return x if x.type.dtype == other.type.dtype else ai.cast(x, other.type.dtype)


def _over_deviation(e: Emitter, x: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    return ai.broadcasting_mul(x, ai.rsqrt(ai.broadcasting_add(variance, e.constant(epsilon, "float32"))))


def _over_root_mean_square(e: Emitter, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return _over_deviation(e, x, ai.reduce_mean(ai.broadcasting_mul(x, x), list(axes)), epsilon)


def _or_filled(given: Value | None, number: float, shape: Sequence[dims.Dim], data_type: str) -> Value:
    return given or Value.of(Weight.copying(np.full(dims.numbers(shape), number, STORAGE[data_type]), data_type))


def _normalization(e: Emitter, axes: Sequence[int], epsilon: float, input: Value, gamma: Value, beta: Value) -> Tensor:
    x = _in_float32(e[input])
    y = _over_root_mean_square(e, ai.broadcasting_sub(x, ai.reduce_mean(x, list(axes))), axes, epsilon)
    return ai.broadcasting_add(ai.broadcasting_mul(_like(y, e[input]), e[gamma]), e[beta])


def _layer_normalization(
    e: Emitter, input: Value, axes: Sequence[int], epsilon: float, scale: Value | None = None, bias: Value | None = None
) -> Tensor:
    shape = input.shape[axes[0] :]
    return e.composite(
        "layer_norm",
        {"axes": tuple(axes), "eps": float(epsilon)},
        lambda e, **operands: _normalization(e, axes, epsilon, **operands),
        input=input,
        gamma=_or_filled(scale, 1, shape, input.data_type),
        beta=_or_filled(bias, 0, shape, input.data_type),
    )


def _instance_normalization(
    e: Emitter, input: Value, layout: str, epsilon: float, scale: Value | None = None, bias: Value | None = None
) -> Tensor:
    def by_channel(given: Value | None, number: float) -> Value:
        shape = [input.shape[1], 1, 1]
        return e.value(e.reshape(e[_or_filled(given, number, shape, input.data_type)], shape), shape, input.data_type)

    return e.composite(
        "instance_norm",
        {"eps": float(epsilon)},
        lambda e, **operands: _normalization(e, [2, 3], epsilon, **operands),
        input=input,
        gamma=by_channel(scale, 1),
        beta=by_channel(bias, 0),
    )


def _batch_normalization(
    e: Emitter,
    input: Value,
    mean: Value,
    variance: Value,
    axis: int,
    epsilon: float,
    scale: Value | None = None,
    bias: Value | None = None,
) -> Tensor:
    def body(e: Emitter, input: Value, **parameters: Value) -> Tensor:
        shape = [1, input.shape[1], *[1] * (input.rank - 2)]
        gamma, beta, mean, variance = (_in_float32(e.reshape(e[value], shape)) for value in parameters.values())
        y = _over_deviation(e, ai.broadcasting_sub(_in_float32(e[input]), mean), variance, epsilon)
        return _like(ai.broadcasting_add(ai.broadcasting_mul(y, gamma), beta), e[input])

    gamma, beta = (_or_filled(given, n, mean.shape, input.data_type) for given, n in ((scale, 1), (bias, 0)))
    operands = {"input": input, "gamma": gamma, "beta": beta, "mean": mean, "variance": variance}
    return e.composite("batch_norm", {"eps": float(epsilon)}, body, **operands)


def _rms_norm(e: Emitter, input: Value, scale: Value, epsilon: float) -> Tensor:
    def body(e: Emitter, input: Value, scale: Value) -> Tensor:
        y = _over_root_mean_square(e, _in_float32(e[input]), [input.rank - 1], epsilon)
        return ai.broadcasting_mul(_like(y, e[input]), e[scale])

    return e.composite("rms_norm", {"axes": -1, "eps": float(epsilon)}, body, input=input, scale=scale)


def _rotary(e: Emitter, input: Value, positions: Value, cos: Value, sin: Value, interleaved: bool) -> Tensor:
    (batch, _, length, width), (rows, pairs) = input.shape, cos.shape

    def looked_up(table: Value) -> Value:
        lowest, highest = (e.constant(0, positions.data_type), ai.cast(e.sizes([rows - 1]), e[positions].type.dtype))
        inside = ai.cast(ai.broadcasting_minimum(ai.broadcasting_maximum(e[positions], lowest), highest), ai.int32)
        found = ai.gather_nd(e[table], e.reshape(inside, [batch, 1, length, 1]))
        return e.value(found, [batch, 1, length, pairs], table.data_type)

    def body(e: Emitter, input: Value, cos: Value, sin: Value) -> Tensor:
        cuts = [(0, 2 * pairs, 2), (1, 2 * pairs, 2)] if interleaved else [(0, pairs, 1), (pairs, 2 * pairs, 1)]
        real, imaginary = (e.part(e[input], input.shape, 3, *cut) for cut in cuts)
        parts = [
            ai.broadcasting_sub(ai.broadcasting_mul(real, e[cos]), ai.broadcasting_mul(imaginary, e[sin])),
            ai.broadcasting_add(ai.broadcasting_mul(real, e[sin]), ai.broadcasting_mul(imaginary, e[cos])),
        ]
        if interleaved:
            parts = [e.reshape(ai.concat(4, [ai.expand_dims(x, [4]) for x in parts]), [*input.shape[:3], 2 * pairs])]
        if width != 2 * pairs:
            parts.append(e.part(e[input], input.shape, 3, 2 * pairs, width))
        return ai.concat(3, parts) if len(parts) > 1 else parts[0]

    # With `cos` and `sin` given, `scale` and `base` are not read.
    attributes = {"scale": 1.0, "base": 1e4, "dims": dims.number(2 * pairs), "interleaved": interleaved}
    angles = {
        role: e.once((table, positions), lambda table=table: looked_up(table))  # type: ignore[misc]
        for role, table in (("cos", cos), ("sin", sin))
    }
    return e.composite("rope", attributes, body, input=input, **angles)


def _attention(
    e: Emitter,
    query: Value,
    key: Value,
    value: Value,
    heads: int,
    scale: float,
    causal: bool,
    softcap: float,
    mask: Value | None = None,
) -> Tensor:
    (batch, length, _), width = query.shape, query.shape[2] // heads
    shared = key.shape[1] if key.rank == 4 else key.shape[2] // width
    swap = unsigned(0, 2, 1, 3)

    def heads_apart(x: Value, count: dims.Dim) -> Value:
        if x.rank == 4:
            return x
        shape = [x.shape[0], x.shape[1], count, x.shape[2] // count]
        return e.value(ai.transpose(e.reshape(e[x], shape), swap), [shape[axis] for axis in swap], x.data_type)

    def body(e: Emitter, query: Value, key: Value, value: Value, attn_mask: Value | None = None) -> Tensor:
        """Query heads that share a key head become more rows, so that no key is copied."""
        grouped, positions = [batch, shared, heads // shared * length], key.shape[2]
        rows = e.reshape(ai.broadcasting_mul(e[query], e.constant(scale, query.data_type)), [*grouped, width])
        scores = ai.broadcasting_batch_matmul(rows, ai.transpose(e[key], unsigned(0, 1, 3, 2)))
        if attn_mask is not None:
            scores = ai.broadcasting_add(e.reshape(scores, [batch, heads, length, positions]), e[attn_mask])
        weights = e.reshape(ai.softmax(scores, 3), [*grouped, positions])
        return e.reshape(ai.broadcasting_batch_matmul(weights, e[value]), [batch, heads, length, value.shape[3]])

    operands = {"query": heads_apart(query, heads), "key": heads_apart(key, shared)}
    operands |= {"value": heads_apart(value, shared)} | ({"attn_mask": mask} if mask else {})
    attributes = {"scale": float(scale), "is_causal": False, "window_size": 0}
    y = e.composite("scaled_dot_product_attention", attributes, body, **operands)
    return e.reshape(ai.transpose(y, swap), [batch, length, heads * operands["value"].shape[3]])


LOWERINGS: dict[str, Lowering] = {
    "_attention": _attention,
    "_rms_norm": _rms_norm,
    "_rotary": _rotary,
    "batch_normalization": _batch_normalization,
    "instance_normalization": _instance_normalization,
    "layer_normalization": _layer_normalization,
}
