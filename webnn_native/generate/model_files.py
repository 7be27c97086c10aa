"""The files that come with a language model: its tokenizer, chat template and configuration."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import OperationError, ValidationError
from ..importers import hub
from ..importers.checkpoint import layout
from ..importers.checkpoint.gguf_file import read_metadata
from ..importers.formats import is_gguf
from ..model import Model

TOKENIZER = "tokenizer.json"
CONFIGURATIONS = ("generation_config.json", "genai_config.json", "config.json")
TOKENIZER_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # The second is newer, and wins.
MAX_FILE_BYTES = 256 << 20
_FROM_THE_HUB = (TOKENIZER, *TOKENIZER_SETTINGS, "chat_template.*", *CONFIGURATIONS)
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")

TokenizerName = str | os.PathLike[str] | None


class ModelFiles(NamedTuple):
    """What one source has: a GGUF file's keys, or the files of some folders."""

    tokenizer: Path | None = None  # A tokenizer.json, whose settings lie beside it, or the GGUF file.
    folders: tuple[Path, ...] = ()  # Those with the `CONFIGURATIONS`, the nearest first.
    gguf: Mapping[str, Any] | None = None

    def beside_tokenizer(self, name: str) -> Path | None:
        return None if self.tokenizer is None or self.gguf is not None else self.tokenizer.parent / name

    def tokenizer_settings(self) -> dict[str, Any]:
        older, newer = (read_json(self.beside_tokenizer(name)) for name in TOKENIZER_SETTINGS)
        return older | {key: value for key, value in newer.items() if value is not None}

    def configurations(self, name: str) -> list[dict[str, Any]]:
        """What the files of this name hold."""
        found = []
        for path in filter(Path.is_file, (folder / name for folder in self.folders)):
            try:
                found.append(read_json(path))
            except OperationError:
                if name != "config.json":  # That may be any program's.
                    raise
        return found


def find_files(model: Model, tokenizer: TokenizerName = None) -> list[ModelFiles]:
    """Those that `tokenizer` names, if it does, and then the model's own. The first has a tokenizer."""
    source = model._interface
    own = ModelFiles() if source.home is None else _of_model(source.home)
    if tokenizer is not None:
        return [_named(tokenizer), own]
    if own.tokenizer is None:
        raise ValidationError(
            f"there is no {TOKENIZER} beside {source.path}; name one with tokenizer=, or --tokenizer in a command"
        )
    return [own]


def read_text(path: Path | None) -> str | None:
    """None if there is no such file."""
    try:
        if path is None or not path.is_file():
            return None
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise OperationError(f"cannot read {path}: {error}") from error


def read_json(path: Path | None) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = {} if (text := read_text(path)) is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OperationError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise OperationError(f"cannot read {path}: it must hold a JSON object")
    return content


def _of_model(path: Path) -> ModelFiles:
    """On the hub, and so in its clones, a model may lie in onnx/ with the rest above it."""
    if (keys := _gguf_keys(path)) and "tokenizer.ggml.tokens" in keys:
        return ModelFiles(path, gguf=keys)
    own = path if path.is_dir() else path.parent
    above = Path(os.path.normpath(own / os.pardir))
    tokenizer = next(filter(Path.is_file, (folder / TOKENIZER for folder in (own, above))), None)
    is_configured = any((own / name).is_file() for name in CONFIGURATIONS)
    stands_alone = tokenizer.parent == own if tokenizer else is_configured
    return ModelFiles(tokenizer, (own,) if stands_alone else (own, above))


def _gguf_keys(path: Path) -> dict[str, Any] | None:
    head = b""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(64)
    return read_metadata(path) if is_gguf(head) else None


def _named(name: object) -> ModelFiles:
    if not isinstance(name, str | os.PathLike):
        raise ValidationError(f"tokenizer must name a file, a folder or a repository; got {type(name).__name__}")
    path = Path(name)
    if isinstance(name, str):
        if name.startswith(hub.SCHEME):
            path = _download(hub.HubName.parse(name))
        elif _REPOSITORY.fullmatch(name) and not (name.endswith((".json", ".gguf")) or Path(path.parts[0]).exists()):
            path = _download(hub.HubName.parse(hub.SCHEME + name))
    if _is_model(path):
        if (files := _of_model(path)).tokenizer is None:
            raise OperationError(f"there is no {TOKENIZER} beside {name}")
        return files
    if path.is_dir():
        path /= TOKENIZER
    if (keys := _gguf_keys(path)) is not None:
        return ModelFiles(path, gguf=keys)
    return ModelFiles(path, (path.parent,))


def _is_model(path: Path) -> bool:
    """A model's name stands for the tokenizer that goes with it."""
    return path.name in layout.ENTRANCES or path.suffix.lower() in layout.EXPORTED


def _download(name: hub.HubName) -> Path:
    """The named file or folder, with the files that go with a tokenizer."""
    from huggingface_hub import snapshot_download

    inner = Path(name.file or "")
    if _is_model(inner):
        wanted = [folder / file for folder in (inner.parent, inner.parent.parent) for file in _FROM_THE_HUB]
    else:
        is_file = inner.suffix in (".json", ".gguf")
        wanted = [inner] * is_file + [(inner.parent if is_file else inner) / file for file in _FROM_THE_HUB]
    with hub._reaching(name):
        patterns = [file.as_posix() for file in wanted]
        folder = snapshot_download(
            name.repository, repo_type=name.type, revision=name.revision, allow_patterns=patterns
        )
    return Path(str(folder), inner)
