"""A loaded model that ONNX Runtime runs whole. Cutting it into pieces for that same runtime would gain nothing."""

import contextlib
from collections import Counter
from typing import Any

import numpy as np

from ..backends.onnxruntime.as_written import WholeModel
from ..errors import NotSupportedError, ValidationError
from ..importers.plan import AsWritten, Outline, Translation
from ..importers.source import MAX_DECIDING_ELEMENTS
from ..ir.data_types import Array
from ..ir.graph import Origin
from ..placement import Kind, Site
from ..runtime.executable import HostExecutable
from ..runtime.host import as_in_onnx
from ..signature import is_ready
from .translated import TranslatedModel

_FEW_NODES = 16


def outline_of(translation: Translation, is_general: bool) -> Outline:
    nodes = translation.source.graph.nodes
    counts = Counter(node.origin.label for node in nodes if node.op not in ("cast", "identity"))
    checks_indices = len(nodes) <= _FEW_NODES and any(node.op.startswith(("gather", "scatter")) for node in nodes)
    has_overhead = translation.body is not None or checks_indices
    return Outline(has_overhead, is_general, tuple(label for label, count in counts.items() if count > 1))


def written(outline: Outline, source: Any) -> AsWritten | None:
    from ..importers.onnx.as_written import as_written  # It imports onnx, which a warm start does without.

    return as_written(source, outline)


class ModelAsWritten(HostExecutable):
    """The `translation` for the first inputs only tells the placement."""

    def __init__(self, whole: WholeModel, translated: TranslatedModel, translation: Translation) -> None:
        self._whole, self._translated, self._translation = whole, translated, translation
        self._types = {name: declared.type for name, declared in translated.source.inputs.items()}
        self._dtypes = [(name, _dtype(type)) for name, type in self._types.items()]
        self._last_inputs: dict[str, Any] = {}  # As much of them as a translation may depend on, if it does on any.
        self.notes = ["ONNX Runtime runs the whole model as it is written"]

    def run(self, inputs: Any) -> dict[str, Array]:
        """Takes inputs as a user gives them. ONNX Runtime checks their shapes."""
        if not is_ready(inputs, self._dtypes):
            inputs = {n: as_in_onnx(value, self._types[n]) for n, value in self._translated.read_inputs(inputs).items()}
        results = self._whole.run(inputs)
        if self._translated.general is None:
            self._last_inputs = {name: _essence(value) for name, value in inputs.items()}
        return results

    def sites(self) -> list[tuple[Origin, Site]]:
        if last := self._last_inputs:
            inputs = {name: np.zeros(*value) if type(value) is tuple else value for name, value in last.items()}
            with contextlib.suppress(NotSupportedError, ValidationError):
                self._translation, self._last_inputs = self._translated.translate_for(inputs), {}
        nodes = (node for piece in self._translation.pieces() for node in piece.graph.nodes)
        sites = {n.origin: Site(Kind.NATIVE, "", "onnxruntime", "cpu", n.data_type, tuple(self.notes)) for n in nodes}
        sites |= {o: Site(Kind.FALLBACK, why, "host", "cpu") for o, why in (self._translation.on_host or {}).items()}
        return [(origin, sites.get(origin, Site(Kind.UNUSED))) for origin in self._translation.source.origins]


def _dtype(type: str) -> np.dtype[Any] | None:
    return np.dtype(object) if type == "string" else np.dtype(type) if type in np.sctypeDict else None


def _essence(value: Any) -> Any:
    if type(value) is not np.ndarray or value.dtype.hasobject:
        return value
    return value.copy() if value.size <= MAX_DECIDING_ELEMENTS or value.ndim == 1 else (value.shape, value.dtype)
