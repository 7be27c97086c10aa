"""Loading models, and pickling them as the way to load them again."""

import collections
import copyreg
import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .context import MLContext, create_context
from .model import Model
from .ops.call import Call

MAX_UNPICKLED_KEPT = 4


def load_onnx(
    path: str | os.PathLike[str],
    context: MLContext | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
) -> Model:
    """Load an ONNX model, to run on `context` (a default one, if None).

    `dims` fixes named dimensions. `outputs` may name inner values, which cuts off the rest of the model. Raises
    `OperationError` for a file that is not a readable model, and `NotSupportedError`, which lists every operator in
    the way, for one that WebNN cannot express.
    """
    from .importers.onnx.source import OnnxSource

    call = Call(None, "load_onnx", "")
    if not isinstance(path, str | os.PathLike):
        call.fail(f"path must be the path of an .onnx file; got {type(path).__name__}")
    if not isinstance(context, MLContext | None):
        call.fail(f"context must be an MLContext, from create_context(); got {type(context).__name__}")
    names = None if outputs is None else call.check_items("outputs", outputs)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        call.fail(f"outputs must be a list of one or more names; got {outputs!r}")
    return Model(OnnxSource(Path(path).absolute(), names).with_dims(dims), context or create_context())


def _reduce(model: Model) -> tuple[Any, ...]:
    source = model._source
    return _unpickle, (model._token, str(source.path), source.fixed, source.chosen_outputs, model._context._arguments)


copyreg.pickle(Model, _reduce)

_unpickled: collections.OrderedDict[Hashable, Model] = collections.OrderedDict()
_unpickling = threading.Lock()


def _unpickle(
    token: str, path: str, dims: dict[str, int], outputs: Sequence[str] | None, arguments: dict[str, Any]
) -> Model:
    """A pool sends the model again with each task, so a worker keeps the last few that it has loaded."""
    key = token, os.getpid()  # A runtime's threads do not survive a fork.
    with _unpickling:
        model = _unpickled.pop(key, None) or load_onnx(path, create_context(**arguments), dims=dims, outputs=outputs)
        model._token, _unpickled[key] = token, model
        if len(_unpickled) > MAX_UNPICKLED_KEPT:
            _unpickled.popitem(last=False)
    return model
