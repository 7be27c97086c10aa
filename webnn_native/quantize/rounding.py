"""Rounds an operator's weights so that its results change least, which is better than rounding each to the nearest.

What one weight loses is made up by those of the inputs that vary with its own, as in GPTQ. What the mean input loses
goes into the bias.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir.data_types import Array
from ..ir.weights import Weight, pack_nibbles
from ..passes.optimize.precision.integers import INT4_BLOCK, PAIR_LIMIT, IntegerWeights, scales_for, scales_for_pairs
from ..passes.optimize.precision.weighted import Kind
from .calibration import Channels
from .operators import Operator
from .smoothing import Smoothing

_ELEMENTS_AT_ONCE = 1 << 20
# With 16 steps, clipping a block's largest weight a little often loses less than a coarser step does.
_INT4_SHRINKS = (1.0, 0.93, 0.86)
_DAMPING = 0.01
_STEPS = {4: (-8, 7), 7: (-64, 64), 8: (-127, 127)}


class Rounded(NamedTuple):
    weights: IntegerWeights
    bias: Array | None


def round_weights(
    operator: Operator,
    bias: Array | None,
    bits: int,
    inputs: Channels | None,
    smoothing: Smoothing | None,
    least_scales: Array | None,
    limits_pairs: bool,
) -> Rounded:
    """`inputs` describes the operator's input before smoothing."""
    weights = operator.rows.array()
    count, depth = weights.shape[:2]
    factors, shift = (smoothing.scales, smoothing.shift) if smoothing else (np.float32(1), None)
    # Only a shift is worth an addition that the model did not have.
    mean = inputs.mean() if inputs and (bias is not None or shift is not None) else None
    moments = inputs.second_moments(mean) if inputs and operator.groups == 1 else []
    feedback = _feedback(moments, np.broadcast_to(factors, depth))
    integers, scales, lost = np.empty(weights.shape, np.int8), [], np.zeros(count, np.float32)
    step = max(1, _ELEMENTS_AT_ONCE // weights[0].size)
    for start in range(0, count, step):
        part = slice(start, start + step)
        rows = np.ascontiguousarray(weights[part], np.float32)
        blocks = (rows * factors).reshape(len(rows), -1, INT4_BLOCK if bits == 4 else rows[0].size)
        found = _best_scales(blocks, bits)
        found = np.maximum(found, scales_for_pairs(blocks[:, 0])) if limits_pairs else found
        scales.append(found if least_scales is None else np.maximum(found, least_scales[part, None], dtype=np.float32))
        units = np.broadcast_to(scales[-1][..., None], blocks.shape).reshape(rows.shape)
        steps = _to_steps(blocks.reshape(rows.shape), units, bits, feedback)
        if limits_pairs:  # The feedback may have taken a few past the limit.
            steps[:, 1::2] = steps[:, 1::2].clip(-PAIR_LIMIT - steps[:, :-1:2], PAIR_LIMIT - steps[:, :-1:2])
        integers[part] = steps
        if mean is not None:
            after = _response(operator, steps * units / factors, mean if shift is None else mean - shift, start)
            lost[part] = _response(operator, rows, mean, start) - after
    if mean is not None:
        bias = lost if bias is None else bias + lost
    stored: Array = integers
    if bits == 4:
        stored = pack_nibbles(integers + np.int8(8)).reshape(count, -1, INT4_BLOCK // 2)
    found_scales = Weight.copying(np.concatenate(scales), "float32")
    return Rounded(IntegerWeights(Weight.copying(stored, stored.dtype.name), found_scales), bias)


def _best_scales(blocks: Array, bits: int) -> Array:
    lowest, highest = blocks.min(2), blocks.max(2)
    if bits != 4:
        return scales_for(lowest, highest, "int8") * np.float32(127 / _STEPS[bits][1])

    def loss(scales: Array) -> Array:
        wrong = np.rint(blocks / scales[..., None]).clip(-8, 7) * scales[..., None] - blocks
        return np.asarray(np.einsum("ijk,ijk->ij", wrong, wrong))

    tried = np.stack([scales_for(lowest * shrink, highest * shrink, "int4") for shrink in _INT4_SHRINKS])
    return np.take_along_axis(tried, np.argmin(list(map(loss, tried)), 0)[None], 0)[0]


def _feedback(moments: Sequence[Array], factors: Array) -> list[Array]:
    """A matrix for each group of channels: row `i` has the share of each earlier error that weight `i` takes on."""
    found, start = [], 0
    for moment in moments:
        own = factors[start : start + len(moment)].astype(np.float64)
        start += len(moment)
        smoothed = moment / np.outer(own, own)
        smoothed += np.eye(len(own)) * (_DAMPING * np.median(smoothed.diagonal()) + 1e-6 * smoothed.max() + 1e-30)
        # H = U D U^T with U unit upper triangular, by a Cholesky factorisation in reverse order.
        upper = np.linalg.cholesky(smoothed[::-1, ::-1])[::-1, ::-1]
        found.append(np.ascontiguousarray((upper / upper.diagonal()).T, np.float32))
    return found


def _to_steps(weights: Array, units: Array, bits: int, feedback: Sequence[Array]) -> Array:
    lowest, highest = _STEPS[bits]
    nearest = np.rint(weights / units).clip(lowest, highest)
    if not feedback:
        return np.asarray(nearest)
    # With the input channels first. Each tap of a filter is treated as an output channel of its own.
    wanted, sizes, steps = (
        np.moveaxis(array, 1, 0).copy().reshape(weights.shape[1], -1) for array in (weights, units, nearest)
    )
    # A backend finds an int8 scale again from the largest weight, so that one stays where it is.
    is_free, start = np.abs(steps) < 127, 0
    for shares in feedback:
        errors = np.zeros((len(shares), steps.shape[1]), np.float32)
        for index, channel in enumerate(range(start, start + len(shares))):
            aim = wanted[channel] + shares[index, :index] @ errors[:index]
            np.copyto(steps[channel], np.rint(aim / sizes[channel]).clip(lowest, highest), where=is_free[channel])
            errors[index] = wanted[channel] - steps[channel] * sizes[channel]
        start += len(shares)
    return np.moveaxis(steps.reshape(len(steps), len(weights), *weights.shape[2:]), 0, 1)


def _response(operator: Operator, rows: Array, x: Array, first: int) -> Array:
    """What the output channels from `first` on give for an input that is `x` everywhere."""
    if operator.kind is Kind.MATMUL:
        return np.asarray(np.einsum("ij,j->i", rows, x))
    groups = operator.groups
    own = (first + np.arange(len(rows))) // (operator.rows.shape[0] // groups)
    return np.asarray(np.einsum("ijk,ij->i", rows.reshape(*rows.shape[:2], -1), x.reshape(groups, -1)[own]))
