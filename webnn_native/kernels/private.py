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


def _update_slice(input: Array, update: Array, start: Array, axis: int) -> Array:
    result = input.copy()
    result.swapaxes(0, axis)[start[0] :][: update.shape[axis]] = update.swapaxes(0, axis)
    return result


KERNELS = KernelTable()
KERNELS.exact(
    _arange=lambda count: np.arange(count),
    _dimensions=lambda values: np.array(values),
    _last_positions=_last_positions,
    _top_k=_top_k,
    _update_slice=_update_slice,
)
KERNELS.computing(
    _swish=lambda input: input / (1 + np.exp(-input)),
)
