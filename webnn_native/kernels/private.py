"""Kernels of the operators beyond WebNN's."""

import numpy as np

from ..ir.data_types import Array
from .table import KernelTable


def _last_positions(input: Array, count: int) -> Array:
    positions = np.full(count, -1)
    np.maximum.at(positions, input, np.arange(input.size))
    return positions


def _top_k(input: Array, k: int, axis: int, largest: bool) -> list[Array]:
    # Inverting the bits reverses the order of integers, with no overflow at the lowest.
    keys = input if not largest else -input if input.dtype.kind == "f" else ~input
    indices = np.argsort(keys, axis, kind="stable").take(range(k), axis)
    return [np.take_along_axis(input, indices, axis), indices]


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


def _attention(query: Array, key: Array, value: Array, heads: int, scale: float, mask: Array | int = 0) -> Array:
    q, k, v = (x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (query, key, value))
    scores = q @ k.swapaxes(2, 3) * scale + mask
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return (weights / weights.sum(axis=3, keepdims=True) @ v).swapaxes(1, 2).reshape(*query.shape[:2], -1)


def _gelu_tanh(input: Array) -> Array:
    return input / (1 + np.exp(-np.sqrt(8 / np.pi) * (input + 0.044715 * input**3)))


def _rms_norm(input: Array, scale: Array, epsilon: float) -> Array:
    return input * scale / np.sqrt(np.square(input).mean(axis=-1, keepdims=True) + epsilon)


def _rotary(input: Array, positions: Array, cos: Array, sin: Array) -> Array:
    real, imaginary = np.split(input, 2, axis=3)
    turned = (real + 1j * imaginary) * (cos + 1j * sin)[positions][:, None]
    return np.concatenate([turned.real, turned.imag], axis=3)


KERNELS = KernelTable()
KERNELS.exact(
    _arange=lambda count: np.arange(count),
    _dimensions=lambda values: np.array(values),
    _dynamic_quantize=_dynamic_quantize,
    _last_positions=_last_positions,
    _matmul_integer=_matmul_integer,
    _top_k=_top_k,
)
KERNELS.computing(
    _attention=_attention,
    _gelu_tanh=_gelu_tanh,
    _rms_norm=_rms_norm,
    _rotary=_rotary,
    _matmul_packed=_matmul_packed,
    _swish=lambda input: input / (1 + np.exp(-input)),
)
