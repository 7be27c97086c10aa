"""Kernels of the private operators for a transformer's parts."""

import numpy as np

from ..ir.data_types import Array
from .table import KernelTable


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
KERNELS.computing(_attention=_attention, _gelu_tanh=_gelu_tanh, _rms_norm=_rms_norm, _rotary=_rotary)
