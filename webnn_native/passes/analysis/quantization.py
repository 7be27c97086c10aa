"""The constant scales and zero points of a quantised tensor."""

from typing import NamedTuple

import numpy as np

from ...ir.data_types import Array
from ...ir.graph import Node


class Quantization(NamedTuple):
    """Constant parameters: one of each for the tensor, or one for each index of `axis`."""

    scales: Array
    zero_points: Array
    axis: int

    @property
    def per_tensor(self) -> bool:
        return self.scales.size == 1

    def equals(self, other: "Quantization") -> bool:
        return self.axis == other.axis and all(map(np.array_equal, self[:2], other[:2]))


def quantization_of(node: Node) -> Quantization | None:
    """The parameters of a quantise or dequantise node, if they are of the kind that integer kernels take."""
    x, scale, zero_point = node.inputs
    varying = [axis for axis, size in enumerate(scale.shape) if size != 1]
    if scale.weight is None or zero_point.weight is None or scale.data_type != "float32":
        return None
    if len(varying) > 1 or any(scale.shape[axis] != x.shape[axis] for axis in varying):
        return None
    scales = scale.weight.array().reshape(-1)
    if not (np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)).all():
        return None
    return Quantization(scales, zero_point.weight.array().reshape(-1).astype(np.int64), varying[0] if varying else 0)
