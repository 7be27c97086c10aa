"""Convolution and its transpose."""

from collections.abc import Sequence
from typing import Literal

from ..ir import windows
from ..ir.data_types import FLOATS
from ..ir.dims import Dim
from ..ir.graph import Value
from .base import BuilderBase
from .call import MAX_DIMENSION, Call
from .operand import MLOperand

Layout = Literal["nchw", "nhwc"]
LAYOUTS = ("nchw", "nhwc")


class ConvolutionOps(BuilderBase):
    def conv2d(
        self,
        input: MLOperand,
        filter: MLOperand,
        *,
        padding: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        groups: int = 1,
        input_layout: Layout = "nchw",
        filter_layout: Literal["oihw", "hwio", "ohwi", "ihwo"] = "oihw",
        bias: MLOperand | None = None,
        label: str = "",
    ) -> MLOperand:
        """Slide `filter` over a batch of images, and add `bias` to each output channel.

        `padding` is `[top, bottom, left, right]`, in zeros. The channels are split into `groups` that do not mix,
        so the filter's `i` axis has the channels of one group.
        """
        call = self._call("conv2d", label)
        x = call.operand("input", input, FLOATS, rank=4)
        kernel = call.operand("filter", filter, (x.data_type,), rank=4)
        return convolved(call, x, kernel, padding, strides, dilations, groups, input_layout, filter_layout, bias)

    def conv_transpose2d(
        self,
        input: MLOperand,
        filter: MLOperand,
        *,
        padding: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        output_padding: Sequence[int] | None = None,
        output_sizes: Sequence[Dim] | None = None,
        groups: int = 1,
        input_layout: Layout = "nchw",
        filter_layout: Literal["iohw", "hwoi", "ohwi"] = "iohw",
        bias: MLOperand | None = None,
        label: str = "",
    ) -> MLOperand:
        """The transpose of `conv2d`: each input element adds a scaled copy of `filter` to the result.

        `padding` is cut from the result's `[top, bottom, left, right]`. `output_padding` adds to the bottom and
        right, by less than a stride; `output_sizes` does the same by naming the result's height and width. The
        filter's `o` axis has the channels of one group.
        """
        call = self._call("conv_transpose2d", label)
        x = call.operand("input", input, FLOATS, rank=4)
        kernel = call.operand("filter", filter, (x.data_type,), rank=4)
        padding, strides, dilations = check_sliding(call, padding, strides, dilations)
        extra: Sequence[Dim] = call.integers("output_padding", output_padding, (0, 0))
        groups = call.keep("groups", call.check_integer("groups", groups, 1))
        call.choice("input_layout", input_layout, LAYOUTS)
        call.choice("filter_layout", filter_layout, ("iohw", "hwoi", "ohwi"))
        batch, channels, *image = windows.rearranged(x.shape, input_layout, "nchw")
        filter_channels, group_features, *window = windows.rearranged(kernel.shape, filter_layout, "iohw")
        if call.differ(channels, filter_channels):
            call.fail(f"the input has {channels} channels, but the filter takes {filter_channels}")
        if call.differ(channels % groups, 0):
            call.fail(f"the input's {channels} channels do not divide into {groups} groups")
        call.optional_operand("bias", bias, x, (group_features * groups,))
        least = [
            (image[i] - 1) * strides[i] + windows.reach(window[i], dilations[i]) - padding[2 * i] - padding[2 * i + 1]
            for i in range(2)
        ]
        if output_sizes is not None:
            wanted = call.check_dims("output_sizes", output_sizes, 2)
            extra = call.keep("output_padding", tuple(size - base for size, base in zip(wanted, least)))
        sizes = [base + more for base, more in zip(least, extra)]
        if any(call.exceeds(0, more) or call.exceeds(more + 1, stride) for more, stride in zip(extra, strides)):
            option = "output_padding" if output_sizes is None else "output_sizes"
            call.fail(f"{option} must make the result {least}, plus less than the strides {list(strides)}; got {sizes}")
        shape = windows.rearranged((batch, group_features * groups, *sizes), "nchw", input_layout)
        return call.result(shape, x.data_type)


def check_sliding(
    call: Call, padding: Sequence[int] | None, strides: Sequence[int] | None, dilations: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    return (
        call.integers("padding", padding, (0, 0, 0, 0)),
        call.integers("strides", strides, (1, 1), lowest=1),
        call.integers("dilations", dilations, (1, 1), lowest=1),
    )


def slack(
    call: Call, image: Sequence[Dim], window: Sequence[Dim], padding: Sequence[int], dilations: Sequence[int]
) -> list[Dim]:
    """How far the window can slide down and across the padded image."""
    padded = [image[i] + padding[2 * i] + padding[2 * i + 1] for i in range(2)]
    covered = [windows.reach(size, dilation) for size, dilation in zip(window, dilations)]
    if any(call.exceeds(size, MAX_DIMENSION) for size in padded):
        call.fail(f"the padded image would be {padded}; the limit is {MAX_DIMENSION}")
    if any(map(call.exceeds, covered, padded)):
        call.fail(f"the window covers {covered}, which is more than the padded image of {padded}")
    return [size - used for size, used in zip(padded, covered)]


def convolved(
    call: Call,
    x: Value,
    kernel: Value,
    padding: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    groups: int,
    input_layout: str,
    filter_layout: str,
    bias: MLOperand | None,
) -> MLOperand:
    """Checks the rest of a call of `conv2d`, and makes its result."""
    padding, strides, dilations = check_sliding(call, padding, strides, dilations)
    groups = call.keep("groups", call.check_integer("groups", groups, 1))
    call.choice("input_layout", input_layout, LAYOUTS)
    call.choice("filter_layout", filter_layout, ("oihw", "hwio", "ohwi", "ihwo"))
    batch, channels, *image = windows.rearranged(x.shape, input_layout, "nchw")
    features, group_channels, *window = windows.rearranged(kernel.shape, filter_layout, "oihw")
    if call.differ(channels, group_channels * groups):
        call.fail(f"the input has {channels} channels, but the filter takes {group_channels} in {groups} group(s)")
    if call.differ(features % groups, 0):
        call.fail(f"the filter's {features} output channels do not divide into {groups} groups")
    call.optional_operand("bias", bias, x, (features,))
    sizes = [free // stride + 1 for free, stride in zip(slack(call, image, window, padding, dilations), strides)]
    return call.result(windows.rearranged((batch, features, *sizes), "nchw", input_layout), x.data_type)
