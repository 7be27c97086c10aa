"""One random call of each operator. Each function takes a `Maker`, and may be given the operand to work on."""

import functools

import numpy as np

from webnn_native.ir import dims, windows
from webnn_native.ir.data_types import ALL, BYTES, FLOATS, NIBBLES, SIGNED, STANDARD, WIDE_INTEGERS
from webnn_native.ops.movement import with_size

_SUMMABLE = (*FLOATS, *WIDE_INTEGERS)
_SOME_RANK = range(1, 9)


def positive(rng, shape):
    return rng.uniform(0.2, 2, shape)


def small(rng, shape):
    return rng.normal(0, 0.5, shape)


def _maybe(m, shape, data_type, fill=small):
    return m.fresh(shape, data_type, fill, constant=0.8) if m.chance(0.6) else None


def _unary(types, op, m):
    x = m.some(types)
    return getattr(m, op)(m.abs(x) if op in ("log", "sqrt") and m.chance(0.7) else x)


def _binary(types, op, m):
    x = m.some(types)
    return getattr(m, op)(*m.random.sample([x, m.beside(x)], 2))


def _test_special(op, m):
    def fill(rng, shape):
        return rng.choice([np.nan, np.inf, -np.inf, 0, 1, -65504], shape)

    return getattr(m, op)(m.fresh(m.some_shape(m.between(0, 8)), m.pick(*FLOATS), fill, constant=0.1))


def activation(m, x=None):
    x = x or m.some(FLOATS)
    op = m.pick("elu", "leaky_relu", "hard_sigmoid", "linear", "relu", "hard_swish", "sigmoid", "tanh")
    names = {"elu": ["alpha"], "leaky_relu": ["alpha"], "hard_sigmoid": ["alpha", "beta"], "linear": ["alpha", "beta"]}
    return getattr(m, op)(x, **{name: m.pick(0, 1, -1, 0.2, 1 / 6, 0.5, 3, -0.3) for name in names.get(op, ())})


def clamp(m, x=None):
    low, high = sorted(m.pick(0, 0, 6, 1, -1, 0.5, -100, 100, 2**31, 2**53 + 1, -(2**40)) for _ in range(2))
    return m.clamp(x or m.some(), min_value=m.pick(low, low, None), max_value=m.pick(high, high, None))


def cast(m, x=None):
    return m.cast(x or m.some(ALL), m.pick(*ALL, "float32", "float16", "int32"))


def where(m):
    x = m.some()
    return m.where(m.beside(x, "uint8"), *m.random.sample([x, m.beside(x)], 2))


def softmax(m):
    x = m.some(FLOATS, _SOME_RANK)
    return m.softmax(x, m.pick(len(x.shape) - 1, m.between(0, len(x.shape) - 1)))


def _reduce(types, op, m):
    x = m.some(types)
    x = m.abs(x) if op == "reduce_log_sum" else x
    return getattr(m, op)(x, axes=m.some_axes(len(x.shape)), keep_dimensions=m.chance(0.5))


def _find(op, m):
    x = m.some(ranks=_SOME_RANK)
    axis = m.between(0, len(x.shape) - 1)
    return getattr(m, op)(x, axis, keep_dimensions=m.chance(0.5), output_data_type=m.pick("int32", "int64"))


def cumulative_sum(m):
    x = m.some(_SUMMABLE, _SOME_RANK)
    return m.cumulative_sum(x, m.between(0, len(x.shape) - 1), exclusive=m.chance(0.5), reversed=m.chance(0.5))


def matmul(m, x=None):
    x = x or m.some(FLOATS, range(2, 9))
    batch = [m.pick(size, size, 1) for size in x.shape[m.pick(0, len(x.shape), m.between(0, len(x.shape))) : -2]]
    if m.chance(0.2):
        return m.matmul(m.fresh([*batch, m.pick(1, 3, 8), x.shape[-2]], x.data_type), x)
    return m.matmul(x, m.fresh([*batch, x.shape[-1], m.pick(1, 3, 8, 17)], x.data_type))


def gemm(m):
    x, flips = m.some(FLOATS, [2]), [m.chance(0.3), m.chance(0.5)]
    (rows, depth), columns = x.shape[:: -1 if flips[0] else 1], m.pick(1, 4, 9)
    other = m.fresh([columns, depth] if flips[1] else [depth, columns], x.data_type)
    c = _maybe(m, m.pick([], [1], [columns], [columns], [rows, 1], [1, columns], [rows, columns]), x.data_type)
    factors = {name: m.pick(1, 1, 1, 0, -0.5) for name in ("alpha", "beta")}
    return m.gemm(x, other, c=c, a_transpose=flips[0], b_transpose=flips[1], **factors)


def sliding(m):
    return {
        "padding": m.pick([0] * 4, [1] * 4, [m.between(0, 3) for _ in range(4)]),
        "strides": m.pick([1, 1], [2, 2], [m.between(1, 4), m.between(1, 4)]),
        "dilations": m.pick([1, 1], [1, 1], [m.between(1, 3), m.between(1, 3)]),
    }


def _window(m, x, layout):
    return [m.between(1, min(4, m.number(size) + 1)) for size in windows.rearranged(x.shape, layout, "hw")]


def _groups(m, channels):
    return m.pick(1, m.pick(*[count for count in range(1, channels + 1) if channels % count == 0]))


def conv2d(m, x=None, layout=None, weights=None):
    x, layout = x or m.some(FLOATS, [4]), layout or m.pick("nchw", "nchw", "nhwc")
    channels = dims.number(x.shape[layout.index("c")])
    groups, filter_layout = _groups(m, channels), m.pick("oihw", "oihw", "hwio", "ohwi", "ihwo")
    features = groups * (m.pick(1, 2) if groups > 1 else m.pick(1, 3, 8, 16))
    shape = windows.rearranged([features, channels // groups, *_window(m, x, layout)], "oihw", filter_layout)
    kernel = weights(shape, filter_layout.index("o")) if weights else m.fresh(shape, x.data_type, small, constant=0.8)
    options = sliding(m) | {"groups": groups, "input_layout": layout, "filter_layout": filter_layout}
    return m.conv2d(x, kernel, bias=_maybe(m, [features], x.data_type), **options)


def conv_transpose2d(m):
    x, layout, filter_layout = m.some(FLOATS, [4]), m.pick("nchw", "nhwc"), m.pick("iohw", "hwoi", "ohwi")
    channels = dims.number(x.shape[layout.index("c")])
    groups, features = _groups(m, channels), m.pick(1, 2, 3)
    shape = windows.rearranged([channels, features, m.between(1, 4), m.between(1, 4)], "iohw", filter_layout)
    options = sliding(m) | {"groups": groups, "input_layout": layout, "filter_layout": filter_layout}
    options["output_padding"] = [m.pick(0, m.between(0, stride - 1)) for stride in options["strides"]]
    kernel = m.fresh(shape, x.data_type, small, constant=0.8)
    return m.conv_transpose2d(x, kernel, bias=_maybe(m, [features * groups], x.data_type), **options)


def pool(op, m, x=None, layout=None):
    x = x or m.some(STANDARD if op == "max_pool2d" else FLOATS, [4])
    layout = layout or m.pick("nchw", "nchw", "nhwc")
    if m.chance(0.15):
        return getattr(m, op)(x, layout=layout)
    options = sliding(m) | {"layout": layout, "output_shape_rounding": m.pick("floor", "floor", "ceil")}
    return getattr(m, op)(x, window_dimensions=_window(m, x, layout), **options)


def resample2d(m):
    x = m.some((*FLOATS, *BYTES), [4])
    size = m.pick(
        {"scales": [m.pick(1, 2, 3, 0.5, 1.5), m.pick(1, 2, 3, 0.5, 1.5)]},
        {"sizes": [m.between(1, 9), m.between(1, 9)]},
    )
    axes = m.pick([2, 3], [2, 3], [1, 2], m.random.sample(range(4), 2))
    return m.resample2d(x, mode=m.pick("nearest-neighbor", "linear"), axes=axes, **size)


def _affine(m, x, shape):
    epsilon = m.pick(1e-5, 1e-3, 0.5)
    return {"scale": _maybe(m, shape, x.data_type), "bias": _maybe(m, shape, x.data_type), "epsilon": epsilon}


def batch_normalization(m, x=None):
    x = x or m.some(FLOATS, _SOME_RANK)
    axis = m.pick(min(1, len(x.shape) - 1), m.between(0, len(x.shape) - 1))
    shape = [x.shape[axis]]
    mean, variance = (m.fresh(shape, x.data_type, fill, constant=0.9) for fill in (small, positive))
    return m.batch_normalization(x, mean, variance, axis=axis, **_affine(m, x, shape))


def instance_normalization(m):
    x, layout = m.some(FLOATS, [4]), m.pick("nchw", "nhwc")
    return m.instance_normalization(x, layout=layout, **_affine(m, x, [x.shape[layout.index("c")]]))


def layer_normalization(m):
    x = m.some(FLOATS)
    axes = m.pick(m.some_axes(len(x.shape)), list(range(len(x.shape)))[-m.between(1, 2) :])
    return m.layer_normalization(x, axes=axes, **_affine(m, x, [x.shape[axis] for axis in axes]))


def concat(m):
    x = m.some(ranks=_SOME_RANK)
    axis = m.between(0, len(x.shape) - 1)
    parts = [
        x if m.chance(0.3) else m.fresh(with_size(x.shape, axis, m.between(1, 3)), x.data_type)
        for _ in range(m.pick(0, 1, 1, 2, 6))
    ]
    return m.concat(m.random.sample([x, *parts], len(parts) + 1), axis)


def expand(m):
    x = m.some()
    shape = [m.pick(1, 2, 3) if size == 1 else size for size in x.shape]
    return m.expand(x, [m.pick(1, 2)] * m.pick(0, 0, 1, 2) + shape)


def pad(m):
    x, mode = m.some(), m.pick("constant", "constant", "edge", "reflection")
    most = [min(2, m.number(size) - 1) if mode == "reflection" else 2 for size in x.shape]
    before, after = ([m.pick(0, m.between(0, limit)) for limit in most] for _ in range(2))
    return m.pad(x, before, after, mode=mode, value=m.pick(0, 0, 1, -3.5, 2**53 + 1, -np.inf))


def reshape(m, x=None):
    x = x or m.some()
    shape = list(x.shape)
    for _ in range(m.between(1, 3)):
        place = m.between(0, len(shape))
        if m.chance(0.5):
            shape[place : place + 2] = [dims.product(shape[place : place + 2])]
        elif shape[place:] and shape[place] % 2 == 0:
            shape[place : place + 1] = [2, shape[place] // 2]
        else:
            shape = m.pick([size for size in shape if size != 1], shape[::-1])
    return m.reshape(x, shape)


def reverse(m):
    x = m.some()
    return m.reverse(x, axes=m.some_axes(len(x.shape)))


def slice_(m):
    x = m.some()
    starts = [m.pick(0, m.between(0, m.number(size) - 1)) for size in x.shape]
    rests = [size - start for size, start in zip(x.shape, starts)]
    sizes = [m.pick(rest, m.between(1, m.number(rest))) for rest in rests]
    return m.slice(x, starts, sizes, strides=m.pick(None, [m.pick(1, 1, 2, 3) for _ in sizes]))


def split(m):
    x = m.some(ranks=_SOME_RANK)
    axis = m.between(0, len(x.shape) - 1)
    size = x.shape[axis]
    first = m.between(1, m.number(size))
    return m.split(x, m.pick(_groups(m, m.number(size)), [first, size - first]), axis=axis)


def tile(m):
    x = m.some()
    return m.tile(x, [m.pick(1, 1, 1, 2, 3) for _ in x.shape])


def transpose(m, x=None):
    x = x or m.some()
    rank = len(x.shape)
    usual = [[0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2]] if rank == 4 else []
    return m.transpose(x, permutation=m.pick(m.random.sample(range(rank), rank), *usual))


def triangular(m):
    return m.triangular(
        m.some(ranks=range(2, 9)), upper=m.chance(0.5), diagonal=m.pick(0, 1, -1, 3, -(2**31), 2**31 - 1)
    )


def _indices(m, shape, size):
    data_type = m.pick("int32", "int64", "uint32")
    wild = {"int32": [-(2**31), 2**31 - 1], "int64": [-(2**63), 2**32, 2**63 - 1], "uint32": [2**31, 2**32 - 1]}
    choices = [*range(0 if data_type == "uint32" else -size - 2, size + 2), *wild[data_type]]
    choices = m.pick(choices, range(size))
    return m.fresh(shape, data_type, lambda rng, sizes: rng.choice(choices, sizes), constant=0.4)


def _indexing(op, m):
    x = m.some(ranks=_SOME_RANK)
    axis, scatters = m.between(0, len(x.shape) - 1), op.startswith("scatter")
    if op.endswith("nd"):
        count = m.pick([], [1], [2], [2, 1]) if scatters else m.some_shape(m.between(0, 2))
        shape, updates, options = [*count, axis + 1], [*count, *x.shape[axis + 1 :]], {}
    elif op == "gather":
        shape, updates, options = m.pick([], [1], m.some_shape(m.between(1, 3))), None, {"axis": axis}
    else:
        shape = updates = with_size(x.shape, axis, m.pick(1, 1, 2) if scatters else m.between(1, 4))
        options = {"axis": axis}
    operands = [x, _indices(m, shape, m.number(x.shape[axis]))]
    return getattr(m, op)(*operands, *[m.fresh(updates, x.data_type)] if scatters else [], **options)


def _quantization_parameters(m, x, float_type, integer_type):
    axis = m.between(0, 8)
    blocks = m.pick(
        [1] * len(x.shape),
        [size if other == axis % len(x.shape) else 1 for other, size in enumerate(x.shape)],
        [m.pick(size, _groups(m, size)) if isinstance(size, int) else 1 for size in x.shape],
    )
    scales = m.pick([0.5, 0.25, 1], [0.02, 0.1, 0.37], [0.5, -0.25])
    scale = m.fresh(blocks, float_type, lambda rng, shape: rng.choice(scales, shape), constant=0.8)
    return scale, m.fresh(blocks, integer_type, m.pick(None, lambda rng, shape: np.zeros(shape)), constant=0.8)


def quantize_linear(m):
    x = m.some(FLOATS)
    integer_type = m.pick(*BYTES, *BYTES, *NIBBLES, "int32", "uint32")
    return m.quantize_linear(x, *_quantization_parameters(m, x, x.data_type, integer_type))


def dequantize_linear(m):
    x = m.some((*BYTES, *NIBBLES, "int32", "uint32"))
    x = m.fresh(x.shape, x.data_type, constant=1) if m.chance(0.3) else x
    return m.dequantize_linear(x, *_quantization_parameters(m, x, m.pick("float32", *FLOATS), x.data_type))


def _recurrent(op, m):
    is_cell, is_gru = op.endswith("cell"), op.startswith("gru")
    x, hidden = m.some(FLOATS, [2 if is_cell else 3]), m.pick(1, 2, 5)
    layout, direction = m.pick(*["zrn", "rzn"] if is_gru else ["iofg", "ifgo"]), m.pick("forward", "backward", "both")
    lead, rows = [] if is_cell else [1 + (direction == "both")], len(layout) * hidden
    arguments = {"hidden_size": hidden, "layout": layout}
    for role, columns in (("weight", x.shape[-1]), ("recurrent_weight", hidden)):
        arguments[role] = m.fresh([*lead, rows, columns], x.data_type, small)
    arguments |= {role: _maybe(m, [*lead, rows], x.data_type) for role in ("bias", "recurrent_bias")}
    for state in ["hidden_state"] if is_gru else ["hidden_state", "cell_state"]:
        operand = m.fresh([*lead, x.shape[-2], hidden], x.data_type, small)
        arguments |= {state: operand} if is_cell else {f"initial_{state}": m.pick(operand, None)}
    if is_gru:
        arguments["reset_after"] = m.chance(0.5)
    else:
        arguments["peephole_weight"] = _maybe(m, [*lead, 3 * hidden], x.data_type)
    if m.chance(0.3):
        arguments["activations"] = [m.pick("relu", "sigmoid", "tanh") for _ in layout[1:]]
    if not is_cell:
        if m.number(x.shape[0]) > 5:
            raise TypeError("too many steps to be quick")
        arguments |= {"steps": x.shape[0], "direction": direction, "return_sequence": m.chance(0.5)}
    return getattr(m, op)(x, **arguments)


def _each(function, ops, *arguments):
    return [functools.partial(function, *arguments, op) for op in ops.split()]


CALLS = [
    *_each(_unary, "ceil cos erf exp floor log reciprocal round_even sin sqrt tan", FLOATS),
    *_each(_unary, "gelu hard_swish sigmoid softplus softsign tanh is_nan is_infinite", FLOATS),
    *_each(_unary, "abs neg sign relu relu", SIGNED),
    *_each(_unary, "identity", STANDARD),
    *_each(_unary, "logical_not", ("uint8",)),
    *_each(_binary, "add add add sub sub mul mul mul div div max min pow", STANDARD),
    *_each(_binary, "equal not_equal greater greater_or_equal lesser lesser_or_equal", STANDARD),
    *_each(_binary, "logical_and logical_or logical_xor", ("uint8",)),
    *_each(_binary, "prelu", SIGNED),
    *_each(_test_special, "is_nan is_infinite"),
    *_each(_reduce, "reduce_l2 reduce_log_sum reduce_log_sum_exp reduce_mean", FLOATS),
    *_each(_reduce, "reduce_l1 reduce_product reduce_sum reduce_sum_square", _SUMMABLE),
    *_each(_reduce, "reduce_max reduce_min", STANDARD),
    *_each(_find, "arg_max arg_min"),
    *_each(pool, "average_pool2d l2_pool2d max_pool2d") * 2,
    *_each(_indexing, "gather gather gather_elements gather_nd scatter_elements scatter_nd"),
    *_each(_recurrent, "gru gru_cell lstm lstm_cell"),
    *[activation, cast, conv2d, transpose] * 4,
    *[clamp, where, softmax, matmul, gemm, conv_transpose2d, resample2d, concat, pad, reshape, slice_] * 2,
    *[quantize_linear, dequantize_linear, layer_normalization] * 2,
    *[cumulative_sum, batch_normalization, instance_normalization, expand, reverse, split, tile, triangular],
]
