"""Kernels of the private operators on quantised operands."""

from typing import Any

import numpy as np

from ..ir.data_types import Array
from . import images
from .table import KernelTable


def _dynamic_quantize(input: Array) -> list[Array]:
    lowest, highest = input.min(initial=0), input.max(initial=0)
    scale = (highest - lowest) / np.float32(255) if highest > lowest else np.float32(1)
    zero_point = np.rint(np.clip(-lowest / scale, 0, 255))
    return [np.clip(np.rint(input / scale) + zero_point, 0, 255), np.asarray(scale), np.asarray(zero_point)]


def _matmul_integer(a: Array, b: Array, a_zero_point: Array, b_zero_point: Array) -> Array:
    # float64 holds these sums exactly, and unlike integers it has a fast matmul.
    return ((a.astype(np.float64) - a_zero_point) @ (b.astype(np.float64) - b_zero_point)).astype(np.int64)


def unpacked_weights(bits: int, b: Array, scales: Array, zero_points: Array | None = None) -> Array:
    """The weights of `_matmul_packed`, with a row for each column of its result. The last block is still padded."""

    def unpacked(packed: Array) -> Array:
        values = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) % 2**bits if bits < 8 else packed
        return values.reshape(*packed.shape[:-1], -1).astype(np.int16)

    zeros = np.int16(2 ** (bits - 1)) if zero_points is None else unpacked(zero_points)[:, : b.shape[1], None]
    return ((unpacked(b) - zeros) * scales[..., None]).reshape(b.shape[0], -1)


def _matmul_packed(
    a: Array, b: Array, scales: Array, bits: int, accuracy_level: int, zero_points: Array | None = None
) -> Array:
    return a @ unpacked_weights(bits, b, scales, zero_points)[:, : a.shape[-1]].T


def _through_8_bits(x: Array, axes: tuple[int, ...]) -> Array:
    """Rounded to 256 steps that span 0 and the values along `axes`, as dynamic quantisation does it."""
    lowest, highest = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    step = np.where(highest > lowest, (highest - lowest) / 255, 1)
    zero_point = np.rint(-lowest / step)
    return (np.clip(np.rint(x / step) + zero_point, 0, 255) - zero_point) * step


def _matmul_dynamic(input: Array, weights: Array, scales: Array, bias: Array | float = 0, rounds: bool = True) -> Array:
    steps = weights.reshape(*scales.shape, -1).astype(np.float64) - (128 if weights.dtype == np.uint8 else 0)
    x = _through_8_bits(input, (-1,)) if rounds else input
    return x @ (steps * scales[..., None]).reshape(weights.shape).T + bias


def _conv2d_dynamic(input: Array, filter: Array, scales: Array, rounds: bool = True, **options: Any) -> Array:
    along_features = scales.reshape([-1 if axis == "o" else 1 for axis in options["filter_layout"]])
    x = _through_8_bits(input, (1, 2, 3)) if rounds else input
    return images.KERNELS["conv2d"].function(x, filter * along_features, **options)


def _round_bfloat16(input: Array) -> Array:
    import ml_dtypes  # Its import is slow.

    return input.astype(ml_dtypes.bfloat16).astype(np.float32)


KERNELS = KernelTable()
KERNELS.exact(_dynamic_quantize=_dynamic_quantize, _matmul_integer=_matmul_integer, _round_bfloat16=_round_bfloat16)
KERNELS.computing(_conv2d_dynamic=_conv2d_dynamic, _matmul_dynamic=_matmul_dynamic, _matmul_packed=_matmul_packed)
