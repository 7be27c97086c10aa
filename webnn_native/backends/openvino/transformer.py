"""A transformer's parts, each in the very form that OpenVINO recognises and fuses."""

import functools

from ...ir import dims
from ...ir.graph import Value
from .emitter import Emitter, Lowering, Port, direct


def _attention(
    e: Emitter, query: Value, key: Value, value: Value, heads: int, scale: float, mask: Value | None = None, **_: object
) -> Port:
    def heads_apart(x: Value) -> Port:
        if x.rank == 4:
            return e.port(x)
        return e.op(
            "Transpose", e.op("Reshape", x, [0, 0, heads, x.shape[2] // heads], special_zero=True), [0, 2, 1, 3]
        )

    q, k, v = map(heads_apart, (query, key, value))
    # Given the scale, OpenVINO would multiply the keys by it, of which a decoder has far more than queries.
    scaled = q if scale == 1 else e.op("Multiply", q, float(scale))
    y = e.op("ScaledDotProductAttention", scaled, k, v, mask or 0.0, 1.0, causal=False)
    width = value.shape[-1] * (heads if value.rank == 4 else 1)
    return e.op("Reshape", e.op("Transpose", y, [0, 2, 1, 3]), [0, 0, width], special_zero=True)


def _rms_norm(e: Emitter, input: Value, scale: Value, epsilon: float) -> Port:
    mean = e.op("ReduceMean", e.op("Power", input, 2.0), [-1], keep_dims=True)
    inverse = e.op("Power", e.op("Sqrt", e.op("Add", mean, float(epsilon))), -1.0)
    return e.op("Multiply", e.op("Multiply", input, inverse), scale)


def _rotary(e: Emitter, input: Value, positions: Value, cos: Value, sin: Value, **_: object) -> Port:
    def angles(table: Value) -> Port:
        rows = e.op("Unsqueeze", e.op("Gather", table, positions, 0), [1])
        return e.op("Concat", rows, rows, axis=3)

    c, s = (e.once((table, positions), functools.partial(angles, table)) for table in (cos, sin))
    first, second = e.node("VariadicSplit", input, 3, [dims.number(input.shape[3]) // 2] * 2).outputs()
    turned = e.op("Concat", e.op("Multiply", second, -1.0), first, axis=-1)
    return e.op("Add", e.op("Multiply", input, c), e.op("Multiply", turned, s))


LOWERINGS: dict[str, Lowering] = {
    "_attention": _attention,
    "_gelu_tanh": direct("Gelu", approximation_mode="tanh"),
    "_rms_norm": _rms_norm,
    "_rotary": _rotary,
}
