"""Each operator as ONNX nodes of opset 21.

A lowering takes the emitter and then the arguments of the operator's method. The tables say which nodes it is given.
"""

from collections.abc import Sequence
from typing import Any

from ...ir import windows
from ...ir.dims import Dim
from ...ir.graph import Value
from . import low_precision, transformer
from .emitter import Boolean, Emitter, Lowering, Operand, Sizes, direct, onnx_pads

OPSET = 21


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
            op, input, filter, bias, kernel_shape=filter.sizes[2:], pads=onnx_pads(padding), group=groups, **sliding
        )

    return lower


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
        return e.op(op, input, kernel_shape=window_dimensions, pads=onnx_pads(pads), strides=strides, **dilated)

    return lower


def _resample2d(e: Emitter, input: Value, mode: str, axes: Sizes, sizes: Sequence[Dim]) -> str:
    shape = [dict(zip(axes, sizes)).get(axis, size) for axis, size in enumerate(input.shape)]
    if mode != "linear" and all(size == 2 * input.shape[axis] for axis, size in zip(axes, sizes)):
        # The same result, in the form for which ONNX Runtime has a kernel that is ten times as fast.
        return e.op(
            "Resize", input, None, None, shape, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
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
    **{op: direct(onnx_op) for op, onnx_op in _DIRECT.items()},
    **low_precision.LOWERINGS,
    **transformer.LOWERINGS,
    "_arange": lambda e, count: e.op(
        "Range", e.filled([], 0, "int64"), e.op("Squeeze", [count]), e.filled([], 1, "int64")
    ),
    "_dimensions": lambda e, values: e.name(values),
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
