"""Each operator as OpenVINO's nodes.

A lowering takes the emitter and then the arguments of the operator's method. The table says which nodes it is given.
"""

import math
from collections.abc import Sequence
from typing import Any

from ...ir import dims, windows
from ...ir.data_types import FLOATS
from ...ir.dims import Dim
from ...ir.graph import Value
from . import low_precision, recurrent, transformer
from .emitter import MATMULS, Emitter, Lowering, Operand, Port, direct, held_type, refined_quotient

Sizes = Sequence[int]


def _logic(op: str) -> Lowering:
    return lambda e, **operands: e.op(op, *map(e.boolean, operands.values()))


def _arithmetic(op: str) -> Lowering:
    def lower(e: Emitter, a: Value, b: Value) -> Port:
        def operand(x: Value, other: Value) -> Operand:
            is_apart = other not in e.varying and (_is_shifted(e, x) or (op == "Multiply" and _misreads(e, x, other)))
            port = e.rounded_here(x) if is_apart else e.port(x)
            # Where only a constant has the leading axes, OpenVINO may fuse it away and lose them.
            return e.unsqueeze(port, range(other.rank - x.rank)) if x in e.varying and x.rank < other.rank else port

        return e.op(op, operand(a, b), operand(b, a))

    return lower


def _is_shifted(e: Emitter, x: Value) -> bool:
    """Whether it is a float plus a constant. A matmul's bias does not count: what follows belongs in its kernel."""
    total = e.maker(x, "add", "sub")
    terms = [] if total is None or x.data_type not in FLOATS else [term for term in total.inputs if term in e.varying]
    products = (*MATMULS, "_matmul_dynamic", "_matmul_packed", "_round_bfloat16")
    return len(terms) == 1 and e.maker(terms[0], *products) is None


def _misreads(e: Emitter, x: Value, factor: Value) -> bool:
    """Whether OpenVINO would change the constant that `x` is multiplied by.

    It merges two factors in a row, even if that overflows, and takes anything near 1 / 6 for a hard sigmoid's.
    """
    if x.data_type not in FLOATS or x not in e.varying:
        return False
    if (product := e.maker(x, "mul")) and not e.varying.issuperset(product.inputs):
        return True
    is_scalar = dims.product(factor.shape) == 1
    return is_scalar and factor.weight is not None and 1e-6 < abs(factor.weight.array().item() - 1 / 6) < 1e-3


def _div(e: Emitter, a: Value, b: Value) -> Port:
    if a.data_type in FLOATS:
        return e.divide(a, b)

    def sign(x: Operand) -> Port:
        return e.op("Minimum", e.op("Maximum", x, -1), 1)

    # With a large divisor it may still be one too far from 0. The remainder's sign is then not the dividend's.
    quotient = refined_quotient(e, a, b, floors=False)
    rest = e.op("Subtract", a, e.op("Multiply", quotient, b))
    excess = e.op("Minimum", e.op("Multiply", sign(rest), sign(a)), 0)
    return e.op("Add", quotient, e.op("Multiply", excess, e.op("Multiply", sign(a), sign(b))))


def _cast(e: Emitter, input: Value, data_type: str) -> Port:
    converted = e.convert(input, held_type(data_type))
    return _rounded_to_float16(e, converted) if data_type == "float16" and e.rounds_float16 else converted


def _rounded_to_float16(e: Emitter, x: Port) -> Port:
    """OpenVINO drops a Convert to float16 inside a model, so the last 13 bits go by Veltkamp's splitting."""
    size = e.absolute(x)
    # In a sum near 0.75 the last bit is 2**-24, which is the step between subnormal float16 values.
    shift = e.op("Select", e.op("Less", size, 2.0**-14), 0.75, e.op("Multiply", x, 2.0**13))
    total = e.op("Add", x, shift)
    rounded = e.op("Subtract", total, e.op("Subtract", total, x))
    return e.op("Select", e.op("GreaterEqual", size, 65520.0), e.op("Multiply", x, math.inf), rounded)


def _clamp(e: Emitter, input: Value, min_value: float, max_value: float) -> Port:
    """Clamp is what a convolution absorbs, but it drops NaN. Maximum and Minimum keep one in their second operand."""
    if max_value == math.inf:
        return e.op("Maximum", float(min_value), input)
    if min_value == -math.inf:
        return e.op("Minimum", float(max_value), input)
    # On quantised values it would round the bounds to whole steps.
    x = e.rounded_here(input) if e.integer_kernels and _is_dequantized(e, input) else input
    return e.op("Clamp", x, min=float(min_value), max=float(max_value))


def _is_dequantized(e: Emitter, x: Value) -> bool:
    """Whether it is, but for a scale, a shift or a movement."""
    while node := e.maker(x, "add", "sub", "mul", "div", "max_pool2d", "relu", "reshape", "slice", "transpose"):
        if len(terms := e.varying.intersection(node.inputs)) != 1:
            return False
        (x,) = terms
    return e.maker(x, "concat", "dequantize_linear") is not None


def _prelu(e: Emitter, input: Value, slope: Value) -> Port:
    # A vector would be laid along the channels, and not along the last axis.
    return e.op("PRelu", input, e.reshape(slope, (1,) * (input.rank - slope.rank) + slope.shape))


def _reduce(op: str) -> Lowering:
    def lower(e: Emitter, input: Value, axes: Sizes, keep_dimensions: bool) -> Port:
        axes = sorted(axes)
        if all(input.shape[axis] == 1 for axis in axes):  # It would make this a reshape, and may misplace the axes.
            x = e.absolute(input) if op in ("ReduceL1", "ReduceL2") else e.port(input)
            return x if keep_dimensions else e.squeeze(x, axes)
        if e.maker(input, "reduce_mean", "reduce_sum"):  # It would merge the stages of a long sum again.
            return e.op(op, e.rounded_here(input), axes, keep_dims=keep_dimensions)
        if keep_dimensions and e.maker(input, "reshape"):  # It would move the reshape behind, and misplace the axes.
            return e.unsqueeze(e.op(op, input, axes, keep_dims=False), axes)
        return e.op(op, input, axes, keep_dims=keep_dimensions)

    return lower


def _top_k(e: Emitter, input: Value, k: Dim, axis: int, largest: bool) -> list[Port]:
    count = k if isinstance(k, int) else e.reshape([k], [])
    mode = "max" if largest else "min"
    return e.node(
        "TopK", input, count, axis=axis, mode=mode, sort="value", stable=True, index_element_type="i32"
    ).outputs()


def _find(largest: bool) -> Lowering:
    def lower(e: Emitter, input: Value, axis: int, keep_dimensions: bool, output_data_type: str) -> Port:
        _, positions = _top_k(e, input, 1, axis, largest)
        return positions if keep_dimensions else e.op("Squeeze", positions, [axis])

    return lower


def _gemm(
    e: Emitter,
    a: Value,
    b: Value,
    alpha: float,
    beta: float,
    a_transpose: bool,
    b_transpose: bool,
    c: Value | None = None,
) -> Port:
    def scaled(x: Operand, factor: float) -> Operand:
        return x if factor == 1 else e.op("Multiply", x, float(factor))

    product = scaled(e.op("MatMul", a, b, transpose_a=a_transpose, transpose_b=b_transpose), alpha)
    return product if c is None else e.op("Add", product, scaled(c, beta))


def _pads(padding: Sizes) -> dict[str, Any]:
    return {"pads_begin": list(padding[0::2]), "pads_end": list(padding[1::2])}


def _margin(e: Emitter, x: Value) -> int:
    """At most how much the pads that lead to `x` add on one side."""
    margin = 0
    while node := e.maker(x, "pad", "transpose", "reshape", "identity", "cast", "quantize_linear", "dequantize_linear"):
        if node.op == "pad":
            margin += max(*node.options["beginning_padding"], *node.options["ending_padding"])
        x = node.inputs[0]
    return margin


def _is_scaled_by_position(e: Emitter, image: Value) -> bool:
    """Whether it is a matmul with a constant that varies along another axis than the channels."""
    channels = 1
    while move := e.maker(image, "transpose"):
        image, channels = move.inputs[0], move.options["permutation"][channels]
    product = e.maker(image, "mul")
    factors = [] if product is None else [value for value in product.inputs if value not in e.varying]
    return any(size != 1 and axis != channels for f in factors for axis, size in enumerate(f.shape, 4 - f.rank))


def _convolution(op: str) -> Lowering:
    def lower(
        e: Emitter,
        input: Value,
        filter: Value,
        padding: Sizes,
        groups: int,
        input_layout: str,
        filter_layout: str,
        bias: Value | None = None,
        **sliding: Sizes,
    ) -> Port:
        x, kernel, sizes = e.port(input), e.port(filter), list(filter.shape)
        if _is_scaled_by_position(e, input):  # It would scale the filter instead, if the shapes happen to fit.
            x = e.rounded_here(x)
        reaches = dims.numbers(map(windows.reach, filter.sizes[2:], sliding["dilations"]))
        is_padded_apart = op == "Convolution" and any(pad >= reaches[i // 2] for i, pad in enumerate(padding))
        if is_padded_apart:  # Its rewrites of small filters forget padding that fills a whole window.
            x = e.rounded_here(e.op("Pad", x, [0, 0, *padding[0::2]], [0, 0, *padding[1::2]], 0.0, pad_mode="constant"))
            padding = [0] * 4
        elif op == "Convolution" and (margin := _margin(e, input)) and margin + max(padding) >= min(reaches):
            x = e.rounded_here(x)  # Otherwise it would merge that pad into such padding, and may crash.
        is_strided_pointwise = op == "Convolution" and sizes[2:] == [1, 1] and max(sliding["strides"]) > 1
        if is_strided_pointwise and e.maker(input, "transpose") and filter.weight is None:
            # With integer weights and channels last it becomes a matmul, which ignores the strides.
            x = e.op("Slice", x, [0, 0], [2**31 - 1] * 2, sliding["strides"], [2, 3])
            sliding["strides"] = (1, 1)
        window = {**sliding, **_pads(padding)}
        # A convolution in one dimension arrives between reshapes. Undoing them keeps a run of those in one layout.
        is_flat = input.shape[2] == sizes[2] == 1 and not any((*padding[:2], *sliding.get("output_padding", ())[:1]))
        if is_line := is_flat and not is_padded_apart and e.maker(input, "reshape") is not None:
            x, sizes = e.squeeze(x, [2]), [*sizes[:2], sizes[3]]
            window = {name: pair[1:] for name, pair in window.items()}
        if groups > 1:
            sizes[:1] = groups, sizes[0] // groups
        kernel = kernel if tuple(sizes) == filter.shape else e.reshape(kernel, sizes)
        y = e.op(op if groups == 1 else f"Group{op}", x, kernel, auto_pad="explicit", **window)
        if bias is not None:
            y = e.op("Add", y, e.reshape(bias, [1, *bias.shape, 1] if is_line else [1, *bias.shape, 1, 1]))
        return e.unsqueeze(y, [2]) if is_line else y

    return lower


def _pool(op: str, over_all: str, **attributes: Any) -> Lowering:
    def lower(
        e: Emitter,
        input: Value,
        layout: str,
        padding: Sizes,
        output_sizes: Sizes,
        window_dimensions: Sizes,
        strides: Sizes,
        dilations: Sizes,
    ) -> Port:
        if window_dimensions == input.shape[2:] and not any(padding):
            return e.op(over_all, input, [2, 3], keep_dims=True)
        pads = windows.whole_window_padding(
            input.shape[2:], padding, output_sizes, window_dimensions, strides, dilations
        )
        window = {
            "kernel": window_dimensions,
            "strides": strides,
            "rounding_type": "floor",
            "auto_pad": "explicit",
            **_pads(pads),
        }
        return e.op(op, input, opset=1, **window, **attributes)

    return lower


def _resample2d(e: Emitter, input: Value, mode: str, axes: Sizes, sizes: Sequence[Dim]) -> Port:
    return e.op(
        "Interpolate",
        input,
        [size for _, size in sorted(zip(axes, sizes))],
        sorted(axes),
        mode="linear_onnx" if mode == "linear" else "nearest",
        shape_calculation_mode="sizes",
        coordinate_transformation_mode="half_pixel",
        pads_begin=[0] * 4,
        pads_end=[0] * 4,
    )


def _normalized(e: Emitter, x: Value, axes: Sizes, epsilon: float) -> Port:
    return e.op("MVN", x, axes, normalize_variance=True, eps=epsilon, eps_mode="inside_sqrt")


def _affine(e: Emitter, x: Port, scale: Operand | None = None, bias: Operand | None = None) -> Port:
    scaled = x if scale is None else e.op("Multiply", x, scale)
    return scaled if bias is None else e.op("Add", scaled, bias)


def _instance_normalization(e: Emitter, input: Value, layout: str, epsilon: float, **affine: Value) -> Port:
    by_channel = {role: e.reshape(value, [1, *value.shape, 1, 1]) for role, value in affine.items()}
    return _affine(e, _normalized(e, input, [2, 3], epsilon), **by_channel)


def _layer_normalization(e: Emitter, input: Value, axes: Sizes, epsilon: float, **affine: Value) -> Port:
    return _affine(e, _normalized(e, input, axes, epsilon), **affine)


def _batch_normalization(
    e: Emitter, input: Value, mean: Value, variance: Value, axis: int, epsilon: float, **affine: Value
) -> Port:
    scale, bias = (affine.get(role) or e.op("Broadcast", n, mean.shape) for role, n in (("scale", 1.0), ("bias", 0.0)))
    return e.op("BatchNormInference", input, scale, bias, mean, variance, epsilon=epsilon)


def _pad(e: Emitter, input: Value, beginning_padding: Sizes, ending_padding: Sizes, mode: str, value: float) -> Port:
    filler = [e.filled(value, input.data_type)] if mode == "constant" else []
    return e.op("Pad", input, beginning_padding, ending_padding, *filler, pad_mode=mode.removesuffix("ion"))


def _reshape(e: Emitter, input: Value, new_shape: Sequence[Dim]) -> Port:
    if (axes := _added_axes(input.shape, new_shape)) is not None:
        return e.unsqueeze(input, axes)
    if (axes := _added_axes(new_shape, input.shape)) is not None:
        return e.squeeze(input, axes)
    # A constant shape costs no nodes at each run, and lets the runtime fuse: 0 copies a dimension, -1 takes the rest.
    pattern = [0 if input.shape[a : a + 1] == (d,) and not isinstance(d, int) else d for a, d in enumerate(new_shape)]
    named = [axis for axis, dim in enumerate(pattern) if not isinstance(dim, int)]
    if not named:
        return e.op("Reshape", input, pattern, special_zero=0 not in new_shape)
    if len([dim for dim in new_shape if not isinstance(dim, int)]) == 1:
        return e.reshape(input, [dim if isinstance(dim, int) else -1 for dim in new_shape])
    return e.reshape(input, new_shape)


def _added_axes(shape: Sequence[Dim], longer: Sequence[Dim]) -> list[int] | None:
    """The axes of size 1 that `longer` has more, if it differs in nothing else."""
    added: list[int] = []
    for axis, dim in enumerate(longer):
        if tuple(shape[axis - len(added) :][:1]) != (dim,):
            added.append(axis)
    return added if added and len(longer) - len(added) == len(shape) and all(longer[a] == 1 for a in added) else None


def _expand(e: Emitter, input: Value, new_shape: Sequence[Dim]) -> Port:
    return e.op("Broadcast", input, new_shape) if new_shape else e.port(input)  # A Broadcast to a scalar crashes.


def _transpose(e: Emitter, input: Value, permutation: Sizes) -> Port:
    if input.data_type != "int32" or input.rank != 4:
        return e.op("Transpose", input, permutation)
    # Two of these behind a convolution are both merged into its change of layout, which accounts for only one.
    moved = e.op("Transpose", e.unsqueeze(input, [4]), [*permutation, 4])
    return e.squeeze(moved, [4])


def _reverse(e: Emitter, input: Value, axes: Sizes) -> Port:
    return e.op("Slice", input, [-1] * len(axes), [-(2**31)] * len(axes), [-1] * len(axes), axes)


def _slice(e: Emitter, input: Value, starts: Sequence[Dim], sizes: Sequence[Dim], strides: Sizes) -> Port:
    cuts = [
        (start, start + size, stride, axis)
        for axis, (start, size, stride) in enumerate(zip(starts, sizes, strides))
        if size != input.shape[axis] or stride != 1
    ]
    return e.op("Slice", input, *zip(*cuts)) if cuts else e.port(input)


def _where(e: Emitter, condition: Value, true_value: Value, false_value: Value) -> Port:
    # Fused with the operator that makes its condition, it would choose between integers in float32.
    chooses = e.op("NotEqual", e.convert(condition, "int32"), 0) if true_value.data_type == "int32" else None
    return e.op("Select", e.boolean(condition) if chooses is None else chooses, true_value, false_value)


def _gather_elements(e: Emitter, input: Value, indices: Value, axis: int) -> Port:
    if not e.maker(input, "slice"):
        return e.op("GatherElements", input, indices, axis=axis)
    # OpenVINO drops a Slice from 0 that comes right before, whichever axis it cuts, and then finds the shapes wrong.
    last = [input.rank]
    return e.squeeze(e.op("GatherElements", e.unsqueeze(input, last), e.unsqueeze(indices, last), axis=axis), last)


def _scatter_elements(e: Emitter, input: Value, indices: Value, updates: Value, axis: int) -> Port:
    return e.op("ScatterElementsUpdate", input, indices, updates, axis, reduction="none", use_init_val=True)


_DIRECT = {
    "ceil": "Ceiling", "cos": "Cos", "equal": "Equal",
    "exp": "Exp", "floor": "Floor", "gather_nd": "GatherND", "greater": "Greater",
    "greater_or_equal": "GreaterEqual", "hard_swish": "HSwish",
    "lesser": "Less", "lesser_or_equal": "LessEqual", "matmul": "MatMul",
    "neg": "Negative", "not_equal": "NotEqual", "pow": "Power", "relu": "Relu",
    "scatter_nd": "ScatterNDUpdate", "sigmoid": "Sigmoid", "sign": "Sign", "sin": "Sin", "softmax": "Softmax",
    "softsign": "SoftSign", "sqrt": "Sqrt", "tan": "Tan", "tanh": "Tanh", "_swish": "Swish",
}  # fmt: skip

LOWERINGS: dict[str, Lowering] = {
    **{op: direct(name) for op, name in _DIRECT.items()},
    **low_precision.LOWERINGS,
    **recurrent.LOWERINGS,
    **transformer.LOWERINGS,
    "_arange": lambda e, count: e.op("Range", 0, e.reshape([count], []), 1, output_type="i32"),
    "_dimensions": lambda e, values: e.port(values),
    "_top_k": _top_k,
    "abs": lambda e, input: e.absolute(input),
    "add": _arithmetic("Add"),
    "arg_max": _find(largest=True),
    "arg_min": _find(largest=False),
    "average_pool2d": _pool("AvgPool", "ReduceMean", **{"exclude-pad": True}),
    "batch_normalization": _batch_normalization,
    "cast": _cast,
    "clamp": _clamp,
    "concat": lambda e, inputs, axis: e.op("Concat", *inputs, axis=axis),
    "conv2d": _convolution("Convolution"),
    "conv_transpose2d": _convolution("ConvolutionBackpropData"),
    "cumulative_sum": lambda e, input, axis, exclusive, reversed: e.op(
        "CumSum", input, axis, exclusive=exclusive, reverse=reversed
    ),
    "div": _div,
    "expand": _expand,
    "gather": lambda e, input, indices, axis: e.op("Gather", input, indices, axis),
    "gather_elements": _gather_elements,
    "gelu": direct("Gelu", approximation_mode="erf"),
    "gemm": _gemm,
    "identity": lambda e, input: e.port(input),
    "instance_normalization": _instance_normalization,
    "layer_normalization": _layer_normalization,
    "leaky_relu": lambda e, input, alpha: e.op("PRelu", input, e.reshape(float(alpha), [1])),
    # Otherwise log(exp(x) + 1) is fused into SoftPlus.
    "log": lambda e, input: e.op("Log", e.rounded_here(input) if e.maker(input, "add") else input),
    "logical_and": _logic("LogicalAnd"),
    "logical_not": _logic("LogicalNot"),
    "logical_or": _logic("LogicalOr"),
    "logical_xor": _logic("LogicalXor"),
    "max": _arithmetic("Maximum"),
    "max_pool2d": _pool("MaxPool", "ReduceMax"),
    "min": _arithmetic("Minimum"),
    "mul": _arithmetic("Multiply"),
    "pad": _pad,
    "prelu": _prelu,
    "reduce_l1": _reduce("ReduceL1"),
    "reduce_l2": _reduce("ReduceL2"),
    "reduce_max": _reduce("ReduceMax"),
    "reduce_mean": _reduce("ReduceMean"),
    "reduce_min": _reduce("ReduceMin"),
    "reduce_product": _reduce("ReduceProd"),
    "reduce_sum": _reduce("ReduceSum"),
    "resample2d": _resample2d,
    "reshape": _reshape,
    "reverse": _reverse,
    "round_even": direct("Round", mode="half_to_even"),
    "scatter_elements": _scatter_elements,
    "slice": _slice,
    "split": lambda e, input, splits, axis: e.node("VariadicSplit", input, axis, splits).outputs(),
    "sub": _arithmetic("Subtract"),
    "tile": lambda e, input, repetitions: e.op("Tile", input, repetitions),
    "transpose": _transpose,
    "where": _where,
}
