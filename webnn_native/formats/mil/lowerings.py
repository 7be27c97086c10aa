"""Each operator as MIL operators of iOS 17 and macOS 14.

A lowering takes the emitter and then the arguments of the operator's method. The table says which nodes it is given.
Its result needs only the right elements in the right order: the emitter gives it the shape.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import windows
from ...ir.data_types import FLOATS, INTEGER_RANGE, Array
from ...ir.graph import Value
from .emitter import Emitter, Var
from .features import MAX_RANK

Sizes = Sequence[int]
Lowering = Callable[..., Var]

# A sum of this many products of int8 values is at most 2**24, which float32 holds exactly.
_EXACT_PRODUCTS = 1024


def _unary(op: str, **fixed: Any) -> Lowering:
    return lambda e, input, **numbers: e.op(
        op, x=input, **fixed, **{name: e.number(number, input) for name, number in numbers.items()}
    )


def _binary(op: str) -> Lowering:
    return lambda e, a, b: e.op(op, x=a, y=b)


def _logic(op: str) -> Lowering:
    return lambda e, **operands: e.op(op, **{name: e.held_as(x, "bool") for name, x in zip("xy", operands.values())})


def _reduce(op: str) -> Lowering:
    return lambda e, input, axes, keep_dimensions: e.op(
        op, x=input, axes=axes, keep_dims=keep_dimensions or len(axes) == input.rank
    )


def _find(op: str) -> Lowering:
    return lambda e, input, axis, keep_dimensions, output_data_type: e.op(
        op, x=input, axis=axis, keep_dims=keep_dimensions or input.rank == 1
    )


def _cast(e: Emitter, input: Value, data_type: str) -> Var:
    """MIL does not say how `cast` rounds or overflows, so it is only given values that the new type holds."""
    if data_type in FLOATS:
        return e.held_as(input, data_type)
    if input.data_type in FLOATS:
        whole = e.op("mul", x=e.op("sign", x=input), y=e.op("floor", x=e.op("abs", x=input)))
        return e.cast(whole, "int32")
    lowest, highest = INTEGER_RANGE[data_type]
    least, most = (0, 1) if e.is_boolean(input) else INTEGER_RANGE[input.data_type]
    if data_type == "int32" or (lowest <= least and most <= highest):
        return e.plain(input)

    def without_multiples(x: Var, step: int) -> Var:
        return e.op("sub", x=x, y=e.op("mul", x=e.op("floor_div", x=x, y=step), y=256))

    low_byte = without_multiples(e.plain(input), 256)
    return low_byte if data_type == "uint8" else without_multiples(low_byte, 128)


def _div(e: Emitter, a: Value, b: Value) -> Var:
    if a.data_type in FLOATS:
        return e.op("real_div", x=a, y=b)
    # Rounding down is one short of truncating when the signs differ and something is left over.
    signs_differ = e.op("logical_xor", x=e.op("less", x=a, y=0), y=e.op("less", x=b, y=0))
    short = e.op("logical_and", x=signs_differ, y=e.op("not_equal", x=e.op("mod", x=a, y=b), y=0))
    return e.op("add", x=e.op("floor_div", x=a, y=b), y=e.cast(short, "int32"))


def _round_even(e: Emitter, input: Value) -> Var:
    """MIL leaves ties open. Half of a tie is not one, and twice its nearest integer is the even neighbour."""
    half, nearest = e.number(0.5, input), e.op("round", x=input)
    tie = e.op("equal", x=e.op("abs", x=e.op("sub", x=input, y=nearest)), y=half)
    even = e.op("mul", x=e.op("round", x=e.op("mul", x=input, y=half)), y=e.number(2, input))
    return e.op("select", cond=tie, a=even, b=nearest)


def _clamp(e: Emitter, input: Value, min_value: float, max_value: float) -> Var:
    lowest, highest = e.number(min_value, input), e.number(max_value, input)
    if lowest < highest:
        return e.op("clip", x=input, alpha=lowest, beta=highest)
    return e.op("minimum", x=e.op("maximum", x=input, y=lowest), y=highest)  # `clip` refuses equal bounds.


def _cut(e: Emitter, x: Var, axis: int, start: int, end: int) -> Var:
    axis %= x.rank
    if (start, end) == (0, x.shape[axis]):
        return x
    begins, ends = [0] * x.rank, list(x.shape)
    begins[axis], ends[axis] = start, end
    return e.op("slice_by_index", x=x, begin=begins, end=ends)


def _slice(e: Emitter, input: Value, starts: Sizes, sizes: Sizes, strides: Sizes) -> Var:
    ends = [start + size for start, size in zip(starts, sizes)]
    # A stride beyond the size takes one element as well, and may not fit int32.
    return e.op("slice_by_index", x=input, begin=starts, end=ends, stride=list(map(min, strides, sizes)))


def _cumulative_sum(e: Emitter, input: Value, axis: int, exclusive: bool, reversed: bool) -> Var:
    """coremltools cannot evaluate an exclusive `cumsum`, which it tries on constants, so the totals are shifted."""
    totals, size = e.op("cumsum", x=input, axis=axis, reverse=reversed), input.sizes[axis]
    if not exclusive:
        return totals
    zeros = e.op("fill", shape=[*input.sizes[:axis], 1, *input.sizes[axis + 1 :]], value=e.number(0, input))
    joined = e.op("concat", values=[totals, zeros] if reversed else [zeros, totals], axis=axis)
    return _cut(e, joined, axis, int(reversed), size + int(reversed))


def _expand(e: Emitter, input: Value, new_shape: Sizes) -> Var:
    x, shape = e.plain(input), [1] * (len(new_shape) - input.rank) + list(input.sizes)
    repeats = [new // old for new, old in zip(new_shape, shape)]
    if len(shape) <= MAX_RANK and math.prod(repeats) > 1:
        return e.op("tile", x=e.reshape(x, shape), reps=repeats)
    for axis, count in enumerate(repeats):
        if count > 1:
            rows = e.reshape(x, [math.prod(new_shape[:axis]), math.prod(shape[axis:])])
            x = e.op("tile", x=rows, reps=[1, count])
    return x


def _where(e: Emitter, condition: Value, true_value: Value, false_value: Value) -> Var:
    """`select` takes its shape from the two choices alone."""
    shape = np.broadcast_shapes(condition.sizes, true_value.sizes, false_value.sizes)
    whole = shape == np.broadcast_shapes(true_value.sizes, false_value.sizes)
    chosen = true_value if whole else e.reshape(_expand(e, true_value, shape), shape)
    return e.op("select", cond=e.held_as(condition, "bool"), a=chosen, b=false_value)


def _gather(e: Emitter, input: Value, indices: Value, axis: int) -> Var:
    if input.rank + max(indices.rank, 1) - 1 <= MAX_RANK:
        return e.op("gather", x=input, indices=indices, axis=axis)
    shape = input.sizes
    grouped = e.reshape(input, [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])
    return e.op("gather", x=grouped, indices=e.reshape(indices, [math.prod(indices.sizes)]), axis=1)


def _scatter_nd(e: Emitter, input: Value, indices: Value, updates: Value) -> Var:
    *count, depth = indices.sizes
    listed = e.reshape(indices, [math.prod(count), depth])
    slices = e.reshape(updates, [math.prod(count), *input.sizes[depth:]])
    return e.op("scatter_nd", data=input, indices=listed, updates=slices, mode="update")


def _pad(e: Emitter, input: Value, beginning_padding: Sizes, ending_padding: Sizes, mode: str, value: float) -> Var:
    widths = [width for pair in zip(beginning_padding, ending_padding) for width in pair]
    mil_mode = {"constant": "constant", "edge": "replicate", "reflection": "reflect"}[mode]
    return e.op("pad", x=input, pad=widths, mode=mil_mode, constant_val=e.number(value, input))


def _transpose(e: Emitter, input: Value, permutation: Sizes) -> Var | Array:
    """A weight that has other readers is transposed in the program, so that it is stored only once."""
    if e.has_one_reader(input) and (array := e.known(input)) is not None:
        return array.transpose(permutation)
    return e.op("transpose", x=input, perm=permutation)


def _matmul(e: Emitter, a: Value, b: Value) -> Var:
    if b in e.transposed_from:
        return e.op("matmul", x=a, y=e.transposed_from[b], transpose_y=True)
    return e.op("matmul", x=a, y=b)


def _gemm(
    e: Emitter,
    a: Value,
    b: Value,
    alpha: float,
    beta: float,
    a_transpose: bool,
    b_transpose: bool,
    c: Value | None = None,
) -> Var:
    def scaled(x: Var, factor: float) -> Var:
        return x if factor == 1 else e.op("mul", x=x, y=e.number(factor, a))

    plain = alpha == beta == 1 and b_transpose and not a_transpose and e.is_constant(b)
    if plain and (c is None or (e.is_constant(c) and c.sizes == b.sizes[:1])):
        return e.op("linear", x=a, weight=b, bias=c)
    product = scaled(e.op("matmul", x=a, y=b, transpose_x=a_transpose, transpose_y=b_transpose), alpha)
    return product if c is None else e.op("add", x=product, y=scaled(c, beta))


def _matmul_integer(e: Emitter, a: Value, b: Value, **zero_points: Value) -> Var:
    """Core ML fails to load an int32 `matmul`, so it is done in float32, in runs short enough to be exact."""
    left, right, depth = e.held_as(a, "float32"), e.held_as(b, "float32"), a.sizes[-1]
    runs = [(start, min(start + _EXACT_PRODUCTS, depth)) for start in range(0, depth, _EXACT_PRODUCTS)]
    parts = [e.cast(e.op("matmul", x=_cut(e, left, -1, *run), y=_cut(e, right, -2, *run)), "int32") for run in runs]
    return functools.reduce(lambda total, part: e.op("add", x=total, y=part), parts)


def _with_bias(e: Emitter, op: str, bias: Value | None, **inputs: Any) -> Var:
    if bias is None or e.is_constant(bias):
        return e.op(op, bias=bias, pad_type="custom", **inputs)
    return e.op("add", x=e.op(op, pad_type="custom", **inputs), y=e.reshape(bias, [1, *bias.sizes, 1, 1]))


def _conv2d(
    e: Emitter,
    input: Value,
    filter: Value,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    groups: int,
    bias: Value | None = None,
    **layouts: str,
) -> Var:
    weight = e.plain(filter)
    if not e.is_constant(filter):  # Only a constant filter may be dilated, so this one is spread out with zeros.
        for axis, dilation in zip((2, 3), dilations):
            if dilation > 1 and (taps := filter.sizes[axis]) > 1:
                widths = [0, 1, 0, 0] if axis == 2 else [0, 0, 0, 1]
                with_zero = e.op("pad", x=weight, pad=widths, constant_val=e.number(0, filter))
                places = np.arange((taps - 1) * dilation + 1, dtype=np.int32)
                weight = e.op(
                    "gather", x=with_zero, indices=np.where(places % dilation, taps, places // dilation), axis=axis
                )
        dilations = (1, 1)
    return _with_bias(
        e, "conv", bias, x=input, weight=weight, pad=padding, strides=strides, dilations=dilations, groups=groups
    )


def _conv_transpose2d(
    e: Emitter,
    input: Value,
    filter: Value,
    padding: Sizes,
    output_padding: Sizes,
    strides: Sizes,
    groups: int,
    bias: Value | None = None,
    **settled: Any,
) -> Var:
    top, bottom, left, right = padding
    cut = [top, bottom - output_padding[0], left, right - output_padding[1]]
    return _with_bias(e, "conv_transpose", bias, x=input, weight=filter, pad=cut, strides=strides, groups=groups)


def _pool(op: str, **fixed: bool) -> Lowering:
    def lower(e: Emitter, input: Value, layout: str, padding: Sizes, output_sizes: Sizes, **window: Sizes) -> Var:
        pad = windows.whole_window_padding(input.sizes[2:], padding, output_sizes, **window)
        if window["window_dimensions"] == input.sizes[2:] and not any(pad):  # The Neural Engine has no large windows.
            return e.op("reduce_mean" if op == "avg_pool" else "reduce_max", x=input, axes=[2, 3], keep_dims=True)
        sizes, strides = window["window_dimensions"], window["strides"]
        return e.op(op, x=input, kernel_sizes=sizes, strides=strides, pad_type="custom", pad=pad, **fixed)

    return lower


def _resample2d(e: Emitter, input: Value, mode: str, axes: Sizes, sizes: Sizes) -> Var:
    height, width = (dict(zip(axes, sizes))[axis] // input.sizes[axis] for axis in (2, 3))
    op, fixed = (
        ("upsample_bilinear", {"align_corners": False}) if mode == "linear" else ("upsample_nearest_neighbor", {})
    )
    return e.op(op, x=input, scale_factor_height=height, scale_factor_width=width, **fixed)


def _normalization(op: str) -> Lowering:
    def lower(
        e: Emitter, input: Value, epsilon: float, scale: Value | None = None, bias: Value | None = None, **rest: Any
    ) -> Var:
        # coremltools fails on a beta without a gamma.
        gamma = scale or (bias and e.number(np.ones(bias.sizes), input))
        inputs = {name: rest[name] for name in ("axes", "mean", "variance") if name in rest}
        return e.op(op, x=input, gamma=gamma, beta=bias, epsilon=e.number(epsilon, input), **inputs)

    return lower


def _quantization(e: Emitter, scale: Value, zero_point: Value) -> dict[str, Any]:
    assert scale.weight is not None and zero_point.weight is not None
    axis = next((axis for axis, size in enumerate(scale.sizes) if size > 1), None)
    scales, zeros = (weight.array().reshape(() if axis is None else -1) for weight in (scale.weight, zero_point.weight))
    return {"scale": e.number(scales, scale), "zero_point": zeros[()], "axis": axis}


def _quantize_linear(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Var:
    return e.op("quantize", input=input, output_dtype=zero_point.data_type, **_quantization(e, scale, zero_point))


def _dequantize_int32(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Var | Array:
    array, scales, zeros = map(e.known, (input, scale, zero_point))
    if array is not None and scales is not None and zeros is not None:  # A bias, which has to be a constant.
        return np.asarray((array.astype(np.float64) - zeros) * scales, np.float32)
    # The difference takes 33 bits, so it is found for each half of the word, and rounded only when they are added.
    highs = [e.op("floor_div", x=x, y=2**16) for x in (input, zero_point)]
    lows = [e.op("sub", x=x, y=e.op("mul", x=high, y=2**16)) for x, high in zip((input, zero_point), highs)]
    high, low = (e.cast(e.op("sub", x=x, y=zero), "float32") for x, zero in (highs, lows))
    return e.op("mul", x=e.op("add", x=e.op("mul", x=high, y=np.float32(2**16)), y=low), y=scale)


def _dequantize_linear(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Var | Array:
    if input.data_type == "int32":
        return _dequantize_int32(e, input, scale, zero_point)
    array, parameters = e.known(input), _quantization(e, scale, zero_point)
    if array is None:
        return e.op(
            "dequantize", input=e.held_as(input, "uint8" if input.data_type[0] == "u" else "int8"), **parameters
        )
    parameters["axis"] = parameters["axis"] or 0
    return e.op("constexpr_affine_dequantize", quantized_data=np.atleast_1d(array), **parameters)


_UNARY = "abs ceil cos elu erf exp floor leaky_relu relu sigmoid sign sin softplus softsign sqrt tan tanh"
_BINARY = {
    "add": "add", "sub": "sub", "mul": "mul", "pow": "pow", "max": "maximum", "min": "minimum", "equal": "equal",
    "not_equal": "not_equal", "greater": "greater", "greater_or_equal": "greater_equal", "lesser": "less",
    "lesser_or_equal": "less_equal",
}  # fmt: skip
_REDUCTIONS = {
    "reduce_l1": "reduce_l1_norm", "reduce_l2": "reduce_l2_norm", "reduce_max": "reduce_max",
    "reduce_mean": "reduce_mean", "reduce_min": "reduce_min", "reduce_product": "reduce_prod",
    "reduce_sum": "reduce_sum", "reduce_sum_square": "reduce_sum_square",
}  # fmt: skip

LOWERINGS: dict[str, Lowering] = {
    **{op: _unary(op) for op in _UNARY.split()},
    **{op: _binary(mil_op) for op, mil_op in _BINARY.items()},
    **{op: _logic(op) for op in ("logical_and", "logical_not", "logical_or", "logical_xor")},
    **{op: _reduce(mil_op) for op, mil_op in _REDUCTIONS.items()},
    "_matmul_integer": _matmul_integer,
    "_top_k": lambda e, input, k, axis, largest: e.op("topk", x=input, k=k, axis=axis, ascending=not largest),
    "arg_max": _find("reduce_argmax"),
    "arg_min": _find("reduce_argmin"),
    "average_pool2d": _pool("avg_pool", exclude_padding_from_average=True),
    "batch_normalization": _normalization("batch_norm"),
    "cast": _cast,
    "clamp": _clamp,
    "concat": lambda e, inputs, axis: e.op("concat", values=[e.plain(x) for x in inputs], axis=axis),
    "conv2d": _conv2d,
    "conv_transpose2d": _conv_transpose2d,
    "cumulative_sum": _cumulative_sum,
    "dequantize_linear": _dequantize_linear,
    "div": _div,
    "expand": _expand,
    "gather": _gather,
    "gather_elements": lambda e, input, indices, axis: e.op("gather_along_axis", x=input, indices=indices, axis=axis),
    "gelu": _unary("gelu", mode="EXACT"),
    "gemm": _gemm,
    "hard_sigmoid": _unary("sigmoid_hard"),
    "identity": lambda e, input: e.plain(input),
    "instance_normalization": _normalization("instance_norm"),
    "layer_normalization": _normalization("layer_norm"),
    "log": lambda e, input: e.op("log", x=input, epsilon=e.number(0, input)),  # The default is not 0.
    "matmul": _matmul,
    "max_pool2d": _pool("max_pool"),
    "pad": _pad,
    "quantize_linear": _quantize_linear,
    "resample2d": _resample2d,
    "reshape": lambda e, input, new_shape: e.plain(input),
    "reverse": lambda e, input, axes: e.op("reverse", x=input, axes=axes),
    "round_even": _round_even,
    "scatter_elements": lambda e, input, indices, updates, axis: e.op(
        "scatter_along_axis", data=input, indices=indices, updates=updates, axis=axis, mode="update"
    ),
    "scatter_nd": _scatter_nd,
    "slice": _slice,
    "softmax": lambda e, input, axis: e.op("softmax", x=input, axis=axis),
    "split": lambda e, input, splits, axis: (
        e.op("split", x=input, split_sizes=splits, axis=axis) if len(splits) > 1 else e.plain(input)
    ),
    "tile": lambda e, input, repetitions: e.op("tile", x=input, reps=repetitions),
    "transpose": _transpose,
    "where": _where,
}
