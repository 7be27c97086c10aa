"""Kernels of the private operators on quantised operands."""

import numpy as np

from ..ir.data_types import Array
from .table import KernelTable


def _dynamic_quantize(input: Array) -> list[Array]:
    lowest, highest = input.min(initial=0), input.max(initial=0)
    scale = (highest - lowest) / np.float32(255) if highest > lowest else np.float32(1)
    zero_point = np.rint(np.clip(-lowest / scale, 0, 255))
    return [np.clip(np.rint(input / scale) + zero_point, 0, 255), np.asarray(scale), np.asarray(zero_point)]


def _matmul_integer(a: Array, b: Array, a_zero_point: Array, b_zero_point: Array) -> Array:
    # float64 holds these sums exactly, and unlike integers it has a fast matrix product.
    return ((a.astype(np.float64) - a_zero_point) @ (b.astype(np.float64) - b_zero_point)).astype(np.int64)


def _matmul_packed(
    a: Array, b: Array, scales: Array, bits: int, accuracy_level: int, zero_points: Array | None = None
) -> Array:
    def unpacked(packed: Array) -> Array:
        values = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) % 2**bits if bits < 8 else packed
        return values.reshape(*packed.shape[:-1], -1).astype(np.float64)

    zeros = np.full(scales.shape, 2 ** (bits - 1)) if zero_points is None else unpacked(zero_points)[:, : b.shape[1]]
    weights = ((unpacked(b) - zeros[..., None]) * scales[..., None]).reshape(b.shape[0], -1)
    return a @ weights[:, : a.shape[-1]].T


KERNELS = KernelTable()
KERNELS.exact(_dynamic_quantize=_dynamic_quantize, _matmul_integer=_matmul_integer)
KERNELS.computing(_matmul_packed=_matmul_packed)
