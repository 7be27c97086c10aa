"""Opens a model's file or bytes with the importer for its format."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from .cache.sources import remembered_source
from .importers.formats import is_gguf, is_tflite
from .importers.source import Source
from .owner import Owner


def open_source(
    model: Path | bytes, outputs: Sequence[str] | None, context: Owner, *, only_onnx: bool = False
) -> Source:
    """Every model is read here, for the context that it will run on."""
    if isinstance(model, Path) and not only_onnx and _is_checkpoint(model):
        from .importers.checkpoint.source import CheckpointSource

        # It is not remembered: making its graph takes no longer than reading one from the cache.
        return CheckpointSource(model, outputs)
    cache_dir = context._candidates.first.settings.cache_dir
    if cache_dir is None or isinstance(model, bytes):
        return _read_source(model, outputs, only_onnx)
    return remembered_source(
        model, outputs, cache_dir, lambda: _read_source(model, outputs, only_onnx), repr(only_onnx)
    )


def _read_source(model: Path | bytes, outputs: Sequence[str] | None, only_onnx: bool) -> Source:
    if not only_onnx and _has_format(model, is_tflite, ".tflite"):
        from .importers.tflite.source import TfliteSource

        return TfliteSource(model, outputs)

    from .importers.onnx.source import OnnxSource

    return OnnxSource(model, outputs)


def _is_checkpoint(model: Path) -> bool:
    with contextlib.suppress(OSError):
        return model.is_dir() or _has_format(model, is_gguf, ".gguf")
    return False


def _has_format(model: Path | bytes, starts_so: Callable[[bytes], bool], suffix: str) -> bool:
    """By its content. The suffix only decides which importer says what is wrong with a file that is not a model."""
    if isinstance(model, bytes):
        return starts_so(model)
    with contextlib.suppress(OSError, ValueError), model.open("rb") as file:
        if starts_so(file.read(8)):
            return True
    return model.suffix.lower() == suffix
