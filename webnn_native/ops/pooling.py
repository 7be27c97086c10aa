"""Operators that change an image's size without weights: pooling and resampling."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from ..ir import dims, windows
from ..ir.data_types import BYTES, FLOATS, STANDARD
from ..ir.dims import Dim
from .base import BuilderBase
from .convolution import LAYOUTS, Layout, check_sliding, slack
from .operand import MLOperand

Rounding = Literal["floor", "ceil"]


class PoolingOps(BuilderBase):
    def average_pool2d(
        self,
        input: MLOperand,
        *,
        window_dimensions: Sequence[Dim] | None = None,
        padding: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        layout: Layout = "nchw",
        output_shape_rounding: Rounding = "floor",
        output_sizes: Sequence[Dim] | None = None,
        label: str = "",
    ) -> MLOperand:
        """The mean of each window. Padding is not counted, and a window that holds only padding gives 0.

        The window is the whole image unless `window_dimensions` gives its height and width. `padding` is
        `[top, bottom, left, right]`. Where the windows do not fit evenly, `output_shape_rounding="ceil"` keeps a
        last, partial one; `output_sizes` makes the same choice by naming the height and width of the result.
        """
        return self._pool(
            "average_pool2d",
            input,
            window_dimensions,
            padding,
            strides,
            dilations,
            layout,
            output_shape_rounding,
            output_sizes,
            label,
        )

    def l2_pool2d(
        self,
        input: MLOperand,
        *,
        window_dimensions: Sequence[Dim] | None = None,
        padding: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        layout: Layout = "nchw",
        output_shape_rounding: Rounding = "floor",
        output_sizes: Sequence[Dim] | None = None,
        label: str = "",
    ) -> MLOperand:
        """The Euclidean norm of each window. The options are those of `average_pool2d`."""
        return self._pool(
            "l2_pool2d",
            input,
            window_dimensions,
            padding,
            strides,
            dilations,
            layout,
            output_shape_rounding,
            output_sizes,
            label,
        )

    def max_pool2d(
        self,
        input: MLOperand,
        *,
        window_dimensions: Sequence[Dim] | None = None,
        padding: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        layout: Layout = "nchw",
        output_shape_rounding: Rounding = "floor",
        output_sizes: Sequence[Dim] | None = None,
        label: str = "",
    ) -> MLOperand:
        """The greatest element of each window, or 0 if it holds only padding. See `average_pool2d` for the options."""
        return self._pool(
            "max_pool2d",
            input,
            window_dimensions,
            padding,
            strides,
            dilations,
            layout,
            output_shape_rounding,
            output_sizes,
            label,
        )

    def resample2d(
        self,
        input: MLOperand,
        *,
        mode: Literal["nearest-neighbor", "linear"] = "nearest-neighbor",
        scales: Sequence[float] | None = None,
        sizes: Sequence[Dim] | None = None,
        axes: Sequence[int] | None = None,
        label: str = "",
    ) -> MLOperand:
        """Resize two `axes` (2 and 3, by default) to `sizes`, or else by `scales`, rounding the size down.

        Samples are taken at pixel centres. Between two equally near elements, `"nearest-neighbor"` takes the first.
        """
        call = self._call("resample2d", label)
        x = call.operand("input", input, (*FLOATS, *BYTES), rank=4)
        call.choice("mode", mode, ("nearest-neighbor", "linear"))
        resized = call.axes("axes", None if axes is None else call.check_items("axes", axes, 2), x, (2, 3))
        given = (1, 1) if scales is None else call.check_items("scales", scales, 2)
        factors = [call.check_real("each of scales", scale) for scale in given]
        if not all(0 < factor < math.inf for factor in factors):
            call.fail(f"scales must be finite and above 0; got {factors}")
        if sizes is None:
            # A scale stands for the simple fraction nearest to it, so 0.7 of 10 is 7 in float32 and float64 alike.
            ratios = [Fraction(factor).limit_denominator(2**20) for factor in factors]
            sizes = [x.shape[axis] * ratio.numerator // ratio.denominator for axis, ratio in zip(resized, ratios)]
        new_sizes = dict(zip(resized, call.keep("sizes", call.check_dims("the new sizes", sizes, 2))))
        return call.result(tuple(new_sizes.get(axis, size) for axis, size in enumerate(x.shape)), x.data_type)

    def _pool(
        self,
        op: str,
        input: MLOperand,
        window_dimensions: Sequence[Dim] | None,
        padding: Sequence[int] | None,
        strides: Sequence[int] | None,
        dilations: Sequence[int] | None,
        layout: str,
        rounding: str,
        output_sizes: Sequence[Dim] | None,
        label: str,
    ) -> MLOperand:
        call = self._call(op, label)
        x = call.operand("input", input, STANDARD if op == "max_pool2d" else FLOATS, rank=4)
        batch, channels, *image = windows.rearranged(x.shape, call.choice("layout", layout, LAYOUTS), "nchw")
        window = call.check_dims("window_dimensions", image if window_dimensions is None else window_dimensions, 2)
        call.keep("window_dimensions", window)
        padding, strides, dilations = check_sliding(call, padding, strides, dilations)
        room = slack(call, image, window, padding, dilations)
        by_rounding = {
            "floor": tuple(free // stride + 1 for free, stride in zip(room, strides)),
            "ceil": tuple(dims.ceil_divide(free, stride) + 1 for free, stride in zip(room, strides)),
        }
        sizes = by_rounding[call.check_choice("output_shape_rounding", rounding, ("floor", "ceil"))]
        if output_sizes is not None:
            sizes = call.check_dims("output_sizes", output_sizes, 2)
            if sizes != by_rounding["ceil"] and call.shapes_differ(sizes, by_rounding["floor"]):
                floor, ceil = map(list, by_rounding.values())
                call.fail(f"output_sizes must be {floor} (rounded down) or {ceil} (rounded up); got {list(sizes)}")
        call.keep("output_sizes", sizes)
        return call.result(windows.rearranged((batch, channels, *sizes), "nchw", layout), x.data_type)
