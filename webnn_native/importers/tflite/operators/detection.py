"""Non-maximum suppression, alone and in the custom operator that ends SSD and EfficientDet, which decodes boxes too."""

import math
from typing import Any, NamedTuple

import numpy as np

from ....ir import dims
from ....ops import MLOperand
from ..file import custom_code
from ..flatbuffer import Damaged
from ..node import Described, HostProgram, TfliteNode, runs_on_host
from ..tensors import Unsupported

_MAX_DETECTIONS = 1 << 20

# Each ends with `picked`, `classes` and `scores`: a row for each detection, of which the first is a box's index.
_BY_BEST_CLASS = """
    best = ReduceMax<keepdims=0>(all_scores, one_v) as_one_class = Unsqueeze(best, first_two)
    found = NonMaxSuppression(boxes, as_one_class, most, overlap, least) index = Gather<axis=1>(found, two)
    padded = Concat<axis=0>(index, zero_v) rows = Gather(all_scores, padded) top, labels = TopK(rows, kept_classes)
    scores = Slice(top, zero_v, minus_one_v) classes = Slice(labels, zero_v, minus_one_v)
    column = Unsqueeze(index, one_v) shape = Shape(classes) picked = Expand(column, shape)"""
_BY_EACH_CLASS = """
    by_class = Transpose(all_scores) batched = Unsqueeze(by_class, zero_v)
    found = NonMaxSuppression(boxes, batched, most_of_class, overlap, least)
    labels = Gather<axis=1>(found, one) index = Gather<axis=1>(found, two)
    offsets = Mul(index, class_count) places = Add(offsets, labels) flat = Reshape(all_scores, minus_one_v)
    own = Gather(flat, places) total = Shape(own) k = Min(total, most)
    padded = Concat<axis=0>(own, lowest) one_more = Add(k, one_v) top, ranks = TopK(padded, one_more)
    order = Slice(ranks, zero_v, k) column = Unsqueeze(order, one_v)
    picked = Gather(index, column) classes = Gather(labels, column) scores = Gather(own, column)"""
_TO_FIXED_SIZE = """
    taken = Shape(picked) spare = Sub(capacity, taken) widths = Concat<axis=0>(zeros, spare)
    box_widths = Concat<axis=0>(zero_v, widths, zero_v) all_boxes = Squeeze(boxes, zero_v)
    chosen = Gather(all_boxes, picked) numbers = Cast<to=1>(classes)
    boxes_out = Pad(chosen, box_widths) classes_out = Pad(numbers, widths) scores_out = Pad(scores, widths)
    y0 = Reshape(boxes_out, box_shape) y1 = Reshape(classes_out, row_shape) y2 = Reshape(scores_out, row_shape)
    count = Slice(taken, zero_v, one_v) y3 = Cast<to=1>(count)"""


class _Options(NamedTuple):
    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    use_regular_nms: int = 0
    num_classes: int = 0
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0


def _read_options(content: bytes) -> _Options:
    from flatbuffers import flexbuffers  # It comes with each runtime that could be the host.

    given: dict[str, Any] = {}
    try:
        table = flexbuffers.GetRoot(content).AsMap
        for name, default in _Options._field_defaults.items():
            try:
                entry = table[name]
            except KeyError:
                continue
            if not entry.IsNull:
                given[name] = type(default)(entry.AsFloat if entry.IsFloat else entry.AsInt)
    except Exception:  # The reader checks nothing, so damage may raise anything.
        raise Damaged("its options cannot be read") from None
    o = _Options(**given)
    counts = o.max_detections, o.max_classes_per_detection, o.num_classes, o.detections_per_class
    scales = o.y_scale, o.x_scale, o.h_scale, o.w_scale
    is_valid = 0 < o.nms_iou_threshold <= 1 and all(1e-30 < abs(scale) < 1e30 for scale in scales)
    if not is_valid or min(counts[: 4 if o.use_regular_nms else 3]) < 1 or math.prod(counts[:2]) > _MAX_DETECTIONS:
        raise Damaged(f"it has the options {given}")
    return o


def _corners(n: TfliteNode, o: _Options, count: dims.Dim) -> MLOperand:
    """From centres and sizes relative to the anchors. Whatever follows a box's four numbers is key points."""
    b = n.b
    scales = np.array([o.y_scale, o.x_scale, o.h_scale, o.w_scale], np.float32)
    encoded = b.slice(n.x(0), [0, 0, 0], [1, count, 4]) / scales
    shift, growth = b.split(encoded, 2, axis=2)
    anchor_centres, anchor_sizes = b.split(b.slice(n.x(2), [0, 0], [count, 4]), 2, axis=1)
    centres, halves = shift * anchor_sizes + anchor_centres, b.exp(growth) * anchor_sizes * 0.5
    return b.concat([centres - halves, centres + halves], 2)


@runs_on_host(custom_code("TFLite_Detection_PostProcess"))
def _detection_postprocess(n: TfliteNode) -> HostProgram:
    b, o, scores = n.b, _read_options(n.option("custom", b"")), n.x(1)
    if len(n.shape(0)) != 3 or len(scores.shape) != 3 or not 0 <= dims.number(scores.shape[2]) - o.num_classes <= 1:
        raise Damaged(f"it has {o.num_classes} classes, the boxes {list(n.shape(0))} and scores {list(scores.shape)}")
    count, columns = scores.shape[1:]
    b.reshape(n.stored(0), [1, count, n.shape(0)[2]])  # It takes one picture, and as many boxes as scores.
    # A first column that is not counted is the background.
    scores = b.slice(b.reshape(scores, [count, columns]), [0, columns - o.num_classes], [count, o.num_classes])
    rows = o.max_detections * o.max_classes_per_detection
    with np.errstate(over="ignore"):
        # ONNX keeps the scores above its threshold, and TFLite those that equal it too.
        least = float(np.nextafter(np.float32(o.nms_score_threshold), np.float32(-np.inf)))
    integers = {
        "one": 1, "two": 2, "zero_v": [0], "one_v": [1], "minus_one_v": [-1], "zeros": [0, 0], "first_two": [0, 1],
        "most": [o.max_detections],
        "most_of_class": [min(max(o.detections_per_class, 0), o.max_detections)],
        "class_count": o.num_classes,
        "kept_classes": [min(o.max_classes_per_detection, o.num_classes)],
        "capacity": [rows, 1] if o.use_regular_nms else [o.max_detections, o.max_classes_per_detection],
        "box_shape": [1, rows, 4],
        "row_shape": [1, rows],
    }  # fmt: skip
    floats = {"overlap": o.nms_iou_threshold, "least": least, "lowest": -np.inf}
    shapes = (1, rows, 4), (1, rows), (1, rows), (1,)
    return HostProgram(
        (_BY_EACH_CLASS if o.use_regular_nms else _BY_BEST_CLASS) + _TO_FIXED_SIZE,
        {"boxes": _corners(n, o, count)._value, "all_scores": scores._value},
        {name: np.array(value, np.int64) for name, value in integers.items()}
        | {name: np.array([value], np.float32) for name, value in floats.items()},
        {f"y{index}": Described(shape, "float32") for index, shape in enumerate(shapes)},
    )


@runs_on_host("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(n: TfliteNode) -> HostProgram:
    """The indices of the boxes that are kept, for V5 their scores, and their number. Zeros fill what is left."""
    b, has_scores, overlap = n.b, n.code.endswith("5"), np.float32(n.number(3))
    if (has_scores and n.number(5)) or not 0 < overlap <= 1:
        raise Unsupported("that is soft, or whose overlap is not above 0 and at most 1")
    boxes, scores = b.reshape(n.x(0), [1, dims.product(n.shape(1)), 4]), b.reshape(n.x(1), [dims.product(n.shape(1))])
    most, least = b.cast(b.reshape(n.stored(2), [1]), "int64"), b.reshape(n.x(4), [1])
    nodes = """one_class = Unsqueeze(scores, first_two)
        found = NonMaxSuppression(boxes, one_class, most, overlap, least)
        picked = Gather<axis=1>(found, two) taken = Shape(picked) spare = Sub(most, taken)
        widths = Concat<axis=0>(zero_v, spare) padded = Pad(picked, widths) indices = Cast<to=6>(padded)
        own = Gather(scores, picked) kept = Pad(own, widths) size = Size(picked) count = Cast<to=6>(size)"""
    shape = (None if n.value(2).weight is None else max(n.integer(2), 0),)
    outputs = {
        "indices": Described(shape, "int32"),
        "kept": Described(shape, "float32"),
        "count": Described((), "int32"),
    }
    return HostProgram(
        nodes,
        {"boxes": boxes._value, "scores": scores._value, "most": most._value, "least": least._value},
        # ONNX suppresses an overlap above its threshold, and TFLite one that equals it too.
        {name: np.array(value, np.int64) for name, value in (("first_two", [0, 1]), ("two", 2), ("zero_v", [0]))}
        | {"overlap": np.nextafter([overlap], np.float32(0))},
        {name: found for name, found in outputs.items() if has_scores or name != "kept"},
    )
