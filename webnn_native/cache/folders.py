"""Where a backend's compiled files go: into the cache if the context has one, else into a temporary folder."""

import atexit
import contextlib
import contextvars
import functools
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import xxhash

from ..errors import OperationError
from ..files import ascii_alias
from ..ir.fingerprint import fingerprint
from ..ir.graph import Graph
from ..machine import installed_releases, processor_identity
from ..runtime.executable import DeviceLost, Executable
from .guards import guard_mapped_files
from .store import MODEL_NAME, Store

_Loaded = TypeVar("_Loaded")

_NOTE = "note"

_model_name: contextvars.ContextVar[str | None] = contextvars.ContextVar("model_name", default=None)


@contextlib.contextmanager
def building_for(model: str | None) -> Iterator[None]:
    """Entries that are made meanwhile get the model's name, for `webnn-native cache` to list."""
    token = _model_name.set(model)
    try:
        yield
    finally:
        _model_name.reset(token)


def entry_name(graph: Graph | None, key: Sequence[str]) -> str:
    """`key` starts with the kind of entry, and then has whatever else the files depend on."""
    parts = (*key, graph and fingerprint(graph), _own_code(), installed_releases(), processor_identity())
    kind = "".join(filter(str.isalnum, key[0]))
    return f"{kind}-{xxhash.xxh3_128_hexdigest(repr(parts).encode())}"


def from_cache_or_temporary(
    graph: Graph,
    cache_dir: Path | None,
    key: Sequence[str],
    write: Callable[[Path], None],
    load: Callable[[Path], _Loaded],
    needs_files: bool = False,
) -> _Loaded:
    """`load` of a folder that `write` has filled, now or in an earlier process."""
    loaded = from_cache(graph, cache_dir, key, write, load)
    return in_temporary_folder(write, load, needs_files) if loaded is None else loaded


def from_cache(
    graph: Graph | None,
    cache_dir: Path | None,
    key: Sequence[str],
    write: Callable[[Path], None],
    load: Callable[[Path], _Loaded],
) -> _Loaded | None:
    """None if there is no cache, or if it does not work, as on a full disk. A build never fails because of it."""
    if cache_dir is None:
        return None
    store, name = Store(cache_dir), entry_name(graph, key)

    def fill(folder: Path) -> None:
        write(ascii_alias(folder))
        if model := _model_name.get():
            (folder / MODEL_NAME).write_text(model, "utf-8", "replace")

    try:
        folder = store.find(name) or store.add(name, fill)
        loaded = load(ascii_alias(folder))
    except DeviceLost:
        raise
    except (OSError, OperationError) as error:
        store.remove(store.root / name)
        warnings.warn(f"building without the cache in {cache_dir}: {error}", stacklevel=1)
        return None
    if isinstance(loaded, Executable):
        guard_mapped_files(folder.rglob("*"), loaded)
    return loaded


def recall(graph: Graph | None, cache_dir: Path | None, key: Sequence[str]) -> bytes | None:
    """What `remember` kept for this graph and key, if anything."""
    with contextlib.suppress(OSError):
        if cache_dir is not None and (folder := Store(cache_dir).find(entry_name(graph, key))) is not None:
            return (folder / _NOTE).read_bytes()
    return None


def remember(graph: Graph | None, cache_dir: Path | None, key: Sequence[str], content: bytes) -> None:
    def write(folder: Path) -> None:
        (folder / _NOTE).write_bytes(content)

    if cache_dir is not None:
        store = Store(cache_dir)
        if os.path.lexists(outdated := store.root / entry_name(graph, key)):
            store.remove(outdated)
    from_cache(graph, cache_dir, key, write, lambda folder: folder)


class HeldFolder:
    """Loaded by `in_temporary_folder` with `needs_files`, it keeps that folder for as long as it lasts itself."""

    def __init__(self, path: Path) -> None:
        self.path = path


def in_temporary_folder(
    write: Callable[[Path], None], load: Callable[[Path], _Loaded], needs_files: bool = False
) -> _Loaded:
    """Unless it `needs_files`, what is loaded has them mapped, and they are deleted at once."""
    remove_released_folders()
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix="webnn-"))
        write(ascii_alias(folder))
        loaded = load(ascii_alias(folder))
    except BaseException as error:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise OperationError(f"cannot write the compiled graph to the temporary folder: {error}") from error
        raise
    if not needs_files:
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Windows keeps a file for as long as it is mapped.
        weakref.finalize(loaded, _remove_when_released, folder, os.getpid())
    return loaded


_unremoved: set[Path] = set()


def _remove_when_released(folder: Path, owner: int) -> None:
    """A finaliser runs while its object still maps the files, so Windows may refuse. It is tried again later."""
    if os.getpid() == owner:  # A forked child leaves its parent's folders alone.
        _unremoved.add(folder)
        remove_released_folders()


@atexit.register
def remove_released_folders() -> None:
    for folder in list(_unremoved):
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            _unremoved.discard(folder)


@functools.cache
def _own_code() -> str:
    """The version number does not change between the commits that people install from."""
    digest = xxhash.xxh3_128()
    for parent, folders, names in os.walk(Path(__file__).parent.parent):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py"):
                digest.update(Path(parent, name).read_bytes())
    return digest.hexdigest()
