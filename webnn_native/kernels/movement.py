"""Kernels that move elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir.data_types import Array
from .table import KernelTable

Sizes = Sequence[int]


def _pad(input: Array, beginning_padding: Sizes, ending_padding: Sizes, mode: str, value: float) -> Array:
    widths = list(zip(beginning_padding, ending_padding))
    if not widths:
        return input
    if mode == "constant":
        return np.pad(input, widths, constant_values=np.array(value, input.dtype))
    return np.pad(input, widths, "edge" if mode == "edge" else "reflect")


def _slice(input: Array, starts: Sizes, sizes: Sizes, strides: Sizes) -> Array:
    return input[tuple(slice(start, start + size, stride) for start, size, stride in zip(starts, sizes, strides))]


def _in_range(indices: Array, size: Any) -> Array:
    return np.clip(indices.astype(np.int64), -size, size - 1)


def _coordinates(input: Array, indices: Array) -> tuple[Array, ...]:
    return tuple(_in_range(indices[..., axis], input.shape[axis]) for axis in range(indices.shape[-1]))


def _scatter_elements(input: Array, indices: Array, updates: Array, axis: int) -> Array:
    result = input.copy()
    np.put_along_axis(result, _in_range(indices, input.shape[axis]), updates, axis)
    return result


def _scatter_nd(input: Array, indices: Array, updates: Array) -> Array:
    result = input.copy()
    result[_coordinates(input, indices)] = updates
    return result


KERNELS = KernelTable()
KERNELS.exact(
    concat=lambda inputs, axis: np.concatenate(inputs, axis),
    expand=lambda input, new_shape: np.broadcast_to(input, new_shape),
    gather=lambda input, indices, axis: input.take(_in_range(indices, input.shape[axis]), axis),
    gather_elements=lambda input, indices, axis: np.take_along_axis(input, _in_range(indices, input.shape[axis]), axis),
    gather_nd=lambda input, indices: input[_coordinates(input, indices)],
    pad=_pad,
    reshape=lambda input, new_shape: input.reshape(new_shape),
    reverse=lambda input, axes: np.flip(input, axes),
    scatter_elements=_scatter_elements,
    scatter_nd=_scatter_nd,
    slice=_slice,
    split=lambda input, splits, axis: np.split(input, np.cumsum(splits[:-1], dtype=np.int64), axis),
    tile=lambda input, repetitions: np.tile(input, repetitions),
    transpose=lambda input, permutation: input.transpose(permutation),
    triangular=lambda input, upper, diagonal: np.triu(input, diagonal) if upper else np.tril(input, diagonal),
)
