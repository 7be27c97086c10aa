"""Runs of operators that our passes or a runtime's optimiser would like to fuse, with near misses among them."""

import math

import numpy as np

from webnn_native.ir import windows
from webnn_native.ir.data_types import BYTES, FLOATS, INTEGER_RANGE

from . import calls

_POOLS = ("average_pool2d", "max_pool2d", "l2_pool2d")


def _nearly(m, number):
    return number if m.chance(0.9) else number * 1.1


def pad_then_slide(m):
    x, layout = m.some(FLOATS, [4]), m.pick("nchw", "nchw", "nhwc")
    before, after = (windows.rearranged([0, 0, m.between(0, 2), m.between(0, 2)], "nchw", layout) for _ in range(2))
    padded = m.pad(m.relu(x) if m.chance(0.2) else x, before, after, value=m.pick(0, 0, 0, 1))
    return calls.conv2d(m, padded, layout) if m.chance(0.3) else calls.pool(m.pick(*_POOLS), m, padded, layout)


def product_then_more(m):
    y = m.pick(calls.conv2d, calls.conv2d, calls.matmul, calls.gemm, calls.conv_transpose2d)(m)
    for _ in range(m.between(1, 3)):
        y = m.pick(
            lambda m, y: y + m.beside(y),
            lambda m, y: y * m.beside(y),
            lambda m, y: y / m.beside(y),
            calls.batch_normalization,
            calls.activation,
            calls.clamp,
        )(m, y)


def scaled_or_transposed_product(m):
    x = m.some(FLOATS, range(2, 6))
    return calls.matmul(m, m.pick(calls.transpose, lambda m, x: x * m.beside(x), lambda m, x: x / m.beside(x))(m, x))


def times_a_reciprocal(m):
    x = m.some()
    return m.mul(*m.random.sample([1 / x, m.beside(x)], 2))


def casts(m):
    x = m.some()
    y = calls.cast(m, x)
    y = m.pick(lambda m, y: y, lambda m, y: y, calls.transpose, calls.cast)(m, y)
    return m.cast(y, x.data_type) if m.chance(0.6) else calls.cast(m, y)


def clamps(m):
    x = m.some(("float32", "float16", "int32", "int8"))
    for _ in range(2):
        x = m.relu(x) if m.chance(0.4) else calls.clamp(m, x)


def moves(m):
    x = m.some()
    for _ in range(3):
        x = m.pick(calls.transpose, calls.transpose, calls.reshape, calls.clamp, lambda m, x: x + m.beside(x))(m, x)


def shuffled_ones(m):
    x = m.some(ranks=range(1, 6))
    for _ in range(m.between(2, 5)):
        shape = [size for size in x.shape if size != 1 or m.chance(0.5)]
        shape.insert(m.between(0, len(shape)), 1)
        x = m.reshape(x, shape) if m.chance(0.4) else m.pick(calls.transpose, calls.transpose, calls.reshape)(m, x)


def choose_by_test(m):
    x = m.some()
    test = getattr(m, m.pick("equal", "greater", "lesser_or_equal", "not_equal"))(x, m.beside(x))
    return m.where(m.logical_not(test) if m.chance(0.5) else test, x, m.beside(x))


def _parameters(m, x, data_type=None):
    data_type = data_type or m.pick(*BYTES)
    lowest, highest = INTEGER_RANGE[data_type]
    ones = [1] * len(x.shape)
    zero_point = m.pick(lowest, (lowest + highest + 1) // 2, m.between(lowest, highest))
    scale = np.full(ones, m.pick(0.01, 0.03, 0.0625, 0.11, 0.5))
    return m.constant(scale, x.data_type), m.constant(np.full(ones, zero_point), data_type)


def _requantized(m, x, parameters):
    return m.dequantize_linear(m.quantize_linear(x, *parameters), *parameters)


def quantized_twice(m):
    x, data_type = m.some(("float32",)), m.pick(*BYTES)
    x = m.pick(lambda m, x: x, lambda m, x: m.relu(x), calls.clamp)(m, x)
    for _ in range(m.between(1, 3)):
        x = _requantized(m, x, _parameters(m, x, m.pick(data_type, data_type, None)))


def quantized_operator(m):
    data_type = m.pick(*BYTES)
    source = m.fresh(m.some_shape(m.pick(2, 3, 4, 4, 4)), data_type, constant=0)
    first = _parameters(m, m.cast(source, "float32"), data_type)
    x = m.dequantize_linear(source, *first)

    def weights(shape, axis):
        blocks = (
            [size if other == axis else 1 for other, size in enumerate(shape)] if m.chance(0.5) else [1] * len(shape)
        )
        stored = m.pick("int8", "int8", "uint8")
        scale = m.fresh(blocks, "float32", lambda rng, sizes: rng.uniform(0.001, 0.004, sizes), constant=1)
        zero_point = m.constant(np.full(blocks, m.pick(0, 0, 0, 3) + 128 * (stored == "uint8")), stored)
        return m.dequantize_linear(m.fresh(shape, stored, constant=1), scale, zero_point)

    def other():
        return m.dequantize_linear(m.fresh(x.shape, data_type), *m.pick(first, _parameters(m, x, data_type)))

    steps = [
        lambda: x @ weights([x.shape[-1], 5], 1),
        lambda: getattr(m, m.pick("add", "sub", "mul"))(x, other()),
        lambda: m.concat([x, other()], m.between(0, len(x.shape) - 1)),
        lambda: m.reduce_mean(x, axes=m.some_axes(len(x.shape)), keep_dimensions=m.chance(0.5)),
        lambda: m.pick(calls.transpose, calls.reshape, calls.activation, calls.clamp)(m, x),
        lambda: m.softmax(x, len(x.shape) - 1),
    ]
    if len(x.shape) == 2:
        steps += [lambda: m.gemm(x, weights([5, x.shape[1]], 0), b_transpose=True, c=m.fresh([5], "float32"))] * 3
    if len(x.shape) == 4:
        steps += [lambda: calls.conv2d(m, x, weights=weights), lambda: calls.pool(m.pick(*_POOLS), m, x)] * 3
    y = m.pick(*steps)()
    y = m.relu(y) if m.chance(0.2) else y
    return _requantized(m, y, first if m.chance(0.4) and len(y.shape) == len(x.shape) else _parameters(m, y, data_type))


def written_activation(m):
    x = m.some(FLOATS)
    return m.pick(
        lambda: x * m.sigmoid(x * m.pick(1, 1.702) if m.chance(0.3) else x),
        lambda: x * _nearly(m, 0.5) * (m.erf(x / _nearly(m, math.sqrt(2))) + _nearly(m, 1.0)),
        lambda: x * 0.5 * (m.tanh((x + x * x * x * _nearly(m, 0.044715)) * math.sqrt(2 / math.pi)) + 1),
        lambda: x * m.hard_sigmoid(x, alpha=_nearly(m, 1 / 6), beta=0.5),
    )()


def written_normalization(m):
    x = m.some(FLOATS, range(1, 6))
    mean = {"axes": [m.pick(*[len(x.shape) - 1] * 4, 0)], "keep_dimensions": True}
    centered = x - m.reduce_mean(x, **mean) if m.chance(0.6) else x
    squares = centered * centered if m.chance(0.5) else m.pow(centered, m.constant(2, x.data_type))
    root = m.sqrt(m.reduce_mean(squares, **mean) + m.pick(1e-5, 0.1))
    y = centered / root if m.chance(0.6) else centered * m.reciprocal(root)
    for op in ("mul", "add")[: m.between(0, 2)]:
        y = getattr(m, op)(y, m.fresh(x.shape[-1:], x.data_type, constant=0.9) if m.chance(0.7) else m.beside(y))


def attention(m):
    query = m.some(FLOATS, [3, 4])
    *batch, rows, depth = query.shape
    count = m.pick(rows, 1, 6)
    keys, values = (m.fresh([*batch, count, depth], query.data_type, calls.small, constant=0.1) for _ in range(2))
    rank = len(query.shape)
    scores = query @ m.transpose(keys, permutation=[*range(rank - 2), rank - 1, rank - 2])
    scores = m.pick(lambda: scores * 0.25, lambda: scores / 3.0, lambda: scores)()
    lowest = m.pick(-np.inf, float(np.finfo(query.data_type).min), -1e4)

    def mask(rng, shape):
        return np.where((rng.random(shape) < 0.4) & (np.arange(shape[-1]) > 0), lowest, 0)

    if m.chance(0.7):
        scores += m.fresh(m.pick([rows, count], [count], [*batch, rows, count]), query.data_type, mask)
    return m.softmax(scores, rank - 1) @ values


PATTERNS = [
    *[pad_then_slide, product_then_more, casts, quantized_operator] * 2,
    *[scaled_or_transposed_product, times_a_reciprocal, clamps, moves, choose_by_test, quantized_twice],
    *[shuffled_ones, quantized_operator, written_activation, written_normalization, attention],
]
