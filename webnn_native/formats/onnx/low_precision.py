"""The quantised operators as ONNX nodes."""

from collections.abc import Sequence

import numpy as np

from ...ir import dims
from ...ir.data_types import NIBBLES, Array
from ...ir.graph import Value
from ...ir.weights import Derived, Weight
from ...passes.analysis.constants import transpose_of
from ...passes.analysis.quantization import Quantization
from ...passes.optimize.precision.integers import INT8_ACTIVATIONS
from ...passes.optimize.precision.packing import packed_int4
from .emitter import Emitter, Lowering, Operand, Sizes, direct, onnx_pads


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
        pads=onnx_pads(padding),
        strides=strides,
        dilations=dilations,
        group=groups,
    )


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


def _matmul_packed(
    e: Emitter, a: Value, b: Value, scales: Value, bits: int, accuracy_level: int, zero_points: Value | None = None
) -> str:
    columns, _, block_bytes = b.sizes
    sizes = {"K": dims.number(a.shape[-1]), "N": columns, "block_size": block_bytes * 8 // bits}
    return e.op(
        "com.microsoft.MatMulNBits", a, b, scales, zero_points, bits=bits, accuracy_level=accuracy_level, **sizes
    )


def _matmul_dynamic(e: Emitter, input: Value, weights: Value, scales: Value, bias: Value | None = None) -> str:
    assert weights.weight is not None and scales.weight is not None
    (columns, depth), blocks = weights.sizes, scales.sizes[1]
    if weights.data_type == "int4":
        return _matmul_packed(e, input, Value.of(packed_int4(weights.weight, blocks)), scales, 4, INT8_ACTIVATIONS)
    shift = 128 if weights.data_type == "uint8" else 0
    integers, row_scales, lowest_and_ones = e.once(("rows in 8 bits", input), lambda: _quantized_rows(e, input))
    product = e.op(
        "com.microsoft.MatMulIntegerToFloat",
        *(integers, Value.of(transpose_of(weights.weight))),
        *(row_scales, Value.of(scales.weight.reshaped((columns,)))),
        *(e.filled([], 0, "uint8"), e.filled([], shift, weights.data_type)),
    )

    def sums_and_bias(steps: Array, factors: Array, addend: Array | float = 0) -> Array:
        sums = (steps.sum(1, np.int64) - shift * depth) * factors[:, 0]
        return np.stack(np.broadcast_arrays(sums, addend)).astype(np.float32)

    sources = [value.weight for value in (weights, scales, bias) if value and value.weight]
    rest = Value.of(Derived(sums_and_bias, "sums and bias", sources, (2, columns), "float32"))
    # The kernel takes one zero point for all rows. So each row's own is made up for afterwards, along with the bias.
    return e.op("Reshape", e.op("Gemm", lowest_and_ones, rest, product), [*input.shape[:-1], columns])


def _quantized_rows(e: Emitter, x: Value) -> list[str]:
    """The integers, each row's scale, and for each row what the integer 0 stands for, with a 1 beside it.

    DynamicQuantizeLinear has one scale for the whole tensor, so a row's answer would depend on its batch.
    """
    rows, zero = e.op("Flatten", x, axis=x.rank - 1), e.filled([], 0, "float32")
    lowest = e.op("Min", e.op("ReduceMin", rows, [1]), zero)
    span = e.op("Sub", e.op("Relu", e.op("ReduceMax", rows, [1])), lowest)
    scales = e.op("Max", e.op("Div", span, e.filled([], 255, "float32")), e.filled([], 2.0**-126, "float32"))
    steps = e.op("Round", e.op("Div", lowest, scales))
    vectors = (e.op("Reshape", column, [-1]) for column in (scales, e.cast(e.op("Neg", steps), "uint8")))
    with_ones = e.op("Pad", e.op("Mul", steps, scales), [0, 0, 0, 1], e.filled([], 1, "float32"))
    return [e.op("QuantizeLinear", rows, *vectors, axis=0), scales, with_ones]


LOWERINGS: dict[str, Lowering] = {
    "_matmul_dynamic": _matmul_dynamic,
    "_dynamic_quantize": lambda e, input: e.op_with_outputs("DynamicQuantizeLinear", 3, input),
    "_matmul_integer": direct("MatMulInteger"),
    "_matmul_packed": _matmul_packed,
    "_quantized": _quantized_conv2d,
    "dequantize_linear": _quantization("DequantizeLinear"),
    "quantize_linear": _quantization("QuantizeLinear"),
}
