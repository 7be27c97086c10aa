"""Rounds float weights to integers and scales. The integers are computed only when they are read."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....ir.data_types import Array
from ....ir.weights import Derived, Weight
from .rotation import rotated

INT4_BLOCK = 32
INT8_ACTIVATIONS = 4  # The `accuracy_level` at which a packed matmul rounds its other operand, as in MatMulNBits.
# Without VNNI, x86 multiplies bytes fastest with VPMADDUBSW, which adds each two neighbouring products in 16 bits and
# saturates. That cannot happen if the two weights add up to no more than this. Large weights are seldom neighbours, so
# this loses far less than keeping each to 7 bits.
PAIR_LIMIT = 128

_ELEMENTS_AT_ONCE = 1 << 18
_SAMPLED_ROWS = 16
_LEAST_SCALE = {"int8": float(np.finfo(np.float32).tiny), "int4": 2.0**-24}


class IntegerWeights(NamedTuple):
    """Symmetric, so there is no zero point. `scales` is `[rows, blocks]`, where a row is all but the first axis."""

    integers: Weight
    scales: Weight


def to_integers(weight: Weight, data_type: str, limits_pairs: bool = False, rotation: int = 1) -> IntegerWeights | None:
    """int8 with a scale for each row, or int4 with one for each block. None if it has to stay as it is.

    A weight that was dequantised from this very form gets its own integers back.
    """
    blocks = weight.shape[1] // INT4_BLOCK if data_type == "int4" else 1
    step = max(1, _ELEMENTS_AT_ONCE // math.prod(weight.shape[1:]))

    def parts(array: Array) -> Iterator[tuple[slice, Array]]:
        for start in range(0, len(array), step):
            rows = rotated(array[start : start + step].astype(np.float32, copy=False), rotation)
            yield slice(start, start + step), rows.reshape(len(rows), blocks, -1)

    def find_scales() -> Weight | None:
        values, scales = weight.array(), np.empty((weight.shape[0], blocks), np.float32)
        if analyses_signals(values):
            return None
        with np.errstate(all="ignore"):
            for part, rows in parts(values):
                found = scales_for(rows.min(2), rows.max(2), data_type)
                scales[part] = np.maximum(found, scales_for_pairs(rows[:, 0])) if limits_pairs else found
        return Weight.copying(scales, "float32") if np.isfinite(scales).all() else None

    how = f"rounded to {data_type}{' in pairs' * limits_pairs}{f' after a rotation of {rotation}' * (rotation > 1)}"
    if (noted := weight.noted(how, find_scales)) is None:
        return None
    scales = noted.array()
    lowest, highest = (-8, 7) if data_type == "int4" else (-127, 127)

    def rounded(array: Array) -> Array:
        integers = np.empty((len(array), blocks, array[0].size // blocks), np.int8)
        for part, rows in parts(array):
            steps = rows / scales[part, :, None]
            integers[part] = np.rint(steps, out=steps).clip(lowest, highest, out=steps)
        return integers

    return IntegerWeights(Derived(rounded, how, [weight], weight.shape, data_type), noted)


def analyses_signals(weights: Array) -> bool:
    """Whether these are a filter bank or a Fourier basis. A loud band would round the quiet ones beside it away."""
    rows = weights[:: len(weights) // _SAMPLED_ROWS + 1].astype(np.float64)
    rows = rows.reshape(len(rows), -1)
    if not np.isfinite(rows).all() or not len(rows := rows[rows.any(1)]):
        return False
    if rows.min() >= 0 and np.mean(rows < 1e-3 * rows.max(1, keepdims=True)) > 0.5:
        return True
    power = np.abs(np.fft.rfft(rows)) ** 2
    are_tones = np.sort(power)[:, -power.shape[1] // 8 :].sum(1) > 0.9 * power.sum(1)
    return bool(are_tones.all()) and len(set(power.argmax(1))) > max(len(rows) // 4, 1)


def largest_pairs(rows: Array) -> Array:
    """For each row, the largest magnitude of the sum of a weight at an even place and the next one."""
    step = max(1, _ELEMENTS_AT_ONCE // rows.shape[1])
    parts = (rows[start : start + step] for start in range(0, len(rows), step))
    return np.concatenate(
        [np.abs(np.add(part[:, :-1:2], part[:, 1::2], dtype=np.float32)).max(1, initial=0) for part in parts]
    )


def scales_for_pairs(rows: Array) -> Array:
    """The least that keep each row within `PAIR_LIMIT`, with a step to spare for rounding."""
    return largest_pairs(rows)[:, None] / np.float32(PAIR_LIMIT - 1)


def scales_for(lowest: Array, highest: Array, data_type: str) -> Array:
    if data_type == "int8":
        return np.maximum(np.maximum(-lowest, highest) / np.float32(127), np.float32(_LEAST_SCALE["int8"]))
    # Kernels want a positive scale. XNNPACK reads it as float16 and keeps it as bfloat16, so it is exact in both.
    needed = np.maximum(np.maximum(lowest / -8, highest / 7), np.float32(_LEAST_SCALE["int4"]))
    as_bfloat16 = ((needed.view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)
    return as_bfloat16.astype(np.float16).astype(np.float32)
