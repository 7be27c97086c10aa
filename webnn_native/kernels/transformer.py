"""Kernels of the private operators for a transformer's parts."""

import numpy as np

from ..ir.data_types import Array
from .table import KernelTable


def _by_head(x: Array, width: int) -> Array:
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2)


def _attention(
    query: Array,
    key: Array,
    value: Array,
    heads: int,
    scale: float,
    causal: bool,
    softcap: float,
    mask: Array | int = 0,
) -> Array:
    width = query.shape[-1] // (heads if query.ndim == 3 else 1)
    q, k = _by_head(query, width), _by_head(key, width)
    v = _by_head(value, value.shape[-1] // k.shape[1])
    k, v = (np.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * scale
    scores = (np.tanh(scores / softcap) * softcap if softcap else scores) + mask
    scores = scores.astype(np.float32).astype(np.float64)  # A mask of -1e9 swamps a score, as on every runtime.
    length, positions = scores.shape[2:]
    if causal:
        scores = np.where(np.tri(length, positions, positions - length, bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return (weights / weights.sum(axis=3, keepdims=True) @ v).swapaxes(1, 2).reshape(len(q), length, -1)


def _cached_attention(
    query: Array,
    last_positions: Array,
    heads: int,
    key_heads: int,
    scale: float,
    capacity: int,
    window: int | None,
    softcap: float,
    key: Array | None = None,
    value: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    mask: Array | int = 0,
    interleaved: bool = False,
) -> list[Array]:
    packed = query if key is None or value is None else np.concatenate([query, key, value], axis=2)
    batch, length, width = *packed.shape[:2], packed.shape[2] // (heads + 2 * key_heads)
    q, k, v = np.split(_by_head(packed, width), [heads, heads + key_heads], axis=1)
    positions = np.clip(last_positions + 1 - length, 0, capacity - length)[:, None] + np.arange(length)
    if cos is not None and sin is not None:
        q, k = (_rotary(x, positions, cos, sin, interleaved) for x in (q, k))
    keys, values = np.zeros((2, batch, key_heads, capacity, width))
    for cache, past, new in ((keys, past_key, k), (values, past_value, v)):
        if past is not None:
            cache[:, :, : past.shape[2]] = past
        np.put_along_axis(cache, positions[:, None, :, None], new, axis=2)
    ages = positions[:, None, :, None] - np.arange(capacity)
    mask = np.where((ages >= 0) & (ages < (window or capacity)), mask, -np.inf)
    return [_attention(q, keys, values, heads, scale, False, softcap, mask), keys, values]


def _gelu_tanh(input: Array) -> Array:
    return input / (1 + np.exp(-np.sqrt(8 / np.pi) * (input + 0.044715 * input**3)))


def _rms_norm(input: Array, scale: Array, epsilon: float) -> Array:
    return input * scale / np.sqrt(np.square(input).mean(axis=-1, keepdims=True) + epsilon)


def _rotary(input: Array, positions: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    pairs, result = cos.shape[1], input.copy()
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turns = np.take(cos, positions, 0, mode="clip") + 1j * np.take(sin, positions, 0, mode="clip")
    turned = (input[..., real] + 1j * input[..., imaginary]) * turns[:, None]
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


KERNELS = KernelTable()
KERNELS.computing(
    _attention=_attention,
    _cached_attention=_cached_attention,
    _gelu_tanh=_gelu_tanh,
    _rms_norm=_rms_norm,
    _rotary=_rotary,
)
