"""Loading models."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .context import MLContext, create_context
from .errors import NotSupportedError
from .importers import hub
from .importers.checkpoint import layout
from .model import Model
from .model import _unpickle as _unpickle  # Stored pickles name it here too.
from .ops.call import Call
from .sources import open_source

if TYPE_CHECKING:
    import onnx


def load(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto,
    context: MLContext | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
) -> Model:
    """Load an ONNX or TFLite model or a language model's checkpoint, to run on `context` (a default one, if None).

    `source` is the path of an `.onnx` or `.tflite` file, its bytes, an `onnx.ModelProto`, the path of a `.gguf` file
    or of a folder with `config.json` and safetensors, or `"hf://OWNER/REPO[@REVISION][/FILE]"` for a model on the
    Hugging Face Hub. `dims` fixes dynamic dimensions.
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
        call.fail(
            f"source must be a path, bytes, an onnx.ModelProto or an hf:// name; got {type(source).__name__}. "
            "For a PyTorch module, use load_torch"
        )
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
    return layout.local_model(Path(name).absolute())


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
