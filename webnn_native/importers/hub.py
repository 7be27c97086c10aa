"""Models on the Hugging Face Hub, named as its own tools name them: `hf://[TYPE/]OWNER/REPO[@REVISION][/FILE]`."""

import contextlib
import os
import re
import urllib.parse
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from .. import _native
from ..errors import NotSupportedError, OperationError, ValidationError
from .checkpoint import layout
from .onnx import wire

SCHEME = "hf://"

# A revision has a slash only if it is one of the hub's own refs; any other is written %2F, as in the hub's URLs.
_NAME = re.compile(
    SCHEME + r"(?:(model|dataset|space)s/)?+(?!buckets/)([\w.-]+/[\w.-]+)"
    r"(?:@(refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(.*))?"
)
_MARKS_OF_A_GENERATOR = ("generation_config.json", "genai_config.json")
_FOR_TEXT = (
    *_MARKS_OF_A_GENERATOR, layout.CONFIG, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json",
)  # fmt: skip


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
    """The model's place in the hub's cache, with all the files that go with it. A checkpoint's place is its folder."""
    files = None
    if name.file is None:
        files, is_complete = _list_files(name)
        name = name._replace(file=_choose_model(name, files, is_complete))
    assert name.file is not None
    file = PurePosixPath(name.file)
    if file.name in layout.ENTRANCES:
        return _download_checkpoint(name, file.parent, files)
    path = download(name)
    snapshot = _Snapshot.of(name, path)
    if file.suffix.lower() == ".gguf":
        snapshot.download(file.with_name(part) for part in layout.gguf_parts(file.name))
        return path
    # The importer refuses data that lies anywhere else.
    data = sorted(Path(os.path.normpath(found)) for found in _external_data(path))
    snapshot.download(found.relative_to(snapshot.folder) for found in data if found.is_relative_to(path.parent))
    with contextlib.suppress(OperationError):  # The model runs without them.
        files = _list_files(snapshot.name)[0] if files is None else files
        folders = file.parent, file.parent.parent
        if _among(files, folders, _MARKS_OF_A_GENERATOR):
            snapshot.download(_among(files, folders, _FOR_TEXT))
    return path


def name_of(path: Path) -> str:
    """A model's name for people. In the hub's cache, a checkpoint's folder is named after its commit."""
    return path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name


class _Snapshot(NamedTuple):
    """A repository at one commit, which all of a model's files must be from."""

    name: HubName
    folder: Path

    @classmethod
    def of(cls, name: HubName, downloaded: Path) -> "_Snapshot":
        folder = downloaded.parents[len(PurePosixPath(name.file or "").parts) - 1]
        return cls(name._replace(revision=folder.name, file=None), folder)

    def download(self, files: Iterable[PurePath]) -> None:
        for file in files:
            download(self.name._replace(file=file.as_posix()))


def _download_checkpoint(name: HubName, inner: PurePosixPath, files: Collection[str] | None) -> Path:
    """The config comes first, so that nobody waits for the weights of a model that is then refused."""
    from .checkpoint.folder import read_config

    name = name._replace(file=str(inner / layout.CONFIG))
    snapshot = _Snapshot.of(name, config := download(name))
    files = _list_files(snapshot.name)[0] if files is None else files
    try:
        read_config(config.parent)
    except NotSupportedError as error:
        if others := layout.models_among(files):
            raise NotSupportedError(f"{error}. {_choice_of(snapshot.name, str(snapshot.name), others)}") from None
        raise
    weights = _among(files, [inner], [layout.WEIGHTS, layout.INDEX])[:1]
    if not weights:
        raise OperationError(f"{name._replace(file=None)} {layout.why_no_weights(files)}")
    snapshot.download([*weights, *_among(files, [inner], _FOR_TEXT)])
    if weights[0].name == layout.INDEX:
        snapshot.download(inner / shard for shard in layout.shards_in(config.with_name(layout.INDEX)))
    return config.parent


def _among(files: Collection[str], folders: Iterable[PurePosixPath], names: Collection[str]) -> list[PurePosixPath]:
    return [folder / name for folder in dict.fromkeys(folders) for name in names if str(folder / name) in files]


def download(name: HubName) -> Path:
    """The hub's client shows the progress bar, and answers from its cache when it is offline."""
    from huggingface_hub import hf_hub_download

    assert name.file is not None
    with _reaching(name):
        return Path(hf_hub_download(name.repository, name.file, repo_type=name.type, revision=name.revision))


def _choose_model(name: HubName, files: Collection[str], is_complete: bool) -> str:
    if exported := layout.exported_model(files, is_complete):
        return exported
    models = layout.models_among(files)
    if layout.CONFIG in files and (layout.WEIGHTS in files or layout.INDEX in files):
        return layout.CONFIG
    if len(models) == 1 and is_complete:
        return models[0]
    where = str(name) if is_complete else f"the hub cannot be reached, and its cache of {name}"
    raise OperationError(_choice_of(name, where, models) if models else f"{where} {layout.why_no_weights(files)}")


def _choice_of(name: HubName, where: str, models: Sequence[str]) -> str:
    return f"{where} has the models {models}; name one, as in {name._replace(file=models[0])}"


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
