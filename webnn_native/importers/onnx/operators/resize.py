"""Resize and Upsample: `resample2d` where that is exactly ONNX's answer, else constant weights for each axis."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ....ir import dims
from ....ir.data_types import FLOATS, INTEGER_RANGE, Array
from ....ir.dims import Dim
from ....ops import MLOperand
from ....ops.ir_builder import IRBuilder
from ....ops.movement import with_size
from ....passes.legalize.decompositions.movement import take
from ..node import Invalid, OnnxNode, Result, Unsupported, lowers
from .elementwise import converted

MAX_RESIZE_WEIGHTS = 1 << 24  # For one axis: its new size times the elements that each result reads.
_MOST_TAPS_APART = 8  # Up to this many, a term for each is faster than a sum along a short axis.

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


class _Method(NamedTuple):
    mode: str
    transform: str
    rounding: str
    cubic_a: float
    antialias: bool
    exclude_outside: bool


class _Axis(NamedTuple):
    old: Dim
    new: Dim
    scale: float | None  # None where it is just new / old.
    crop: tuple[float, float]


class _Taps(NamedTuple):
    """For each result along an axis: the elements that it reads, their weights, and whether it lies in the input."""

    indices: Array
    weights: Array
    inside: Array


@lowers("Resize", "Upsample")
def _resize(n: OnnxNode) -> Result:
    b, x, method = n.b, n[0], _method(n)
    axes = _axes(n, method)
    shape = tuple(axis.new for axis in axes)
    if 0 in shape:
        return n.empty(shape)
    b._call("resample2d", "").check_shape(shape)
    if shape == x.shape and method.transform != "tf_crop_and_resize":
        return b.identity(x)  # As in ONNX Runtime, even for a scale that is not quite 1.
    changed = {
        index: axis
        for index, axis in enumerate(axes)
        if axis.new != axis.old or axis.scale not in (None, 1) or axis.crop != (0, 1)
    }
    blends = method.mode != "nearest"
    y = converted(b, x, "float32") if blends and x.data_type not in FLOATS else x
    native = [
        index
        for index, axis in changed.items()
        if y.data_type in (*FLOATS, "int8", "uint8") and _is_resample2d(n, axis, method)
    ]
    for start in range(0, len(native), 2):
        y = _resample(n, y, {index: changed[index].new for index in native[start : start + 2]}, blends)
    inside = []
    for index in _cheapest_first({index: axis for index, axis in changed.items() if index not in native}):
        taps = _taps(changed[index], method)
        y = _weighted(b, y, index, taps)
        if not taps.inside.all():
            inside.append(b.constant(taps.inside.reshape(-1, *[1] * (len(shape) - index - 1))))
    if inside:
        y = b.where(
            functools.reduce(b.logical_and, inside), y, b.constant(n.attribute("extrapolation_value", 0.0), y.data_type)
        )
    if y.data_type != x.data_type:
        lowest, highest = INTEGER_RANGE[x.data_type]
        y = b.cast(b.clamp(b.round_even(y), min_value=lowest, max_value=highest), x.data_type)
    return y


def _method(n: OnnxNode) -> _Method:
    mode = n.choice("mode", "nearest", "linear", "cubic", "bilinear").removeprefix("bi")
    if n.op == "Upsample" or n.opset < 11:
        return _Method(mode, "asymmetric", "floor_up_ceil_down", 0, False, False)
    return _Method(
        mode,
        n.choice("coordinate_transformation_mode", *_TRANSFORMS),
        n.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        n.attribute("cubic_coeff_a", -0.75),
        bool(n.attribute("antialias", 0)),
        bool(n.attribute("exclude_outside", 0)),
    )


def _axes(n: OnnxNode, method: _Method) -> list[_Axis]:
    """The node's inputs, checked and spread over every axis."""
    shape = n.shape()
    chosen = n.axes(n.attribute("axes", range(len(shape))))
    legacy = n.op == "Upsample" or n.opset < 11
    scales_index = 1 if legacy else 2
    scales = n.numbers(scales_index).reshape(-1).tolist() if n.has(scales_index) else n.attribute("scales", [])
    sizes = n.dims(3, default=[])
    if bool(scales) == bool(sizes):
        raise Invalid("exactly one of scales and sizes must be given")
    name, given = ("scales", scales) if scales else ("sizes", sizes)
    if len(given) != len(chosen):
        raise Invalid(f"{name} must have one item for each of the {len(chosen)} axes; got {given}")
    if not all(0 < scale < math.inf for scale in scales) or any(dims.exceeds(0, size) for size in sizes):
        raise Invalid(f"{name} must be above 0; got {given}")
    crop = [0.0] * len(chosen) + [1.0] * len(chosen)
    if method.transform == "tf_crop_and_resize":
        crop = n.numbers(1).reshape(-1).tolist() if n.has(1) else []
        if len(crop) != 2 * len(chosen):
            raise Invalid(f"roi must have a start and an end for each of the {len(chosen)} axes; got {crop}")

    policy = n.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if scales:
        sizes = [_scaled(shape[axis], scale) for axis, scale in zip(chosen, scales)]
    elif policy != "stretch":
        ratios = [dims.number(size) / dims.number(shape[axis]) for axis, size in zip(chosen, sizes)]
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(chosen)
        sizes = [math.floor(scales[0] * dims.number(shape[axis]) + 0.5) for axis in chosen]
    axes = [_Axis(size, size, None, (0, 1)) for size in shape]
    for place, axis in enumerate(chosen):
        old, new, scale = shape[axis], sizes[place], scales[place] if scales else None
        if scale and scale < 1 and not isinstance(old, int) and new * round(1 / scale) == old:
            scale = None
        axes[axis] = _Axis(old, new, scale, (crop[place], crop[place + len(chosen)]))
    return axes


def _scaled(size: Dim, scale: float) -> Dim:
    if scale.is_integer():
        return size * int(scale)
    # A scale of 1 / k divides, unless float32 has rounded it down.
    if not isinstance(size, int) and (divisor := round(1 / scale)) and 1 <= scale * divisor < 1 + 1e-7:
        return size // divisor
    # ONNX's shape inference and ONNX Runtime both multiply in float32.
    return int(np.float32(dims.number(size)) * np.float32(scale))


def _is_resample2d(n: OnnxNode, axis: _Axis, method: _Method) -> bool:
    """Found by comparing the weights, so it holds for every combination of modes that happens to agree."""
    if method.mode == "cubic":
        return False
    own = _Method(method.mode, "half_pixel", "round_prefer_floor", 0, False, False)
    if not (isinstance(axis.old, int) and isinstance(axis.new, int)):
        factor = _whole_factor(axis)
        if factor is None or method.transform in ("align_corners", "tf_crop_and_resize"):
            centred = method.transform == "half_pixel" or (
                method.transform == "pytorch_half_pixel" and n.assume_at_most(2, axis.new)
            )
            same_weights = not method.antialias if method.mode == "linear" else method.rounding == own.rounding
            return axis.scale is None and centred and same_weights
        axis = axis._replace(old=4, new=4 * factor)  # A whole magnification treats every size alike.
    theirs, ours = _taps(axis, method), _taps(_Axis(axis.old, axis.new, None, (0, 1)), own)
    if theirs.indices.shape != ours.indices.shape or not theirs.inside.all():
        return False
    centres = [(taps.indices * taps.weights).sum(1) for taps in (theirs, ours)]
    return np.allclose(centres[0], centres[1], rtol=0, atol=1e-6)


def _whole_factor(axis: _Axis) -> int | None:
    """The number that a dynamic size is multiplied by, if there is one. Any large size for the names shows which."""
    sizes = dict.fromkeys(dims.names_in(axis.old) | dims.names_in(axis.new), 1 << 20)
    factor = dims.evaluate(axis.new, sizes) // max(dims.evaluate(axis.old, sizes), 1)
    return factor if factor * axis.old == axis.new else None


def _resample(n: OnnxNode, x: MLOperand, sizes: dict[int, Dim], blends: bool) -> MLOperand:
    """`resample2d` on one or two axes of any rank."""
    b, shape, first, last = n.b, x.shape, min(sizes), max(sizes)
    result = tuple(sizes.get(axis, size) for axis, size in enumerate(shape))
    options: dict[str, Any] = {"mode": "linear" if blends else "nearest-neighbor"}
    if len(shape) == 4 and (len(sizes) == 2 or first >= 2):
        axes = [first, last] if len(sizes) == 2 else [2, 3]
        return b.resample2d(x, axes=axes, sizes=[result[axis] for axis in axes], **options)
    if last - first > 1:
        return _resample(n, _resample(n, x, {first: sizes[first]}, blends), {last: sizes[last]}, blends)
    pair = [shape[first], shape[last]] if len(sizes) == 2 else [1, shape[last]]
    new = [result[first], result[last]] if len(sizes) == 2 else [1, result[last]]
    before, after = dims.product(shape[:first]), dims.product(shape[last + 1 :])
    grouped, axes = ([1, before, *pair], [2, 3]) if after == 1 else ([before, *pair, after], [1, 2])
    return b.reshape(b.resample2d(b.reshape(x, grouped), axes=axes, sizes=new, **options), result)


def _source_coordinates(axis: _Axis, transform: str, scale: float) -> Array:
    old, new = dims.number(axis.old), dims.number(axis.new)
    x, exact_size = np.arange(new), scale * old
    if transform == "asymmetric":
        return x / scale
    if transform == "tf_half_pixel_for_nn":
        return (x + 0.5) / scale
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = axis.crop
        if new == 1:
            return np.full(new, 0 if transform == "align_corners" else (start + end) / 2 * (old - 1))
        return start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
    if transform == "pytorch_half_pixel" and new == 1:
        return np.zeros(1)
    offset = old / 2 * (1 - new / exact_size) if transform == "half_pixel_symmetric" else 0
    return offset + (x + 0.5) / scale - 0.5


def _taps(axis: _Axis, method: _Method) -> _Taps:
    old, new = dims.number(axis.old), dims.number(axis.new)
    scale = new / old if axis.scale is None else axis.scale
    squeeze = min(scale, 1) if method.antialias and method.mode != "nearest" else 1
    radius = math.ceil((2 if method.mode == "cubic" else 1) / squeeze)
    if new * 2 * radius > MAX_RESIZE_WEIGHTS:
        raise Unsupported(f"with over {MAX_RESIZE_WEIGHTS:,} weights for one axis")
    source = _source_coordinates(axis, method.transform, scale)
    # A float32 scale leaves a coordinate a hair off the whole or half that was meant, which would decide its tie.
    halves = np.rint(source * 2) / 2
    source = np.where(np.abs(source - halves) <= 1e-7 * (np.abs(source) + 1), halves, source)
    inside = (source >= 0) & (source <= old - 1) if method.transform == "tf_crop_and_resize" else np.ones(new, bool)
    if method.mode == "nearest":
        rounded = {
            "round_prefer_floor": np.ceil(source - 0.5),
            "round_prefer_ceil": np.floor(source + 0.5),
            "floor": np.floor(source),
            "ceil": np.ceil(source),
            "floor_up_ceil_down": np.floor(source) if scale >= 1 else np.ceil(source),
        }[method.rounding]
        return _Taps(rounded.clip(0, old - 1).astype(int)[:, None], np.ones((new, 1)), inside)
    indices = np.floor(source).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
    d, a = np.abs(indices - source[:, None]) * squeeze, method.cubic_a
    if method.mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        weights = np.where(
            d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0)
        )
    if method.exclude_outside:
        weights = np.where((indices < 0) | (indices >= old), 0, weights)
    totals = weights.sum(1, keepdims=True)
    return _Taps(indices.clip(0, old - 1), weights / np.where(totals == 0, 1, totals), inside)


def _cheapest_first(axes: dict[int, _Axis]) -> list[int]:
    """Inner axes cost the most for each element, so they are resized while the tensor is small."""
    shrinking = sorted(index for index, axis in axes.items() if dims.number(axis.new) < dims.number(axis.old))
    return shrinking + sorted(axes.keys() - shrinking, reverse=True)


def _weighted(b: IRBuilder, x: MLOperand, axis: int, taps: _Taps) -> MLOperand:
    (size, count), shape = taps.indices.shape, x.shape
    before, after = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
    if after == 1 and before != 1:  # Runtimes gather whole rows many times as fast as single elements.
        rows = _weighted(b, b.transpose(b.reshape(x, [before, shape[axis]])), 0, taps)
        return b.reshape(b.transpose(rows), with_size(shape, axis, size))
    if count == 1:
        return take(b, x, axis, taps.indices[:, 0])
    if count <= _MOST_TAPS_APART:
        weights = taps.weights.T.reshape(count, size, *[1] * (len(shape) - axis - 1))
        return functools.reduce(b.add, (take(b, x, axis, at) * weight for at, weight in zip(taps.indices.T, weights)))
    grouped = b.reshape(take(b, x, axis, taps.indices.reshape(-1)), [before, size, count, after])
    return b.reshape(b.reduce_sum(grouped * taps.weights[:, :, None], axes=[2]), with_size(shape, axis, size))
