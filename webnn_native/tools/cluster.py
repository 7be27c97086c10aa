"""Runs one measurement on each worker of a Dask cluster. The workers need the package, and none of the user's files."""

import contextlib
import getpass
import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol, TypeAlias

from ..context import create_context
from ..errors import OperationError, WebNNError
from ..file_changes import check_unchanged
from ..model import Model
from .isolated import in_new_process
from .subjects import ModelFile, Subject

_CHUNK_BYTES = 32 << 20
_SECONDS_TO_CONNECT, _SECONDS_BETWEEN_LOOKS = 15, 0.5


class Report(Protocol):
    def save(self, path: str | os.PathLike[str]) -> None: ...


# From the models and a folder for the compile cache, to a report and whether all was well.
Job: TypeAlias = Callable[[Sequence[Subject], Path | None], tuple[Report, bool]]


class Outcome(NamedTuple):
    """`saved` is the report's JSON. Without one, `text` says why."""

    worker: str
    text: str
    saved: dict[str, Any] | None = None
    is_ok: bool = False


class _Parcel(NamedTuple):
    """A subject without its model, and where in a job's folder that model's file lies."""

    name: str
    inputs: tuple[Any, ...]  # The fields that follow the model.
    model: ModelFile
    place: str


class _Lost(Exception):
    """The worker has left the cluster."""


def on_each_worker(address: str, job: Job, subjects: Sequence[Subject], caches: bool) -> list[Outcome]:
    """Machines work at the same time, and the workers of one machine one after another."""
    from distributed import Client

    files, parcels = _packed(subjects)
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise OperationError(f"cannot reach the Dask scheduler at {address}: {error}") from error

    def on_machine(workers: list[tuple[str, str]]) -> list[Outcome]:
        return [_Worker(client, *worker).run(job, files, parcels, caches) for worker in workers]

    # The client closes first, so that Ctrl-C ends the threads that wait on it.
    with ThreadPoolExecutor(256) as pool, client:
        machines: dict[str, list[tuple[str, str]]] = {}
        for at, info in sorted(client.scheduler_info(n_workers=-1)["workers"].items(), key=lambda w: str(w[1]["name"])):
            others = machines.setdefault(info["host"], [])
            # A worker that has no name goes by its address, whose port would differ in the next result.
            others.append((at, f"{info['host']} #{len(others) + 1}" if info["name"] == at else str(info["name"])))
        if not machines:
            raise OperationError(f"the Dask scheduler at {address} has no workers")
        outcomes = [outcome for found in pool.map(on_machine, machines.values()) for outcome in found]
    for subject in subjects:
        check_unchanged(subject.target._interface.stamps)  # type: ignore[union-attr]
    return outcomes


def _packed(subjects: Sequence[Subject]) -> tuple[dict[str, Path], list[_Parcel]]:
    files, parcels = dict[str, Path](), []
    for index, subject in enumerate(subjects):
        assert isinstance(subject.target, Model)
        source = subject.target._interface
        above = Path(os.path.normpath(source.path)).parent  # A checkpoint's folder may be named "..".
        places = {
            path: PurePosixPath(str(index), *Path(os.path.relpath(path, above)).parts)
            for path in (source.path, *source.files)
        }
        files |= {str(places[path]): path for path in source.files}
        model = ModelFile.of(source)._replace(found=b"")
        parcels.append(_Parcel(subject.name, subject[2:], model, str(places[source.path])))
    return files, parcels


class _Worker:
    def __init__(self, client: Any, address: str, name: str) -> None:
        self._client, self._address, self._name = client, address, name

    def run(self, job: Job, files: dict[str, Path], parcels: Sequence[_Parcel], caches: bool) -> Outcome:
        try:
            folder = self._call(_new_folder)
            try:
                for place, path in files.items():
                    for chunk in _chunks(path):
                        self._call(_append, folder, place, self._sent(chunk))
                order = self._sent(pickle.dumps((job, parcels, caches)))
                return Outcome(self._name, *self._call(in_new_process, _run_job, folder, order))
            finally:
                with contextlib.suppress(_Lost):
                    self._call(shutil.rmtree, folder, True)
        except _Lost:
            return Outcome(self._name, "it left the cluster before it had finished")
        except TypeError:  # The user's options are wrong, on any worker.
            raise
        except Exception as error:  # Whatever a worker raises costs only its own result, as when it lacks the package.
            return Outcome(self._name, str(error) if isinstance(error, WebNNError) else repr(error))

    def _sent(self, content: bytes) -> Any:
        self._check_present()
        try:
            return self._client.scatter(content, workers=[self._address], hash=False, timeout=_SECONDS_TO_CONNECT)
        except (OSError, KeyError) as error:
            raise _Lost from error

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Dask would wait for ever for a task whose only worker has died."""
        from distributed import KilledWorker

        task = self._client.submit(function, *arguments, workers=[self._address], pure=False, retries=0)
        try:
            while True:
                try:
                    return task.result(timeout=_SECONDS_BETWEEN_LOOKS)
                except TimeoutError:
                    self._check_present()
        except (KilledWorker, CancelledError) as error:
            raise _Lost from error

    def _check_present(self) -> None:
        if self._client.status != "running" or self._address not in self._client.nthreads():
            raise _Lost


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield file.read(_CHUNK_BYTES)  # Even of an empty file.
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _new_folder() -> str:
    """In the worker's own folder, which Dask clears if the worker dies."""
    from distributed import get_worker

    return tempfile.mkdtemp(prefix="webnn-", dir=get_worker().local_directory)


def _append(folder: str, place: str, chunk: bytes) -> None:
    (path := Path(folder, place)).parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(chunk)


def _run_job(folder: str, order: bytes) -> tuple[str, dict[str, Any], bool]:
    """The lock keeps out the jobs of other clients, and those of a worker that has another address on this machine."""
    from filelock import FileLock

    job, parcels, caches = pickle.loads(order)
    with (
        FileLock(Path(tempfile.gettempdir(), f"webnn-native-{getpass.getuser()}.lock")),
        create_context(backend="reference") as context,
    ):
        subjects = [
            Subject(name, Model(model._replace(found=Path(folder, place)).open(context), context), *inputs)
            for name, inputs, model, place in parcels
        ]
        report, is_ok = job(subjects, Path(folder, "cache") if caches else None)
    report.save(saved := Path(folder, "result.json"))
    return str(report), json.loads(saved.read_bytes()), is_ok
