"""The files that come with a language model: its tokenizer, chat template and configuration."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import OperationError, ValidationError
from ..importers import hub
from ..model import Model

TOKENIZER = "tokenizer.json"
CONFIGURATIONS = ("generation_config.json", "genai_config.json", "config.json")
_FROM_THE_HUB = (TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "chat_template.*", *CONFIGURATIONS)
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")

TokenizerName = str | os.PathLike[str] | None


class ModelFiles(NamedTuple):
    """What one source has: a GGUF file's keys, or the files of some folders."""

    tokenizer: Path | None = None  # A tokenizer.json, whose settings lie beside it, or the GGUF file.
    configuration: Path | None = None  # The folder with the `CONFIGURATIONS`.
    gguf: Mapping[str, Any] | None = None

    def beside_tokenizer(self, name: str) -> Path | None:
        return None if self.tokenizer is None or self.gguf else self.tokenizer.with_name(name)

    def tokenizer_settings(self) -> dict[str, Any]:
        """Older checkpoints name their special tokens in a file of their own."""
        older, newer = (
            read_json(self.beside_tokenizer(n)) for n in ("special_tokens_map.json", "tokenizer_config.json")
        )
        return older | {key: value for key, value in newer.items() if value is not None}

    def read_configuration(self, name: str) -> dict[str, Any]:
        try:
            return read_json(self.configuration and self.configuration / name)
        except OperationError:
            if name != "config.json":
                raise
            return {}  # It may be any program's.


def find_files(model: Model, tokenizer: TokenizerName = None) -> list[ModelFiles]:
    """Those that `tokenizer` names, if it does, and then the model's own. The first has a tokenizer."""
    source = model._interface
    own = ModelFiles() if source.content is not None else _of_model(source.path)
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
        return path.read_text("utf-8-sig") if path is not None and path.is_file() else None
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
    own = path if path.is_dir() else path.parent
    tokenizer = next(filter(Path.is_file, (folder / TOKENIZER for folder in (own, own.parent))), None)
    folders = (own,) if tokenizer and tokenizer.parent == own else (own, own.parent)
    configured = (folder for folder in folders if any((folder / name).is_file() for name in CONFIGURATIONS))
    return ModelFiles(tokenizer, next(configured, None))


def _named(name: object) -> ModelFiles:
    if not isinstance(name, str | os.PathLike):
        raise ValidationError(f"tokenizer must name a file, a folder or a repository; got {type(name).__name__}")
    path = Path(name)
    if isinstance(name, str):
        if name.startswith(hub.SCHEME):
            path = _download(hub.HubName.parse(name))
        elif _REPOSITORY.fullmatch(name) and not (name.endswith((".json", ".gguf")) or Path(path.parts[0]).exists()):
            path = _download(hub.HubName.parse(hub.SCHEME + name))
    if path.is_dir():
        path /= TOKENIZER
    return ModelFiles(path, path.parent)


def _download(name: hub.HubName) -> Path:
    """The named file or folder, with the files that go with a tokenizer."""
    from huggingface_hub import snapshot_download

    inner = Path(name.file or "")
    is_file = inner.suffix in (".json", ".gguf")
    wanted = [inner] * is_file + [(inner.parent if is_file else inner) / file for file in _FROM_THE_HUB]
    with hub._reaching(name):
        patterns = [file.as_posix() for file in wanted]
        folder = snapshot_download(
            name.repository, repo_type=name.type, revision=name.revision, allow_patterns=patterns
        )
    return Path(str(folder), inner)
