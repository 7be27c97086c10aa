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
    image: Sequence[int],
    padding: Sequence[int],
    output_sizes: Sequence[int],
    window_dimensions: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> tuple[int, ...]:
    """A pool's padding, with enough more at the bottom and right that rounding down gives its `output_sizes`."""
    result = list(padding)
    for axis in range(2):
        last_end = (output_sizes[axis] - 1) * strides[axis] + number(reach(window_dimensions[axis], dilations[axis]))
        result[2 * axis + 1] = max(padding[2 * axis + 1], last_end - image[axis] - padding[2 * axis])
    return tuple(result)
