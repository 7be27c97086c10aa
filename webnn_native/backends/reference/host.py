"""ONNX's own evaluator as the host, with the operators that it lacks or is far too slow at."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ...errors import NotSupportedError
from ...ir.data_types import NIBBLES, STORAGE, Array


class NonMaxSuppression(OpRun):
    """The evaluator's own compares each pair of boxes in Python."""

    def _run(
        self,
        boxes: Array,
        scores: Array,
        most: Array | None = None,
        iou_threshold: Array | None = None,
        score_threshold: Array | None = None,
        center_point_box: int = 0,
    ) -> tuple[Array]:
        first, second = boxes[..., :2], boxes[..., 2:]
        if center_point_box:
            low, high = first - second / 2, first + second / 2
        else:
            low, high = np.minimum(first, second), np.maximum(first, second)
        limit, overlap = (0 if given is None else given.item() for given in (most, iou_threshold))
        selected = []
        for image, label in np.ndindex(scores.shape[:2]):
            own = scores[image, label]
            left = np.arange(own.size) if score_threshold is None else np.flatnonzero(own > score_threshold.item())
            left = left[np.argsort(-own[left], kind="stable")]
            selected += [(image, label, box) for box in _unsuppressed(left, low[image], high[image], limit, overlap)]
        return (np.array(selected, np.int64).reshape(-1, 3),)


def _unsuppressed(left: Array, low: Array, high: Array, limit: int, threshold: float) -> list[int]:
    kept: list[int] = []
    while left.size and len(kept) < limit:
        best, left = left[0], left[1:]
        kept.append(best)
        shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(1)
        union = (high[best] - low[best]).prod() + (high[left] - low[left]).prod(1) - shared
        left = left[~((shared > 0) & (shared / union > threshold))]
    return kept


class ZipMap(OpRun):
    """It ends nearly every classifier from scikit-learn."""

    op_domain = "ai.onnx.ml"

    def _run(
        self, x: Array, classlabels_int64s: Any = None, classlabels_strings: Any = None
    ) -> tuple[list[dict[Any, float]]]:
        labels = np.asarray(classlabels_int64s if classlabels_strings is None else classlabels_strings).tolist()
        return ([dict(zip(labels, row)) for row in np.atleast_2d(x).tolist()],)


def reference_runner(model: bytes, types: Mapping[str, str]) -> Callable[[list[str], dict[str, Any]], Sequence[Any]]:
    """`types` has ONNX's type for each input and output."""
    proto = onnx.ModelProto.FromString(model)

    def unrunnable(error: Exception) -> NotSupportedError:
        operators = ", ".join(dict.fromkeys(node.op_type for node in proto.graph.node))
        return NotSupportedError(f"nothing that is installed runs {operators}; onnx.reference says: {error}")

    is_before_9 = any(not entry.domain and entry.version < 9 for entry in proto.opset_import)
    if is_before_9 and any(node.op_type == "Scan" for node in proto.graph.node):
        raise NotSupportedError("a Scan of opset 8 needs ONNX Runtime; onnx.reference would read it as a later one")
    try:
        evaluator = ReferenceEvaluator(proto, new_ops=[NonMaxSuppression, ZipMap])
    except (NotImplementedError, RuntimeError, ImportError) as error:
        raise unrunnable(error) from error

    def run(outputs: list[str], feeds: dict[str, Any]) -> list[Any]:
        given = {name: value.astype(types[name]) if types[name] in NIBBLES else value for name, value in feeds.items()}
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                results = evaluator.run(outputs, given)
        except (NotImplementedError, ImportError) as error:
            raise unrunnable(error) from error
        return [_own(result, types[name]) for name, result in zip(outputs, results)]

    return run


def _own(result: Any, type: str) -> Any:
    """A result in memory of its own, and as ONNX Runtime gives it. The evaluator is loose about types."""
    if type == "optional" and isinstance(result, list) and len(result) == 1:
        return result[0]
    if not isinstance(result, np.ndarray | np.generic) or type in ("optional", "untyped"):
        return result
    return np.array(result, STORAGE.get(type, object if type == "string" else type), order="C")
