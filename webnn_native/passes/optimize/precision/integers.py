"""Rounds float weights to integers and scales. The integers are computed only when they are read."""

from typing import NamedTuple

import numpy as np

from ....ir.data_types import Array
from ....ir.weights import Derived, Weight

INT4_BLOCK = 32
# Without VNNI, x86 multiplies bytes fastest with VPMADDUBSW, which adds each two neighbouring products in 16 bits and
# saturates. That cannot happen if the two weights add up to no more than this. Large weights are seldom neighbours, so
# this loses far less than keeping each to 7 bits.
PAIR_LIMIT = 128

_ELEMENTS_AT_ONCE = 1 << 20
_SAMPLED_ROWS = 16
_LEAST_SCALE = {"int8": float(np.finfo(np.float32).tiny), "int4": 2.0**-24}


class IntegerWeights(NamedTuple):
    """Symmetric, so there is no zero point. `scales` is `[rows, blocks]`, where a row is all but the first axis."""

    integers: Weight
    scales: Weight


def to_integers(weight: Weight, data_type: str, limits_pairs: bool = False) -> IntegerWeights | None:
    """int8 with a scale for each row, or int4 with one for each block. None if it has to stay as it is.

    A weight that was dequantised from this very form gets its own integers back.
    """
    blocks = weight.shape[1] // INT4_BLOCK if data_type == "int4" else 1

    def grouped(array: Array) -> Array:
        return array.reshape(weight.shape[0], blocks, -1)

    values = grouped(weight.array())
    if _analyses_signals(values):
        return None
    with np.errstate(all="ignore"):
        scales = scales_for(values.min(2).astype(np.float32), values.max(2).astype(np.float32), data_type)
        if limits_pairs:
            scales = np.maximum(scales, scales_for_pairs(values[:, 0]))
    if not np.isfinite(scales).all():
        return None
    lowest, highest = (-8, 7) if data_type == "int4" else (-127, 127)

    def rounded(array: Array) -> Array:
        floats = grouped(array)
        integers, rows = np.empty(floats.shape, np.int8), max(1, _ELEMENTS_AT_ONCE // floats[0].size)
        for start in range(0, len(floats), rows):
            part = slice(start, start + rows)
            integers[part] = np.rint(floats[part] / scales[part, :, None]).clip(lowest, highest)
        return integers

    integers = Derived(
        rounded, f"rounded to {data_type}{' in pairs' * limits_pairs}", [weight], weight.shape, data_type
    )
    return IntegerWeights(integers, Weight.copying(scales, "float32"))


def _analyses_signals(weights: Array) -> bool:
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
