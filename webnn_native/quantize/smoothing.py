"""Moves outliers from a matmul's input into its weights, where rounding hurts less.

`x @ w` equals `((x - shift) / scales) @ (scales * w) + shift @ w`. This is the idea of SmoothQuant, with the strength
chosen for each input from an estimate of the rounding error.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir.data_types import Array
from ..ir.graph import Node
from .calibration import Channels
from .operators import Operator, Structure

_LARGEST_OUTPUTS, _OTHER_OUTPUTS = 32, 128
_STRENGTHS = (0.25, 0.5, 0.75)
_LEAST_FREE_GAIN = 1.05


class Smoothing(NamedTuple):
    scales: Array
    factors: Array  # Their reciprocals.
    shift: Array | None
    gain: float  # How many times smaller the squared error gets.


class Slot(NamedTuple):
    """A constant input of a node."""

    node: Node
    position: int
    values: Array


class SharedInput:
    """An input with the matmuls that read it, and the ways of smoothing it."""

    def __init__(self, structure: Structure, matmuls: Sequence[Operator], channels: Channels) -> None:
        self.matmuls = matmuls
        # The normalisation that makes the input can smooth it at no cost, if nothing else reads it.
        self.scale_slot, self.bias_slot = _affine_before(structure, matmuls)
        weights = np.concatenate([_sampled(matmul) for matmul in matmuls])
        rows, mean = channels.sample(), channels.mean()
        plain = _squared_error(rows, mean, weights, np.ones_like(mean))
        self._options: list[Smoothing] = []
        for shift in (None, mean):
            center = np.zeros_like(mean) if shift is None else shift
            tried = [
                (_squared_error(rows - center, mean - center, weights, scales), scales)
                for scales in _candidate_scales(channels, center, weights)
            ]
            error, scales = min(tried, key=lambda found: found[0])
            if 0 < error < plain < math.inf:
                self._options.append(Smoothing(scales, 1 / scales, shift, plain / error))

    def smoothing(self, least_gain: float) -> Smoothing | None:
        """The best one, where each operator that it adds to the model has to bring `least_gain`."""

        def worth(option: Smoothing) -> float:
            steps = ((option.scales, self.scale_slot), (option.shift, self.bias_slot))
            return option.gain / math.prod(
                _LEAST_FREE_GAIN if slot else least_gain for values, slot in steps if values is not None
            )

        return max((option for option in self._options if worth(option) > 1), key=worth, default=None)


def _sampled(matmul: Operator) -> Array:
    """The output channels with the largest weights, and some of the others, scaled to weigh as much as all of them."""
    rows = matmul.rows.array()
    largest, others = np.split(np.argsort(-np.maximum(rows.max(1), -rows.min(1))), [_LARGEST_OUTPUTS])
    step = len(others) // _OTHER_OUTPUTS + 1
    return np.concatenate([rows[largest], rows[others[step // 2 :: step]] * np.float32(math.sqrt(step))])


def _candidate_scales(channels: Channels, center: Array, weights: Array) -> list[Array]:
    def relative(sizes: Array) -> Array:
        # A channel that the examples leave quiet may not be so in others, so it is not amplified much.
        return np.maximum(sizes / max(float(np.median(sizes)), float(sizes.mean()) / 4, 1e-30), 0.5)

    spread, columns = channels.spread(center), relative(np.sqrt(np.mean(weights**2, 0)))
    return [
        (relative(sizes) ** strength / columns ** (1 - strength)).astype(np.float32)
        for sizes in (spread, np.sqrt(spread * channels.reach(center)))
        for strength in _STRENGTHS
    ]


def _squared_error(rows: Array, mean: Array, weights: Array, scales: Array) -> float:
    """Of the matmul, but for a constant factor. Rounding adds a noise in proportion to its step."""
    x, w = rows / scales, weights * scales
    of_input = np.mean((x.max(1, initial=0) - x.min(1, initial=0)) ** 2) * np.sum(w**2)
    # What the rounding of the weights does to the mean input goes into the bias.
    of_weights = np.sum((2 * np.abs(w).max(1)) ** 2) * np.sum((x - mean / scales) ** 2) / len(x)
    return float(of_input) + float(of_weights)


def _affine_before(structure: Structure, matmuls: Sequence[Operator]) -> tuple[Slot | None, Slot | None]:
    x, depth = matmuls[0].operands[0], matmuls[0].rows.shape[1]
    maker = structure.makers.get(x)

    def slot(node: Node, *positions: int) -> Slot | None:
        for position in positions if structure.is_treatable(node) else ():
            if (
                node.inputs[position].rank == 1
                and (values := structure.vector(node.inputs[position], depth)) is not None
            ):
                return Slot(node, position, values)
        return None

    if maker is None or len(structure.readers[x]) != len(matmuls):
        return None, None
    if maker.op in ("layer_normalization", "_rms_norm"):
        slots = {role: slot(maker, position) for position, role in enumerate(maker.roles) if position}
        is_plain = all(slots.values()) and maker.options.get("axes", (x.rank - 1,)) == (x.rank - 1,)
        return (slots["scale"], slots.get("bias")) if is_plain and "scale" in slots else (None, None)
    if maker.op == "add" and (bias := slot(maker, 0, 1)):
        scaled = maker.inputs[1 - bias.position]
        before = structure.makers.get(scaled)
        is_own = before is not None and before.op == "mul" and len(structure.readers[scaled]) == 1
        return (scale, bias) if before and is_own and (scale := slot(before, 0, 1)) else (None, None)
    return slot(maker, 0, 1) if maker.op == "mul" else None, None
