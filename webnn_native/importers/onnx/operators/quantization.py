"""Quantised operators. The `QLinear` ones become dequantise, operator, quantise, which backends fuse again."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ....ir import data_types, dims
from ....ir.graph import Value
from ....ops import MLOperand
from ....ops.movement import with_size
from ....passes.legalize.decompositions.movement import take
from ..node import OnnxNode, Unsupported, lowers, refuse_type
from ..tensors import Tensor, type_name
from .elementwise import converted
from .images import convolve, pool
from .matrix import gemm, product
from .reduction import softmax_like

_EXACT_MAGNITUDE = (1 << 24) // 255  # Weights that add up to this give exact sums in float32, with any bytes.


def _parameters(
    n: OnnxNode,
    x: MLOperand,
    scale: MLOperand,
    zero_point: MLOperand | None,
    integer_type: str,
    axis: int = 1,
    block: int = 0,
) -> tuple[MLOperand, MLOperand]:
    """The scale and zero point at the input's rank, as WebNN takes them."""
    b, rank = n.b, len(x.shape)
    if zero_point is None:
        zero_point = b.constant(np.zeros(dims.numbers(scale.shape), np.int8), integer_type)
    if dims.product(scale.shape) == 1:
        shape: dims.Shape = (1,) * rank
    elif len(scale.shape) == 1 and not block:
        shape = with_size((1,) * rank, n.axes([axis], rank)[0], scale.shape[0])
    else:
        shape = (1,) * (rank - len(scale.shape)) + scale.shape
    parameters = [_reshaped(n, parameter, shape) for parameter in (scale, zero_point)]
    if block and dims.product(shape) != 1:
        (axis,) = n.axes([axis], rank)
        if (size := dims.number(x.shape[axis])) != shape[axis] * block:  # WebNN has no short last block.
            held = [
                converted(b, parameter, "int8") if parameter.data_type in data_types.NIBBLES else parameter
                for parameter in parameters
            ]
            parameters = [
                converted(b, take(b, wide, axis, np.arange(size) // block), p.data_type)
                for wide, p in zip(held, parameters)
            ]
    return parameters[0], parameters[1]


def _reshaped(n: OnnxNode, x: MLOperand, shape: dims.Shape) -> MLOperand:
    """As `reshape`, but for 4-bit values too."""
    if x.shape == shape:
        return x
    if x._value.weight is not None and dims.product(x.shape) == dims.product(shape):
        return n.b.operand(Value.of(x._value.weight.reshaped(dims.numbers(shape))))
    if x.data_type in data_types.NIBBLES:
        return n.b.cast(n.b.reshape(n.b.cast(x, "int8"), shape), x.data_type)
    return n.b.reshape(x, shape)


def _dequantized(n: OnnxNode, index: int, axis: int = 1, block: int = 0) -> MLOperand:
    """The input at `index`, by the scale and zero point that follow it."""
    x = n[index]
    return n.b.dequantize_linear(x, *_parameters(n, x, n[index + 1], n.optional(index + 2), x.data_type, axis, block))


def _quantized(
    n: OnnxNode, y: MLOperand, scale_index: int, default_type: str, axis: int = 1, block: int = 0
) -> MLOperand:
    scale = n[scale_index]
    y = converted(n.b, y, scale.data_type)
    return n.b.quantize_linear(y, *_parameters(n, y, scale, n.optional(scale_index + 1), default_type, axis, block))


def _output_type(n: OnnxNode, default: str) -> str:
    type = type_name(n.attribute("output_dtype")) if n.attribute("output_dtype", 0) else default
    return type if type in data_types.ALL else refuse_type(type)


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(n: OnnxNode) -> MLOperand:
    return _quantized(n, n[0], 1, _output_type(n, "uint8"), n.attribute("axis", 1), n.attribute("block_size", 0))


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(n: OnnxNode) -> MLOperand:
    y = _dequantized(n, 0, n.attribute("axis", 1), n.attribute("block_size", 0))
    return converted(n.b, y, _output_type(n, y.data_type))


@lowers("DynamicQuantizeLinear")
def _dynamic_quantize_linear(n: OnnxNode) -> list[MLOperand]:
    return n.b._dynamic_quantize(converted(n.b, n[0], "float32"))


def integer_matmul(
    n: OnnxNode, a: MLOperand, b: MLOperand, a_zero: MLOperand | None, b_zero: MLOperand | None
) -> MLOperand:
    a_zero, b_zero = a_zero or n.b.constant(0, a.data_type), b_zero or n.b.constant(0, b.data_type)
    if dims.product(a_zero.shape) != 1 or dims.product(b_zero.shape[:-1]) != 1:
        raise Unsupported("with a zero point for each row or each matrix")
    zeros = _reshaped(n, a_zero, ()), _reshaped(n, b_zero, () if dims.product(b_zero.shape) == 1 else b_zero.shape[-1:])
    return product(n.b, a, b, lambda left, right: n.b._matmul_integer(left, right, *zeros))


@lowers("MatMulInteger")
def _matmul_integer(n: OnnxNode) -> MLOperand:
    return integer_matmul(n, n[0], n[1], n.optional(2), n.optional(3))


@lowers("com.microsoft.DynamicQuantizeMatMul", "com.microsoft.MatMulIntegerToFloat")
def _matmul_integer_to_float(n: OnnxNode) -> MLOperand:
    if n.op == "DynamicQuantizeMatMul":
        a, a_scale, a_zero = n.b._dynamic_quantize(n[0])
        total, scale, bias = integer_matmul(n, a, n[1], a_zero, n.optional(3)), a_scale * n[2], n.optional(4)
    else:
        total, scale, bias = integer_matmul(n, n[0], n[1], n.optional(4), n.optional(5)), n[2] * n[3], n.optional(6)
    y = converted(n.b, n.b.cast(total, "float32") * converted(n.b, scale, "float32"), scale.data_type)
    return y if bias is None else y + bias


@lowers("ConvInteger")
def _conv_integer(n: OnnxNode) -> MLOperand:
    """In float32, over as many channels at a time as keep every sum exact."""

    def centered(index: int) -> MLOperand:
        x, zero_point = n[index], n.optional(index + 2)
        ones = n.b.constant(np.ones(dims.numbers(zero_point.shape) if zero_point else (), np.float32))
        return n.b.dequantize_linear(x, *_parameters(n, x, ones, zero_point, x.data_type, axis=0))

    x, kernel, sizes = centered(0), centered(1), _exact_channel_counts(n)
    parts = zip(n.b.split(x, sizes, axis=1), n.b.split(kernel, sizes, axis=1)) if len(sizes) > 1 else [(x, kernel)]
    return functools.reduce(n.b.add, (n.b.cast(n.b.round_even(convolve(n, *part, None)), "int32") for part in parts))


def _exact_channel_counts(n: OnnxNode) -> list[int]:
    outputs, channels, *window = dims.numbers(n.shape(1))
    magnitudes = np.full((1, channels), 255 * math.prod(window))
    if magnitudes.sum() > _EXACT_MAGNITUDE and all(n.tensor(index).is_constant for index in (1, 3) if n.has(index)):
        zero_points = n.numbers(3).astype(np.int16).reshape(-1, 1, 1) if n.has(3) else np.int16(0)
        magnitudes = np.abs(n.numbers(1).reshape(outputs, channels, -1) - zero_points).sum(2)
    step = channels
    while np.add.reduceat(magnitudes, range(0, channels, step), 1).max() > _EXACT_MAGNITUDE:
        if step == 1 or n.attribute("group", 1) > 1:
            raise Unsupported("whose sums may be too large for float32")
        step = (step + 1) // 2
    return [min(step, channels - start) for start in range(0, channels, step)]


def _bias(n: OnnxNode, index: int, scale: MLOperand) -> MLOperand | None:
    if (bias := n.optional(index)) is None:
        return None
    return n.b.dequantize_linear(bias, *_parameters(n, bias, scale, None, "int32", axis=-1))


@lowers("QLinearConv")
def _qlinear_conv(n: OnnxNode) -> MLOperand:
    return _quantized(
        n, convolve(n, _dequantized(n, 0), _dequantized(n, 3, axis=0), _bias(n, 8, n[1] * n[4])), 6, "uint8"
    )


@lowers("QLinearMatMul")
def _qlinear_matmul(n: OnnxNode) -> MLOperand:
    def wide(index: int, axis: int) -> MLOperand:
        x = n[index]
        return n.b.dequantize_linear(
            x, *_parameters(n, x, converted(n.b, n[index + 1], "float32"), n[index + 2], x.data_type, axis)
        )

    y = product(n.b, wide(0, -2), wide(3, -1))
    return n.b.quantize_linear(y, *_parameters(n, y, converted(n.b, n[6], "float32"), n[7], "uint8"))


@lowers("com.microsoft.QGemm")
def _qgemm(n: OnnxNode) -> MLOperand:
    weights = _dequantized(n, 3, axis=0 if n.attribute("transB", 0) else 1)
    y = gemm(n, _dequantized(n, 0), weights, _bias(n, 6, n[1] * n[4] * n.attribute("alpha", 1.0)))
    return _quantized(n, y, 7, n[0].data_type) if n.has(7) else y


@lowers("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _qlinear_binary(n: OnnxNode) -> MLOperand:
    combine = n.b.add if n.op == "QLinearAdd" else n.b.mul
    return _quantized(n, combine(_dequantized(n, 0), _dequantized(n, 3)), 6, n[0].data_type)


@lowers("com.microsoft.QLinearConcat")
def _qlinear_concat(n: OnnxNode) -> MLOperand:
    parts = [_dequantized(n, index) for index in range(2, len(n.inputs), 3)]
    return _quantized(n, n.b.concat(parts, n.axis(rank=len(parts[0].shape))), 0, n[2].data_type)


@lowers("com.microsoft.QLinearWhere")
def _qlinear_where(n: OnnxNode) -> Tensor:
    y = _quantized(n, n.b.where(n[0], _dequantized(n, 1), _dequantized(n, 4)), 7, n[1].data_type)
    return Tensor(y.data_type, y.shape, operand=y)


_QLINEAR_UNARY: dict[str, Callable[[OnnxNode, MLOperand], MLOperand]] = {
    "QLinearAveragePool": lambda n, x: pool(n, x, "AveragePool"),
    "QLinearGlobalAveragePool": lambda n, x: n.b.reduce_mean(x, axes=range(2, len(x.shape)), keep_dimensions=True),
    "QLinearLeakyRelu": lambda n, x: n.b.leaky_relu(x, alpha=n.attribute("alpha", 0.01)),
    "QLinearSigmoid": lambda n, x: n.b.sigmoid(x),
    "QLinearSoftmax": lambda n, x: softmax_like(n, x, "Softmax", n.attribute("opset"), -1),
}


@lowers(*(f"com.microsoft.{op}" for op in _QLINEAR_UNARY))
def _qlinear_unary(n: OnnxNode) -> MLOperand:
    n.refuse(channels_last=0)
    return _quantized(n, _QLINEAR_UNARY[n.op](n, _dequantized(n, 0)), 3, n[0].data_type)


@lowers("com.microsoft.MatMulNBits")
def _matmul_nbits(n: OnnxNode) -> MLOperand:
    n.refuse(weight_prepacked=0)
    n.refuse_inputs(g_idx=4)
    bits, block, columns = n.attribute("bits", 4), n.attribute("block_size"), n.attribute("N")
    blocks, zero_points = dims.ceil_divide(n.attribute("K"), block), n.optional(3)
    if bits not in (2, 4, 8) or (zero_points is not None and zero_points.data_type != "uint8"):
        raise Unsupported(f"with {bits} bits, or zero points that are not packed")
    if zero_points is not None:
        zero_points = _reshaped(n, zero_points, (columns, dims.ceil_divide(blocks * bits, 8)))
    packed, scales = _reshaped(n, n[1], (columns, blocks, block * bits // 8)), _reshaped(n, n[2], (columns, blocks))
    y = n.b._matmul_packed(n[0], packed, scales, bits, n.attribute("accuracy_level", 0), zero_points)
    return y + n[5] if n.has(5) else y


@lowers("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(n: OnnxNode) -> MLOperand:
    """An embedding table. Only the rows that are gathered are unpacked."""
    b, rank, block = n.b, len(n.shape()), n.attribute("block_size", 128)
    if (*n.axes([n.attribute("gather_axis", 0)]), *n.axes([n.attribute("quantize_axis", 1)]), rank) != (0, 1, 2):
        raise Unsupported("on anything but the rows of a matrix")
    type = n.tensor(0).type
    bits = 4 if type in data_types.NIBBLES else n.attribute("bits", 4)

    def rows(index: int) -> MLOperand:
        """As int32, one value an element."""
        table, (count, width) = n[index], n.shape(index)
        if type in data_types.NIBBLES:
            if table._value.weight is None or width % 2:
                return b.gather(b.cast(table, "int32"), n[1])
            table = b.constant(table._value.weight.stored_bytes().reshape(dims.number(count), -1), copy=False)
        read = b.cast(b.gather(table, n[1]), "int32")
        shifted = b.reshape(read, [*read.shape, 1]) / [1 << shift for shift in range(0, 8, bits)]
        values = shifted - shifted / (1 << bits) * (1 << bits)
        signed = values - values / 8 * 16 if type == "int4" else values
        return b.reshape(signed, [*read.shape[:-1], read.shape[-1] * (8 // bits)])

    values, scales = rows(0), b.gather(n[2], n[1])
    last, blocks = len(values.shape) - 1, np.arange(dims.number(values.shape[-1])) // block
    centred = values - (take(b, rows(3), last, blocks) if n.has(3) else 1 << bits - 1 if type == "uint8" else 0)
    return b.cast(centred, scales.data_type) * take(b, scales, last, blocks)
