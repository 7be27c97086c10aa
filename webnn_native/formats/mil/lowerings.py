"""Each operator as MIL operators of iOS 17 and macOS 14, or of the releases after them for weights in blocks.

A lowering takes the emitter and then the arguments of the operator's method. The table says which nodes it is given.
Its result needs only the right elements in the right order: the emitter gives it the shape.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import dims, windows
from ...ir.data_types import BYTES, FLOATS, INTEGER_RANGE
from ...ir.dims import Dim
from ...ir.graph import Value
from ..sizes import from_the_end
from .compressed import Compressed, unpacked
from .convolutions import conv2d, conv_transpose2d
from .emitter import Constant, Emitter, Var
from .features import MAX_RANK

Sizes = Sequence[int]
Lowering = Callable[..., Var]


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
        return e.held_as(input, "float16" if e.in_float16 else data_type)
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


def _softplus(e: Emitter, input: Value) -> Var:
    """The Neural Engine's own overflows float16 above 10.4, and gives 0. Here the exponent is never above 0."""
    if e.type_of(input) == "float32":
        return e.op("softplus", x=input)
    decay = e.op("exp", x=e.op("mul", x=e.op("abs", x=input), y=e.number(-1, input)))
    rest = e.op("log", x=e.op("add", x=decay, y=e.number(1, input)), epsilon=e.number(0, input))
    return e.op("add", x=e.op("relu", x=input), y=rest)


def _clamp(e: Emitter, input: Value, min_value: float, max_value: float) -> Var:
    lowest, highest = e.number(min_value, input), e.number(max_value, input)
    if lowest < highest:
        return e.op("clip", x=input, alpha=lowest, beta=highest)
    return e.op("minimum", x=e.op("maximum", x=input, y=lowest), y=highest)  # `clip` refuses equal bounds.


def _slice(e: Emitter, input: Value, starts: Sequence[Dim], sizes: Sequence[Dim], strides: Sizes) -> Var:
    ends = [start + size for start, size in zip(starts, sizes)]
    to_end = [end == length for end, length in zip(ends, input.shape)]
    last = [0 if whole else from_the_end(end, length) for whole, end, length in zip(to_end, ends, input.shape)]
    # A stride beyond the size takes one element as well, and may not fit int32.
    steps = [min(stride, size if isinstance(size, int) else 2**30) for stride, size in zip(strides, sizes)]
    first = e.sizes(list(map(from_the_end, starts, input.shape)))
    masks = {"begin_mask": [start == 0 for start in starts], "end_mask": to_end}
    return e.op("slice_by_index", x=input, begin=first, end=e.sizes(last), stride=steps, **masks)


def _update_slice(e: Emitter, input: Value, update: Value, start: Value, axis: int) -> Var:
    begin = e.op("mul", x=start, y=[int(index == axis) for index in range(input.rank)])
    return e.op("slice_update", x=input, update=update, begin=begin, end=e.op("add", x=begin, y=e.sizes(update.shape)))


def _cumulative_sum(e: Emitter, input: Value, axis: int, exclusive: bool, reversed: bool) -> Var:
    """coremltools cannot evaluate an exclusive `cumsum`, which it tries on constants, so the totals are shifted."""
    totals = e.op("cumsum", x=input, axis=axis, reverse=reversed)
    if not exclusive:
        return totals
    zeros = e.op("fill", shape=e.sizes([*input.shape[:axis], 1, *input.shape[axis + 1 :]]), value=e.number(0, input))
    joined = e.op("concat", values=[totals, zeros] if reversed else [zeros, totals], axis=axis)
    return e.cut(joined, axis, 1, None) if reversed else e.cut(joined, axis, 0, -1)


def _expand(e: Emitter, input: Value, new_shape: Sequence[Dim]) -> Var:
    x, shape = e.plain(input), [1] * (len(new_shape) - input.rank) + list(input.shape)
    repeats = [new // old for new, old in zip(new_shape, shape)]
    if len(shape) <= MAX_RANK and dims.product(repeats) != 1:
        return e.op("tile", x=e.reshape(x, shape), reps=e.sizes(repeats))
    for axis, count in enumerate(repeats):
        if count != 1:
            rows = e.reshape(x, [dims.product(new_shape[:axis]), dims.product(shape[axis:])], always=True)
            x = e.op("tile", x=rows, reps=e.sizes([1, count]))
    return x


def _where(e: Emitter, condition: Value, true_value: Value, false_value: Value) -> Var:
    """`select` takes its shape from the two choices alone."""
    shape = _broadcast(true_value, false_value, condition)
    whole = shape == _broadcast(true_value, false_value)
    chosen = true_value if whole else e.reshape(_expand(e, true_value, shape), shape)
    return e.op("select", cond=e.held_as(condition, "bool"), a=chosen, b=false_value)


def _broadcast(*values: Value) -> list[Dim]:
    axes = itertools.zip_longest(*(value.shape[::-1] for value in values), fillvalue=1)
    return [next((size for size in sizes if size != 1), 1) for sizes in axes][::-1]


def _gather(e: Emitter, input: Value, indices: Value, axis: int) -> Var:
    # A table of bytes is read as it is stored. Casting it first would widen every row, at every run.
    x = e.held_as(input, input.data_type) if input.data_type in BYTES and e.is_constant(input) else e.plain(input)
    if input.rank + max(indices.rank, 1) - 1 <= MAX_RANK:
        return e.op("gather", x=x, indices=indices, axis=axis)
    shape = input.shape
    grouped = e.reshape(x, [dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])])
    return e.op("gather", x=grouped, indices=e.reshape(indices, [dims.product(indices.shape)]), axis=1)


def _gather_nd(e: Emitter, input: Value, indices: Value) -> Var:
    listed = e.reshape(indices, [dims.product(indices.shape[:-1]), indices.shape[-1]])
    return e.op("gather_nd", x=input, indices=listed)


def _scatter_nd(e: Emitter, input: Value, indices: Value, updates: Value) -> Var:
    *count, depth = indices.shape
    listed = e.reshape(indices, [dims.product(count), depth])
    slices = e.reshape(updates, [dims.product(count), *input.shape[dims.number(depth) :]])
    return e.op("scatter_nd", data=input, indices=listed, updates=slices, mode="update")


def _pad(e: Emitter, input: Value, beginning_padding: Sizes, ending_padding: Sizes, mode: str, value: float) -> Var:
    widths = [width for pair in zip(beginning_padding, ending_padding) for width in pair]
    mil_mode = {"constant": "constant", "edge": "replicate", "reflection": "reflect"}[mode]
    return e.op("pad", x=input, pad=widths, mode=mil_mode, constant_val=e.number(value, input))


def _transpose(e: Emitter, input: Value, permutation: Sizes) -> Var | Constant:
    """A weight that has other readers is transposed in the program, so that it is stored only once."""
    if e.has_one_reader(input) and e.is_constant(input):
        return e.transposed(input, permutation)
    return e.op("transpose", x=input, perm=permutation) if input.rank > 1 else e.plain(input)


def _times_transpose(e: Emitter, x: Var, weight: Value, bias: Value | None = None) -> Var:
    """`matmul` is never given `transpose_y`, with which the GPU's compiler has aborted the process."""
    rows = x if x.rank <= 3 else e.op("reshape", x=x, shape=[-1, weight.sizes[1]])
    return e.op("linear", x=rows, weight=weight, bias=bias)


def _matmul(e: Emitter, a: Value, b: Value) -> Var:
    if b in e.transposed_from:
        return _times_transpose(e, e.plain(a), e.transposed_from[b])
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

    left = e.op("transpose", x=a, perm=[1, 0]) if a_transpose else e.plain(a)
    if not (b_transpose and e.is_constant(b)):
        product = e.op("matmul", x=left, y=e.op("transpose", x=b, perm=[1, 0]) if b_transpose else b)
    elif alpha == beta == 1 and c is not None and e.is_constant(c) and c.sizes == b.sizes[:1]:
        return _times_transpose(e, left, b, c)
    else:
        product = _times_transpose(e, left, b)
    return scaled(product, alpha) if c is None else e.op("add", x=scaled(product, alpha), y=scaled(c, beta))


def packed_weight(e: Emitter, b: Value, scales: Value, bits: int, zero_points: Value | None) -> Compressed:
    """That of a `_matmul_packed`, as `[outputs, inputs]`."""
    columns, blocks = scales.sizes
    middle = np.full(scales.sizes, 2 ** (bits - 1), np.uint8)
    zeros = middle if zero_points is None else unpacked(e.elements(zero_points), bits)[:, :blocks]
    integers = unpacked(e.elements(b), bits).reshape(columns, -1)
    return Compressed(integers, e.elements(scales), zeros, "uint8" if bits == 8 else "uint4")


def _matmul_packed(
    e: Emitter, a: Value, b: Value, scales: Value, bits: int, accuracy_level: int, zero_points: Value | None = None
) -> Var:
    weight = packed_weight(e, b, scales, bits, zero_points)
    return _times_transpose(e, e.plain(a), e.value(weight, weight.integers.shape, a.data_type))


def _matmul_integer(e: Emitter, a: Value, b: Value, **zero_points: Value) -> Var:
    """Core ML fails to load an int32 `matmul`. Its integers have no more bits than float32 in any case."""
    return e.cast(e.op("matmul", x=e.held_as(a, "float32"), y=e.held_as(b, "float32")), "int32")


def _pool(op: str, **fixed: bool) -> Lowering:
    def lower(e: Emitter, input: Value, layout: str, padding: Sizes, output_sizes: Sizes, **window: Sizes) -> Var:
        pad = windows.whole_window_padding(input.shape[2:], padding, output_sizes, **window)
        if window["window_dimensions"] == input.shape[2:] and not any(pad):  # The Neural Engine has no large windows.
            return e.op("reduce_mean" if op == "avg_pool" else "reduce_max", x=input, axes=[2, 3], keep_dims=True)
        sizes, strides = window["window_dimensions"], window["strides"]
        return e.op(op, x=input, kernel_sizes=sizes, strides=strides, pad_type="custom", pad=pad, **fixed)

    return lower


def _resample2d(e: Emitter, input: Value, mode: str, axes: Sizes, sizes: Sizes) -> Var:
    height, width = (dict(zip(axes, sizes))[axis] // input.shape[axis] for axis in (2, 3))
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


def _rms_norm(e: Emitter, input: Value, scale: Value, epsilon: float, axis: int = -1) -> Var:
    """Each row is first divided by its largest magnitude, since the square of 256 overflows float16."""
    floor = e.number(epsilon**0.5, input)
    largest = e.op("maximum", x=e.op("reduce_max", x=e.op("abs", x=input), axes=[axis], keep_dims=True), y=floor)
    x, floor = (e.op("real_div", x=dividend, y=largest) for dividend in (input, floor))
    mean = e.op("reduce_mean", x=e.op("mul", x=x, y=x), axes=[axis], keep_dims=True)
    deviation = e.op("sqrt", x=e.op("add", x=mean, y=e.op("mul", x=floor, y=floor)))
    return e.op("mul", x=e.op("real_div", x=x, y=deviation), y=scale)


def _quantization(e: Emitter, scale: Value, zero_point: Value) -> dict[str, Any]:
    axis = next((axis for axis, size in enumerate(scale.sizes) if size > 1), None)
    scales, zeros = (e.elements(value).reshape(() if axis is None else -1) for value in (scale, zero_point))
    return {"scale": e.number(scales, scale), "zero_point": zeros[()], "axis": axis}


def _quantize_linear(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Var:
    return e.op("quantize", input=input, output_dtype=zero_point.data_type, **_quantization(e, scale, zero_point))


def _dequantize_linear(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Var | Constant:
    if all(map(e.is_constant, (input, scale, zero_point))):
        array, scales, zeros = (np.atleast_1d(e.elements(value)) for value in (input, scale, zero_point))
        if input.data_type != "int32":
            return Compressed(array, scales, zeros, input.data_type)
        return ((array.astype(np.float64) - zeros) * scales).astype(np.float32)  # A bias, which has to be a constant.
    if input.data_type == "int32":
        steps = e.op("sub", x=e.held_as(input, "float32"), y=e.held_as(zero_point, "float32"))
        return e.op("mul", x=steps, y=scale)
    held = e.held_as(input, "uint8" if input.data_type[0] == "u" else "int8")
    return e.op("dequantize", input=held, **_quantization(e, scale, zero_point))


_UNARY = "abs ceil cos elu erf exp floor leaky_relu relu sigmoid sign sin softsign sqrt tan tanh"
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
    "_arange": lambda e, count: e.op("range_1d", start=0, end=e.op("squeeze", x=e.sizes([count])), step=1),
    "_dimensions": lambda e, values: e.op("identity", x=e.sizes(values)),
    "_matmul_integer": _matmul_integer,
    "_matmul_packed": _matmul_packed,
    "_rms_norm": _rms_norm,
    "_top_k": lambda e, input, k, axis, largest: e.op("topk", x=input, k=k, axis=axis, ascending=not largest),
    "_update_slice": _update_slice,
    "arg_max": _find("reduce_argmax"),
    "arg_min": _find("reduce_argmin"),
    "average_pool2d": _pool("avg_pool", exclude_padding_from_average=True),
    "batch_normalization": _normalization("batch_norm"),
    "cast": _cast,
    "clamp": _clamp,
    "concat": lambda e, inputs, axis: e.op("concat", values=[e.plain(x) for x in inputs], axis=axis),
    "conv2d": conv2d,
    "conv_transpose2d": conv_transpose2d,
    "cumulative_sum": _cumulative_sum,
    "dequantize_linear": _dequantize_linear,
    "div": _div,
    "expand": _expand,
    "gather": _gather,
    "gather_elements": lambda e, input, indices, axis: e.op("gather_along_axis", x=input, indices=indices, axis=axis),
    "gather_nd": _gather_nd,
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
    "softplus": _softplus,
    "split": lambda e, input, splits, axis: (
        e.op("split", x=input, split_sizes=splits, axis=axis) if len(splits) > 1 else e.plain(input)
    ),
    "tile": lambda e, input, repetitions: e.op("tile", x=input, reps=repetitions),
    "transpose": _transpose,
    "where": _where,
}
