"""Quantised weights, which stay packed in the asset, and quantised activations."""

import numpy as np

from ...ir import dims
from ...ir.data_types import STORAGE
from ...ir.graph import Value
from ...ir.weights import Weight
from .emitter import Emitter, Lowering, unsigned
from .library import Tensor, ai


def _weight(value: Value) -> Weight:
    assert value.weight is not None
    return value.weight


def _decompressed(e: Emitter, steps: Tensor, scale: Value, zero_points: Tensor) -> Tensor:
    offsets = Weight.borrowing(np.zeros(scale.sizes, STORAGE[scale.data_type]), scale.data_type)
    return ai.blockwise_shift_scale(steps, e[scale], zero_points, e.stored(offsets))


def _parameters(e: Emitter, scale: Value, zero_point: Value) -> list[Tensor]:
    """Those of `quantize` and `dequantize`: scalars, or vectors along one axis."""
    axes = [axis for axis, size in enumerate(scale.sizes) if size != 1]
    shape = [scale.sizes[axis] for axis in axes]
    vectors = [e.stored(_weight(value), shape) for value in (scale, zero_point)]
    return [*vectors, e.constant(np.zeros(shape), scale.data_type), e.constant(axes[0] if axes else 0, "int32")]


def _quantize_linear(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Tensor:
    return ai.quantize(e[input], *_parameters(e, scale, zero_point))


def _dequantize_linear(e: Emitter, input: Value, scale: Value, zero_point: Value) -> Tensor:
    if input.weight is None:
        return ai.dequantize(e[input], *_parameters(e, scale, zero_point))
    return _decompressed(e, e.stored(input.weight), scale, e.stored(_weight(zero_point)))


def _matmul_packed(
    e: Emitter, a: Value, b: Value, scales: Value, bits: int, accuracy_level: int, zero_points: Value | None = None
) -> Tensor:
    (columns, blocks), data_type = scales.sizes, f"uint{bits}"
    zeros = np.full(scales.sizes, 2 ** (bits - 1), np.uint8)
    if zero_points is not None:  # Each row of these is padded to whole bytes.
        packed = _weight(zero_points)
        zeros[:] = packed.reinterpreted((columns, packed.shape[1] * 8 // bits), data_type).array()[:, :blocks]
    steps = e.stored(_weight(b), [columns, dims.number(a.shape[-1])], data_type)
    rows = _decompressed(e, steps, scales, e.stored(Weight.borrowing(zeros, data_type)))
    return ai.broadcasting_batch_matmul(e[a], ai.transpose(rows, unsigned(1, 0)))


def _matmul_integer(e: Emitter, a: Value, b: Value, **zero_points: Value) -> Tensor:
    return ai.broadcasting_batch_matmul(ai.cast(e[a], ai.int32), ai.cast(e[b], ai.int32))


LOWERINGS: dict[str, Lowering] = {
    "_matmul_integer": _matmul_integer,
    "_matmul_packed": _matmul_packed,
    "dequantize_linear": _dequantize_linear,
    "quantize_linear": _quantize_linear,
}
