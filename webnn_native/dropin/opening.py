"""The model that a session is given, read as its `SessionOptions` say."""

import contextlib
from pathlib import Path
from typing import Any

from .. import _native
from ..context import MLContext
from ..errors import NotSupportedError, OperationError, ValidationError
from ..importers.formats import is_tflite
from ..importers.onnx.header import Header, read_header
from ..importers.source import Source
from ..model import Model
from ..sources import open_source
from . import session_options

_ORT_FORMAT = b"ORTM"


def open_model(model: Path | bytes, options: Any, context: MLContext) -> tuple[Model, Header]:
    """Raises `NotSupportedError` for a model or an option that is for ONNX Runtime's own engine alone."""
    header = _header(model)
    session_options.check_supported(options, header)
    source: Source
    if isinstance(model, bytes) and header.data_files and (folder := session_options.data_folder(options)):
        from ..importers.onnx.source import OnnxSource

        source = OnnxSource(model, None, str(folder / "model.onnx"))
    else:
        source = open_source(model, None, context)
    dims = session_options.fixed_dimensions(options, source.inputs, header)
    try:
        return Model(source.with_dims(dims or None), context), header
    except (OperationError, ValidationError) as error:  # ONNX Runtime checks less, and some of that only in a run.
        raise NotSupportedError(str(error)) from error


def files_of(model: Path | bytes, options: Any) -> list[Path]:
    """Those that ONNX Runtime's own engine may map."""
    own = [model] if isinstance(model, Path) else []
    folders = filter(None, [*(path.parent for path in own), session_options.data_folder(options)])
    with contextlib.suppress(NotSupportedError):
        return own + [folder / location for folder in folders for location in _header(model).data_files]
    return own


def _header(model: Path | bytes) -> Header:
    """Empty for what is not an ONNX model, or is damaged, which is for its importer to say."""
    try:
        content = memoryview(_native.map_file(model, 0, model.stat().st_size) if isinstance(model, Path) else model)
        if content[4:8] == _ORT_FORMAT:
            raise NotSupportedError("the model is in ONNX Runtime's own format")
        if not is_tflite(content):
            return read_header(content)
    except (OSError, ValueError):
        pass
    return read_header(memoryview(b""))
