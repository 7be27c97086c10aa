"""Each operator as ONNX nodes of opset 21.

A lowering takes the emitter and then the arguments of the operator's method. The tables say which nodes it is given.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ...ir import dims, windows
from ...ir.data_types import NIBBLES
from ...ir.dims import Dim
from ...ir.graph import Value
from ...ir.weights import Weight
from ...passes.optimize.integer_kernels import Quantization
from .emitter import Boolean, Emitter, Operand

OPSET = 21

Sizes = Sequence[int]
Lowering = Callable[..., str | Boolean | list[str]]


def _direct(op: str) -> Lowering:
    """For an operator whose operands come in ONNX's order, and whose options have the names of its attributes."""

    def lower(e: Emitter, **arguments: Any) -> str:
        operands = [argument for argument in arguments.values() if isinstance(argument, Value)]
        return e.op(op, *operands, **{name: value for name, value in arguments.items() if not isinstance(value, Value)})

    return lower


def _test(op: str) -> Lowering:
    return lambda e, **operands: Boolean(e.op(op, *operands.values()))


def _logic(op: str) -> Lowering:
    return lambda e, **operands: Boolean(e.op(op, *map(e.boolean, operands.values())))


def _reduce(op: str) -> Lowering:
    return lambda e, input, axes, keep_dimensions: e.op(op, input, axes, keepdims=int(keep_dimensions))


def _find(op: str) -> Lowering:
    def lower(e: Emitter, input: Value, axis: int, keep_dimensions: bool, output_data_type: str) -> str:
        found = e.op(op, input, axis=axis, keepdims=int(keep_dimensions))
        return found if output_data_type == "int64" else e.cast(found, output_data_type)

    return lower


def _clamp(e: Emitter, input: Value, min_value: float, max_value: float) -> str:
    # Both bounds are always given: a missing one is the largest finite value, which would clip an infinity.
    return e.op("Clip", input, e.filled([], min_value, input.data_type), e.filled([], max_value, input.data_type))


def _cumulative_sum(e: Emitter, input: Value, axis: int, exclusive: bool, reversed: bool) -> str:
    return e.op("CumSum", input, e.filled([], axis, "int32"), exclusive=int(exclusive), reverse=int(reversed))


def _gemm(
    e: Emitter, a: Value, b: Value, a_transpose: bool, b_transpose: bool, c: Value | None = None, **factors: float
) -> str:
    return e.op("Gemm", a, b, c, transA=int(a_transpose), transB=int(b_transpose), **factors)


def _pads(padding: Sizes) -> list[int]:
    top, bottom, left, right = padding
    return [top, left, bottom, right]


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
    ) -> str:
        return e.op(
            op, input, filter, bias, kernel_shape=filter.sizes[2:], pads=_pads(padding), group=groups, **sliding
        )

    return lower


def _quantized_conv2d(
    e: Emitter,
    input: Value,
    filter: Value,
    parameters: Sequence[Quantization],
    result: Quantization,
    padding: Sizes,
    strides: Sizes,
    dilations: Sizes,
    groups: int,
    bias: Value | None = None,
    **_: str,
) -> str:
    def stored(found: Quantization, data_type: str) -> list[Value]:
        shape = () if found.per_tensor else (-1,)
        arrays = (found.scales, "float32"), (found.zero_points.astype(data_type), data_type)
        return [Value.of(Weight.copying(array.reshape(shape), name)) for array, name in arrays]

    operands = [
        input,
        *stored(parameters[0], input.data_type),
        filter,
        *stored(parameters[1], filter.data_type),
        *stored(result, input.data_type),
        bias,
    ]
    return e.op(
        "QLinearConv",
        *operands,
        kernel_shape=filter.sizes[2:],
        pads=_pads(padding),
        strides=strides,
        dilations=dilations,
        group=groups,
    )


def _pool(op: str) -> Lowering:
    def lower(
        e: Emitter,
        input: Value,
        layout: str,
        padding: Sizes,
        output_sizes: Sizes,
        window_dimensions: Sizes,
        strides: Sizes,
        dilations: Sizes,
    ) -> str:
        if window_dimensions == input.shape[2:] and not any(padding) and op != "LpPool":
            return e.op(f"Global{op}", input)
        pads = windows.whole_window_padding(
            input.shape[2:], padding, output_sizes, window_dimensions, strides, dilations
        )
        # The runtime copies the attributes to its quantised average pool, which has no dilations.
        dilated = {} if tuple(dilations) == (1, 1) else {"dilations": dilations}
        return e.op(op, input, kernel_shape=window_dimensions, pads=_pads(pads), strides=strides, **dilated)

    return lower


def _resample2d(e: Emitter, input: Value, mode: str, axes: Sizes, sizes: Sequence[Dim]) -> str:
    shape = [dict(zip(axes, sizes)).get(axis, size) for axis, size in enumerate(input.shape)]
    return e.op("Resize", input, None, None, shape, mode=mode.removesuffix("-neighbor"))


def _affine(
    e: Emitter, x: Value, shape: Sequence[Dim], scale: Value | None = None, bias: Value | None = None
) -> tuple[Operand, Operand]:
    return scale or e.filled(shape, 1, x.data_type), bias or e.filled(shape, 0, x.data_type)


def _batch_normalization(
    e: Emitter, input: Value, mean: Value, variance: Value, axis: int, epsilon: float, **affine: Value
) -> str:
    return e.op("BatchNormalization", input, *_affine(e, input, mean.shape, **affine), mean, variance, epsilon=epsilon)


def _instance_normalization(e: Emitter, input: Value, layout: str, epsilon: float, **affine: Value) -> str:
    return e.op("InstanceNormalization", input, *_affine(e, input, input.shape[1:2], **affine), epsilon=epsilon)


def _layer_normalization(
    e: Emitter, input: Value, axes: Sizes, epsilon: float, scale: Value | None = None, bias: Value | None = None
) -> str:
    factor = scale or e.filled(input.shape[axes[0] :], 1, input.data_type)
    return e.op("LayerNormalization", input, factor, bias, axis=-len(axes), epsilon=epsilon)


def quantization_attributes(x: Value, scale: Value) -> dict[str, int] | None:
    """How ONNX says which elements share a scale: all, those at one index of an axis, or blocks along one axis."""
    varying = [axis for axis, blocks in enumerate(scale.shape) if blocks != 1]
    coarser = [axis for axis, blocks in enumerate(scale.shape) if blocks != x.shape[axis]]
    if not varying:
        return {}
    if len(varying) == 1 and varying[0] not in coarser:
        return {"axis": varying[0]}
    if len(coarser) == 1 and x.rank > 1:
        return {"axis": coarser[0], "block_size": dims.number(x.shape[coarser[0]] // scale.shape[coarser[0]])}
    return None


def _quantization(op: str) -> Lowering:
    def lower(e: Emitter, input: Value, scale: Value, zero_point: Value) -> str:
        attributes = quantization_attributes(input, scale)
        assert attributes is not None
        shape = scale.sizes if "block_size" in attributes else (scale.sizes[attributes["axis"]],) if attributes else ()

        def parameter(value: Value) -> Operand:
            return e.op("Reshape", value, shape) if value.weight is None else Value.of(value.weight.reshaped(shape))

        if input.data_type in NIBBLES and input.weight is not None and zero_point.weight is not None:
            packed, packed_zero = e.stored(input.weight), e.stored(zero_point.weight.reshaped(shape))
            return e.op(op, packed, parameter(scale), packed_zero, **attributes)
        return e.op(op, input, parameter(scale), parameter(zero_point), **attributes)

    return lower


def _pad(e: Emitter, input: Value, beginning_padding: Sizes, ending_padding: Sizes, mode: str, value: float) -> str:
    filler = e.filled([], value, input.data_type) if mode == "constant" else None
    return e.op("Pad", input, [*beginning_padding, *ending_padding], filler, mode=mode.removesuffix("ion"))


def _reshape(e: Emitter, input: Value, new_shape: Sequence[Dim]) -> str:
    # A constant shape is cheaper, and lets the runtime fuse: 0 copies a dimension, and -1 takes what is left.
    named = [axis for axis, dim in enumerate(new_shape) if not isinstance(dim, int)]
    copies = all(axis < input.rank and input.shape[axis] == new_shape[axis] for axis in named)
    if copies or len(named) == 1:
        return e.op("Reshape", input, [dim if isinstance(dim, int) else 0 if copies else -1 for dim in new_shape])
    return e.op("Reshape", input, new_shape, allowzero=1)


def _matmul_packed(
    e: Emitter, a: Value, b: Value, scales: Value, bits: int, accuracy_level: int, zero_points: Value | None = None
) -> str:
    columns, _, block_bytes = b.sizes
    sizes = {"K": dims.number(a.shape[-1]), "N": columns, "block_size": block_bytes * 8 // bits}
    return e.op(
        "com.microsoft.MatMulNBits", a, b, scales, zero_points, bits=bits, accuracy_level=accuracy_level, **sizes
    )


def _reverse(e: Emitter, input: Value, axes: Sizes) -> str:
    return e.op("Slice", input, [-1] * len(axes), [-(2**63)] * len(axes), axes, [-1] * len(axes))


def _slice(e: Emitter, input: Value, starts: Sequence[Dim], sizes: Sequence[Dim], strides: Sizes) -> str:
    cuts = [
        (start, start + size, axis, stride)
        for axis, (start, size, stride) in enumerate(zip(starts, sizes, strides))
        if size != input.shape[axis] or stride != 1
    ]
    return e.op("Slice", input, *zip(*cuts)) if cuts else e.op("Identity", input)


def _triangular(e: Emitter, input: Value, upper: bool, diagonal: int) -> str:
    # A shader adds the diagonal to a row's number in 32 bits. Past the matrix, all diagonals mean the same.
    reach = max(size if isinstance(size, int) else 2**31 for size in input.shape[-2:])
    return e.op("Trilu", input, e.filled([], min(max(diagonal, -reach), reach), "int64"), upper=int(upper))


def _recurrent(op: str) -> Lowering:
    def lower(
        e: Emitter,
        input: Value,
        weight: Value,
        recurrent_weight: Value,
        hidden_size: int,
        direction: str,
        activations: Sequence[str],
        return_sequence: bool,
        **rest: Any,
    ) -> list[str]:
        biases = [
            rest.get(role) or e.filled(weight.shape[:2], 0, input.data_type) for role in ("bias", "recurrent_bias")
        ]
        sequence, *states = e.op_with_outputs(
            op,
            3 if op == "LSTM" else 2,
            *(input, weight, recurrent_weight, e.op("Concat", *biases, axis=1), None),
            *(rest.get("initial_hidden_state"), rest.get("initial_cell_state")),
            hidden_size=hidden_size,
            direction={"forward": "forward", "backward": "reverse", "both": "bidirectional"}[direction],
            activations=[name.capitalize() for name in activations] * weight.sizes[0],
            **({"linear_before_reset": int(rest["reset_after"])} if op == "GRU" else {}),
        )
        return [*states, sequence] if return_sequence else states

    return lower


_DIRECT = {
    "abs": "Abs", "add": "Add", "ceil": "Ceil", "cos": "Cos", "div": "Div", "elu": "Elu", "erf": "Erf", "exp": "Exp",
    "floor": "Floor", "gather": "Gather", "gather_elements": "GatherElements", "gather_nd": "GatherND", "gelu": "Gelu",
    "hard_sigmoid": "HardSigmoid", "identity": "Identity", "leaky_relu": "LeakyRelu", "log": "Log", "matmul": "MatMul",
    "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "pow": "Pow", "prelu": "PRelu", "reciprocal": "Reciprocal",
    "relu": "Relu", "round_even": "Round", "scatter_elements": "ScatterElements", "scatter_nd": "ScatterND",
    "sigmoid": "Sigmoid", "sign": "Sign", "sin": "Sin", "softmax": "Softmax", "softplus": "Softplus",
    "softsign": "Softsign", "sqrt": "Sqrt", "sub": "Sub", "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip

LOWERINGS: dict[str, Lowering] = {
    **{op: _direct(onnx_op) for op, onnx_op in _DIRECT.items()},
    "_arange": lambda e, count: e.op(
        "Range", e.filled([], 0, "int64"), e.op("Squeeze", [count]), e.filled([], 1, "int64")
    ),
    "_attention": lambda e, query, key, value, heads, scale, mask=None: e.op(
        "com.microsoft.MultiHeadAttention", query, key, value, None, None, mask, num_heads=heads, scale=scale
    ),
    "_gelu_tanh": lambda e, input: e.op("Gelu", input, approximate="tanh"),
    "_rms_norm": _direct("SimplifiedLayerNormalization"),
    "_rotary": _direct("com.microsoft.RotaryEmbedding"),
    "_dimensions": lambda e, values: e.name(values),
    "_dynamic_quantize": lambda e, input: e.op_with_outputs("DynamicQuantizeLinear", 3, input),
    "_matmul_integer": _direct("MatMulInteger"),
    "_matmul_packed": _matmul_packed,
    "_quantized": _quantized_conv2d,
    "_swish": lambda e, input: e.op("Mul", input, e.op("Sigmoid", input)),
    "_top_k": lambda e, input, k, axis, largest: e.op_with_outputs(
        "TopK", 2, input, [k], axis=axis, largest=int(largest)
    ),
    "arg_max": _find("ArgMax"),
    "arg_min": _find("ArgMin"),
    "average_pool2d": _pool("AveragePool"),
    "batch_normalization": _batch_normalization,
    "cast": lambda e, input, data_type: e.cast(input, data_type),
    "clamp": _clamp,
    "concat": lambda e, inputs, axis: e.op("Concat", *inputs, axis=axis),
    "conv2d": _convolution("Conv"),
    "conv_transpose2d": _convolution("ConvTranspose"),
    "cumulative_sum": _cumulative_sum,
    "dequantize_linear": _quantization("DequantizeLinear"),
    "equal": _test("Equal"),
    "expand": lambda e, input, new_shape: e.op("Expand", input, new_shape),
    "gemm": _gemm,
    "greater": _test("Greater"),
    "greater_or_equal": _test("GreaterOrEqual"),
    "gru": _recurrent("GRU"),
    "instance_normalization": _instance_normalization,
    "is_infinite": _test("IsInf"),
    "is_nan": _test("IsNaN"),
    "l2_pool2d": _pool("LpPool"),
    "layer_normalization": _layer_normalization,
    "lesser": _test("Less"),
    "lesser_or_equal": _test("LessOrEqual"),
    "logical_and": _logic("And"),
    "logical_not": _logic("Not"),
    "logical_or": _logic("Or"),
    "logical_xor": _logic("Xor"),
    "lstm": _recurrent("LSTM"),
    "max_pool2d": _pool("MaxPool"),
    "pad": _pad,
    "quantize_linear": _quantization("QuantizeLinear"),
    "reduce_l1": _reduce("ReduceL1"),
    "reduce_l2": _reduce("ReduceL2"),
    "reduce_log_sum": _reduce("ReduceLogSum"),
    "reduce_max": _reduce("ReduceMax"),
    "reduce_mean": _reduce("ReduceMean"),
    "reduce_min": _reduce("ReduceMin"),
    "reduce_product": _reduce("ReduceProd"),
    "reduce_sum": _reduce("ReduceSum"),
    "reduce_sum_square": _reduce("ReduceSumSquare"),
    "resample2d": _resample2d,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "split": lambda e, input, splits, axis: e.op_with_outputs("Split", len(splits), input, splits, axis=axis),
    "tile": lambda e, input, repetitions: e.op("Tile", input, repetitions),
    "transpose": lambda e, input, permutation: e.op("Transpose", input, perm=permutation),
    "triangular": _triangular,
    "where": lambda e, condition, true_value, false_value: e.op("Where", e.boolean(condition), true_value, false_value),
}
