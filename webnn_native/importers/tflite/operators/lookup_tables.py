"""Functions of int16 that LiteRT interpolates between 513 points, which near a pole is thousands of steps off.

People checked their models on that, so each of the 65,536 results is worked out here in the same way.
"""

import math
from collections.abc import Callable

import numpy as np

from ....ir.data_types import Array
from ....ops import MLOperand
from ..flatbuffer import Damaged
from ..node import TfliteNode

_LOWEST, _HIGHEST = -(2**15), 2**15 - 1
_SEGMENTS, _SEGMENT_BITS = 512, 7


def is_looked_up(n: TfliteNode) -> bool:
    ends = n.tensor(0), n.outputs[0]
    return all(end.type == "int16" and end.scales.size == 1 and not end.zero_points.any() for end in ends)


def looked_up(n: TfliteNode) -> MLOperand:
    """The result as it is stored."""
    scale, result_scale = (np.float32(end.scales.item()) for end in (n.tensor(0), n.outputs[0]))
    if not all(1e-30 < step < 1e30 for step in (scale, result_scale)):
        raise Damaged(f"it has the scales {scale} and {result_scale}")
    with np.errstate(all="ignore"):
        points = _points(_function(n, result_scale), scale, result_scale)
    segment, offset = np.divmod(np.arange(1 << 16), 1 << _SEGMENT_BITS)
    slope = np.diff(points).astype(np.int16).astype(np.int32)[segment]  # The kernel's wraps too.
    results = (points[segment] + ((slope * offset + (1 << _SEGMENT_BITS - 1)) >> _SEGMENT_BITS)).astype(np.int16)
    return n.b.gather(n.b.constant(results.astype(np.int32)), n.stored() - _LOWEST)


def _function(n: TfliteNode, result_scale: np.float32) -> Callable[[Array], Array]:
    if n.code == "GELU" and n.option("approximate"):
        return lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    functions: dict[str, Callable[[Array], Array]] = {
        "EXP": np.exp,
        "GELU": lambda x: x / 2 * np.array([math.erfc(-value / math.sqrt(2)) for value in x], np.float32),
        "LOG": lambda x: np.where(x > 0, np.log(x), _LOWEST * result_scale),
        "RSQRT": lambda x: np.where(x > 0, 1 / np.sqrt(x), _HIGHEST * result_scale),
    }
    return functions[n.code]


def _points(function: Callable[[Array], Array], scale: np.float32, result_scale: np.float32) -> Array:
    """Each is moved by half of the error in the middle of the segment that it starts."""
    width = (scale * _HIGHEST - scale * _LOWEST) / _SEGMENTS
    ends = scale * _LOWEST + np.arange(_SEGMENTS + 1, dtype=np.float32) * width
    steps_in_one = (1 << 16) / (result_scale * _HIGHEST - result_scale * _LOWEST)
    at_ends, at_middles = (function(x).clip(-1e38, 1e38) * steps_in_one for x in (ends, ends[:-1] + width / 2))
    points = _rounded(at_ends)
    error = _rounded((at_ends[1:] + points[:-1]) / 2) - _rounded(at_middles)
    points[:-1] -= np.nan_to_num(_rounded(error / 2))
    return points.clip(_LOWEST, _HIGHEST).astype(np.int32)


def _rounded(x: Array) -> Array:
    """Halves go away from zero, as in C."""
    return np.trunc(x.astype(np.float64) + np.copysign(0.5, x))
