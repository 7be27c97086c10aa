"""Models on the Hugging Face Hub, named as its own tools name them: `hf://[TYPE/]OWNER/REPO[@REVISION][/FILE]`."""

import contextlib
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import _native
from ..errors import OperationError, ValidationError
from .onnx import wire

SCHEME = "hf://"

# A revision has a slash only if it is one of the hub's own refs; any other is written %2F, as in the hub's URLs.
_NAME = re.compile(
    SCHEME + r"(?:(model|dataset|space)s/)?+(?!buckets/)([\w.-]+/[\w.-]+)"
    r"(?:@(refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(.*))?"
)
_SUFFIXES = (".onnx", ".tflite")
_USUAL_FILE = "onnx/model.onnx"


class HubName(NamedTuple):
    repository: str
    revision: str | None
    file: str | None
    type: str = "model"

    @classmethod
    def parse(cls, text: str) -> "HubName":
        found = _NAME.fullmatch(text)
        if found is None or ".." in re.split(r"[/\\]", urllib.parse.unquote(text)):
            raise ValidationError(f"a model on the hub is named {SCHEME}OWNER/REPO[@REVISION][/FILE]; got {text!r}")
        type, repository, revision, file = found.groups()
        return cls(repository, revision and urllib.parse.unquote(revision), file or None, type or "model")

    def __str__(self) -> str:
        revision = f"@{urllib.parse.quote(self.revision, safe='')}" if self.revision else ""
        type = "" if self.type == "model" else f"{self.type}s/"
        return f"{SCHEME}{type}{self.repository}{revision}{f'/{self.file}' if self.file else ''}"


def download_model(name: HubName) -> Path:
    """The model's place in the hub's cache, with its external data beside it."""
    file = name.file or _choose_model(name)
    path = download(name._replace(file=file))
    snapshot = path.parents[len(Path(file).parts) - 1]  # It is named after the commit, which the data must be from.
    for data in sorted(Path(os.path.normpath(found)) for found in _external_data(path)):
        if data.is_relative_to(path.parent):  # The importer refuses any other.
            download(name._replace(revision=snapshot.name, file=data.relative_to(snapshot).as_posix()))
    return path


def download(name: HubName) -> Path:
    """The hub's client shows the progress bar, and answers from its cache when it is offline."""
    from huggingface_hub import hf_hub_download

    assert name.file is not None
    with _reaching(name):
        return Path(hf_hub_download(name.repository, name.file, repo_type=name.type, revision=name.revision))


def _choose_model(name: HubName) -> str:
    files, is_complete = _list_files(name)
    models = sorted(file for file in files if file.lower().endswith(_SUFFIXES))
    if _USUAL_FILE in models:
        return _USUAL_FILE
    # A cache that holds only model_q4.onnx, say, must not make it stand for the model that it is a variant of.
    if len(models) == 1 and (is_complete or not Path(models[0]).name.startswith("model_")):
        return models[0]
    where = str(name) if is_complete else f"the hub cannot be reached, and its cache of {name}"
    if not models:
        raise OperationError(f"{where} has no .onnx or .tflite file")
    raise OperationError(f"{where} has the models {models}; name one, as in {name._replace(file=models[0])}")


def _list_files(name: HubName) -> tuple[list[str], bool]:
    """The repository's files and True or, if the hub cannot be reached, those in the cache and False."""
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        with _reaching(name):
            return list_repo_files(name.repository, repo_type=name.type, revision=name.revision), True
    except OperationError as error:
        try:
            cached = snapshot_download(
                name.repository, repo_type=name.type, revision=name.revision, local_files_only=True, ignore_patterns="*"
            )
        except (OSError, ValueError):
            raise error from error.__cause__
    return [file.relative_to(cached).as_posix() for file in Path(cached).rglob("*") if file.is_file()], False


def _external_data(path: Path) -> frozenset[Path]:
    """Empty for a file that is not an ONNX model, or is damaged, which is for its importer to say."""
    try:
        skeleton, _ = wire.without_raw_data(memoryview(_native.map_file(path, 0, path.stat().st_size)))
    except (OSError, ValueError):
        return frozenset()
    if b"location" not in skeleton:  # The key of every reference to a file. Most models are spared importing onnx.
        return frozenset()

    import onnx
    from google.protobuf.message import DecodeError

    from .onnx.data_files import data_files

    try:
        return data_files(onnx.ModelProto.FromString(skeleton), path)
    except DecodeError:
        return frozenset()


@contextlib.contextmanager
def _reaching(name: HubName) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        raise OperationError(f"cannot download {name}: {' '.join(str(error).split())}") from error
