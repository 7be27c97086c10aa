"""Moves outliers from a matmul's input into its weights, where rounding hurts less.

`x @ w` equals `((x - shift) / scales) @ (scales * w) + shift @ w`. This is the idea of SmoothQuant, with the strength
chosen for each input from an estimate of the rounding error.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from ..ir.data_types import Array
from .calibration import Channels
from .operators import Operator, Structure

_LARGEST_OUTPUTS, _OTHER_OUTPUTS = 32, 128
_STRENGTHS = (0.25, 0.5, 0.75)
_LEAST_FREE_GAIN = 1.05
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


class Smoothing(NamedTuple):
    scales: Array
    shift: Array | None
    gain: float  # How many times smaller the squared error gets.


class Slot(NamedTuple):
    """A constant input of a node."""

    node: onnx.NodeProto
    position: int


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
                self._options.append(Smoothing(scales, shift, plain / error))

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
    rows = matmul.rows()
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
    name, depth = matmuls[0].operands[0], matmuls[0].stored.shape[1 - matmuls[0].output_axis]
    maker = structure.makers.get(name)

    def slot(node: onnx.NodeProto, *positions: int) -> Slot | None:
        given = [(index, structure.constants.get(node.input[index])) for index in positions if index < len(node.input)]
        return next((Slot(node, index) for index, weight in given if weight and weight.shape == (depth,)), None)

    others = [node for node in structure.readers(name) if node is None or node.op_type != "Shape"]
    if maker is None or maker.output[0] != name or len(others) != len(matmuls):
        return None, None
    if maker.op_type in _NORMALIZATIONS:
        scale, bias = slot(maker, 1), slot(maker, 2)
        return (scale, bias) if scale and (bias or not any(maker.input[2:])) else (None, None)
    if maker.op_type == "Add" and (bias := slot(maker, 0, 1)):
        scaled = maker.input[1 - bias.position]
        before = structure.makers.get(scaled)
        is_own = before is not None and before.op_type == "Mul" and len(structure.readers(scaled)) == 1
        return (scale, bias) if before and is_own and (scale := slot(before, 0, 1)) else (None, None)
    return slot(maker, 0, 1) if maker.op_type == "Mul" else None, None
