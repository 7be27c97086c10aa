"""The quantised operators, in the forms from which OpenVINO finds its kernels for compressed weights and for int8."""

import numpy as np

from ...ir import dims
from ...ir.data_types import INTEGER_RANGE
from ...ir.graph import Value
from ...passes.analysis.quantization import quantization_of
from .emitter import Emitter, Lowering, Operand, Port

# float32 holds a sum of this many products of int8 values exactly.
_EXACT_TERMS = 1024


def _matmul_integer(e: Emitter, a: Value, b: Value, **zero_points: Value) -> Port:
    """OpenVINO multiplies int32 in float32 too, so a long sum is taken in parts."""
    depth, total = dims.number(a.shape[-1]), None
    parts = [min(_EXACT_TERMS, depth - start) for start in range(0, depth, _EXACT_TERMS)]
    factors = [
        e.node("VariadicSplit", e.convert(x, "float32"), axis, parts).outputs() for x, axis in ((a, -1), (b, -2))
    ]
    for left, right in zip(*factors):
        product = e.convert(e.op("MatMul", left, right), "int32")
        total = product if total is None else e.op("Add", total, product)
    return total


def _quantize_linear(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Port:
    lowest, highest = map(float, INTEGER_RANGE[zero_point.data_type])
    steps = e.op("Add", e.op("Round", e.divide(input, scale), mode="half_to_even"), e.convert(zero_point, "float32"))
    return e.convert(e.op("Clamp", steps, min=lowest, max=highest), zero_point.data_type)


def _dequantize_linear(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Port:
    if e.integer_kernels and (rounded := _fake_quantized(e, input, scale, zero_point)) is not None:
        return rounded
    # An axis that has blocks becomes two, so that the parameters broadcast.
    split = [(n, size // n) if n not in (1, size) else (size,) for n, size in zip(scale.sizes, input.shape)]
    shape = [size for sizes in split for size in sizes]
    blocks = [size for n, sizes in zip(scale.sizes, split) for size in (n, 1)[: len(sizes)]]
    steps = e.port(input) if input.weight is None else e.stored(input, dims.numbers(shape))
    assert zero_point.weight is not None
    zeros = e.stored(zero_point, blocks) if zero_point.weight.array().any() else None
    if zeros is not None and input in e.varying:
        steps, zeros = e.rounded_here(e.op("Subtract", *(e.convert(x, "float32") for x in (steps, zeros)))), None
    elif input.data_type == "int8" and input in e.varying:
        # Without VNNI the kernel for signed activations drops the last bit of each weight.
        steps = e.rounded_here(e.convert(steps, "float32"))
    y = _decompressed(e, steps, zeros, e.stored(scale, blocks))
    return y if len(shape) == input.rank else e.reshape(y, input.shape)


def _fake_quantized(e: Emitter, steps: Value, scale: Value, zero_point: Value) -> Port | None:
    """A quantise and the dequantise that undoes it, as the one node from which OpenVINO finds its int8 kernels."""
    quantize = e.maker(steps, "quantize_linear")
    found = None if quantize is None else quantization_of(quantize)
    if quantize is None or found is None or not found.per_tensor:
        return None
    own = [value.weight.identity() for value in (scale, zero_point) if value.weight]
    if own != [value.weight.identity() for value in quantize.inputs[1:] if value.weight]:
        return None
    ends = [float((end - found.zero_points[0]) * found.scales[0]) for end in INTEGER_RANGE[steps.data_type]]
    return e.once(steps, lambda: e.op("FakeQuantize", quantize.inputs[0], *ends, *ends, levels=256))


def _decompressed(e: Emitter, steps: Port, zeros: Operand | None, scales: Port) -> Port:
    """On constants, a matmul reads this pattern in its small form."""
    x = e.convert(steps, "float32")
    return e.op("Multiply", x if zeros is None else e.op("Subtract", x, e.convert(zeros, "float32")), scales)


def _product(e: Emitter, x: Value, weights: Value, data_type: str, scales: Value, zeros: Operand | None) -> Port:
    """`x` times the transpose of weights whose bytes hold `data_type`, with `[columns, blocks]` scales."""
    (columns, blocks), depth = scales.sizes, dims.number(x.shape[-1])
    lead = [columns, blocks][: 1 + (blocks > 1)]
    if isinstance(zeros, np.ndarray) and zeros.ndim:
        zeros = zeros.reshape(*lead, 1)
    rows = _decompressed(e, e.stored(weights, [*lead, depth // blocks], data_type), zeros, e.stored(scales, [*lead, 1]))
    return e.op("MatMul", x, e.reshape(rows, [columns, depth]) if blocks > 1 else rows, transpose_b=True)


def _matmul_dynamic(e: Emitter, input: Value, weights: Value, scales: Value) -> Port:
    zeros = np.array(128, np.uint8) if weights.data_type == "uint8" else None
    return _product(e, input, weights, weights.data_type, scales, zeros)


def _matmul_packed(
    e: Emitter, a: Value, b: Value, scales: Value, bits: int, accuracy_level: int, zero_points: Value | None = None
) -> Port:
    zeros = np.array(2 ** (bits - 1), np.uint8)
    if zero_points is not None and zero_points.weight is not None:
        zeros = zero_points.weight.array()
        zeros = np.stack([zeros & 15, zeros >> 4], -1).reshape(len(zeros), -1) if bits == 4 else zeros
        zeros = zeros[:, : scales.sizes[1]].copy()
    return _product(e, a, b, f"uint{bits}", scales, zeros)


LOWERINGS: dict[str, Lowering] = {
    "_matmul_dynamic": _matmul_dynamic,
    "_matmul_integer": _matmul_integer,
    "_matmul_packed": _matmul_packed,
    "_round_bfloat16": lambda e, input: e.port(input),  # The whole model is compiled for bfloat16 instead.
    "dequantize_linear": _dequantize_linear,
    "quantize_linear": _quantize_linear,
}
