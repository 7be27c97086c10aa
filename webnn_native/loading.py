"""Loading models, and pickling them as the way to load them again."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import os
import sys
import threading
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .cache.sources import remembered_source
from .context import MLContext, create_context
from .errors import NotSupportedError
from .file_changes import check_unchanged
from .importers import hub
from .importers.formats import is_tflite
from .importers.source import Source
from .model import Model
from .ops.call import Call

if TYPE_CHECKING:
    import onnx

MAX_UNPICKLED_KEPT = 4


def load(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto,
    context: MLContext | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
) -> Model:
    """Load an ONNX or TFLite model, to run on `context` (a default one, if None).

    `source` is the path of an `.onnx` or `.tflite` file, its bytes, an `onnx.ModelProto`, or
    `"hf://OWNER/REPO[@REVISION][/FILE]"` for a model on the Hugging Face Hub. `dims` fixes named dimensions.
    `outputs` may name inner values, which cuts off the rest of the model.

    Raises `OperationError` for what is not a readable model, and `NotSupportedError`, which lists every operator in
    the way, for one that cannot run.
    """
    call = Call(None, "load", "")
    check_context(call, context)
    names = _check_outputs(call, outputs)
    found: Path | bytes
    if isinstance(source, str | os.PathLike):
        found = local_path(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        found = bytes(source)
    elif "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        found = serialized(source)
    else:
        call.fail(f"source must be a path, bytes, an onnx.ModelProto or an hf:// name; got {type(source).__name__}")
    context = context or create_context()
    return Model(open_source(found, names, context).with_dims(dims), context)


def load_onnx(
    path: str | os.PathLike[str],
    context: MLContext | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
) -> Model:
    """`load`, for the path of an `.onnx` file alone."""
    call = Call(None, "load_onnx", "")
    if not isinstance(path, str | os.PathLike):
        call.fail(f"path must be the path of an .onnx file; got {type(path).__name__}")
    check_context(call, context)
    names = _check_outputs(call, outputs)
    context = context or create_context()
    return Model(open_source(Path(path).absolute(), names, context, only_onnx=True).with_dims(dims), context)


def local_path(name: str | os.PathLike[str]) -> Path:
    """The file that `load` reads for a name. One on the hub is downloaded first."""
    if isinstance(name, str) and name.startswith(hub.SCHEME):
        return hub.download_model(hub.HubName.parse(name))
    return Path(name).absolute()


def open_source(
    model: Path | bytes, outputs: Sequence[str] | None, context: MLContext, *, only_onnx: bool = False
) -> Source:
    """Every model is read here, for the context that it will run on."""
    cache_dir = context._candidates.first.settings.cache_dir
    if cache_dir is None or isinstance(model, bytes):
        return _read_source(model, outputs, only_onnx)
    return remembered_source(
        model, outputs, cache_dir, lambda: _read_source(model, outputs, only_onnx), repr(only_onnx)
    )


def _read_source(model: Path | bytes, outputs: Sequence[str] | None, only_onnx: bool) -> Source:
    if not only_onnx and _is_tflite(model):
        from .importers.tflite.source import TfliteSource

        return TfliteSource(model, outputs)

    from .importers.onnx.source import OnnxSource

    return OnnxSource(model, outputs)


def _is_tflite(model: Path | bytes) -> bool:
    """By its content. The suffix only decides which importer says what is wrong with a file that is not a model."""
    if isinstance(model, bytes):
        return is_tflite(model)
    with contextlib.suppress(OSError, ValueError), model.open("rb") as file:
        if is_tflite(file.read(8)):
            return True
    return model.suffix.lower() == ".tflite"


def serialized(model: onnx.ModelProto) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise NotSupportedError(
            f"a model in memory may have 2 GB at most; save it with external data, and load its path ({error})"
        ) from error


def check_context(call: Call, context: object) -> None:
    if not isinstance(context, MLContext | None):
        call.fail(f"context must be an MLContext, from create_context(); got {type(context).__name__}")


def _check_outputs(call: Call, outputs: Sequence[str] | None) -> Sequence[str] | None:
    names = None if outputs is None else call.check_items("outputs", outputs)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        call.fail(f"outputs must be a list of one or more names; got {outputs!r}")
    return names


def _reduce(model: Model) -> tuple[Any, ...]:
    source = model._interface
    check_unchanged(source.stamps)
    found = source.content or str(source.path)
    arguments = model._token, found, source.fixed, source.chosen_outputs, model._context._arguments
    return _unpickle, arguments, {"_optimization": model.optimization}


copyreg.pickle(Model, _reduce)

_unpickled: collections.OrderedDict[Hashable, Model] = collections.OrderedDict()
_unpickling = threading.Lock()


def _unpickle(
    token: str, source: str | bytes, dims: dict[str, int], outputs: Sequence[str] | None, arguments: dict[str, Any]
) -> Model:
    """A pool sends the model again with each task, so a worker keeps the last few that it has loaded."""
    key = token, os.getpid()  # A runtime's threads do not survive a fork.
    with _unpickling:
        model = _unpickled.pop(key, None)
        if model is None or model._parts is None:  # The last task may have destroyed it.
            model = load(source, create_context(**arguments), dims=dims, outputs=outputs)
        model._token, _unpickled[key] = token, model
        if len(_unpickled) > MAX_UNPICKLED_KEPT:
            _unpickled.popitem(last=False)
    return model
