"""What convolution and pooling have in common: layouts, and windows that slide."""

from collections.abc import Sequence
from typing import TypeVar

from .dims import Dim, number

_Item = TypeVar("_Item")


def permutation(source: str, target: str) -> tuple[int, ...]:
    """The transposition from one layout to another, such as `"nhwc"` to `"nchw"`."""
    return tuple(source.index(axis) for axis in target)


def rearranged(items: Sequence[_Item], source: str, target: str) -> tuple[_Item, ...]:
    """What `items`, one for each axis of the layout `source`, are for the axes of `target`."""
    return tuple(items[axis] for axis in permutation(source, target))


def reach(window: Dim, dilation: int) -> Dim:
    """The distance that a dilated window covers."""
    return (window - 1) * dilation + 1


def whole_window_padding(
    image: Sequence[Dim],
    padding: Sequence[int],
    output_sizes: Sequence[Dim],
    window_dimensions: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> tuple[int, ...]:
    """A pool's padding, with enough more at the bottom and right that rounding down gives its `output_sizes`."""
    result = list(padding)
    for axis in range(2):
        free = image[axis] + padding[2 * axis] + padding[2 * axis + 1] - reach(window_dimensions[axis], dilations[axis])
        if free // strides[axis] + 1 != output_sizes[axis]:
            result[2 * axis + 1] += number((output_sizes[axis] - 1) * strides[axis] - free)
    return tuple(result)
