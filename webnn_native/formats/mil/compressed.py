"""Weights that stay integers in the package, and that Core ML turns into floats as it loads or runs them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir.data_types import Array


@dataclass(frozen=True)
class Compressed:
    """`(integers - zero_points) * scales`. All three have one rank, and each scale serves a block of the integers."""

    integers: Array
    scales: Array
    zero_points: Array
    data_type: str  # Of the integers. Those of 4 bits lie one in each byte here.

    @property
    def axis(self) -> int | None:
        """The axis that has a scale for each index, or 0 if there is one scale. None if the scales are for blocks."""
        varying = [axis for axis, size in enumerate(self.scales.shape) if size > 1]
        if not varying:
            return 0
        return varying[0] if self.scales.size == self.integers.shape[varying[0]] and len(varying) == 1 else None

    def transposed(self, permutation: Sequence[int]) -> "Compressed":
        integers, scales, zero_points = (
            array.transpose(permutation) for array in (self.integers, self.scales, self.zero_points)
        )
        return Compressed(integers, scales, zero_points, self.data_type)

    def as_filter(self) -> "Compressed":
        """A matrix as the filter of a convolution of 1 by 1."""
        arrays = (array[..., None, None] for array in (self.integers, self.scales, self.zero_points))
        return Compressed(next(arrays), next(arrays), next(arrays), self.data_type)

    def floats(self) -> Array:
        blocks = [n for size, count in zip(self.integers.shape, self.scales.shape) for n in (count, size // count)]
        each = [size if axis % 2 == 0 else 1 for axis, size in enumerate(blocks)]
        steps = self.integers.reshape(blocks).astype(self.scales.dtype) - self.zero_points.reshape(each)
        return (steps * self.scales.reshape(each)).reshape(self.integers.shape)


def unpacked(packed: Array, bits: int) -> Array:
    """The values of `bits` bits that lie along the last axis, from the low end of each byte."""
    values = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return values.reshape(*packed.shape[:-1], -1)
