"""Calls a function in a new Python process.

`multiprocessing` would run the user's main script again, and a Dask worker may not use it at all.
"""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..errors import OperationError, WebNNError

_Result = TypeVar("_Result")
# With the caller's own path, so that it finds the same packages and plug-ins.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(sys.argv[1])"


class Crashed(OperationError):
    """The process ended without an answer."""


def in_new_process(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """It raises what the function raises, if that is one of the errors that users are shown."""
    with tempfile.TemporaryDirectory(prefix="webnn-") as folder:
        Path(folder, "call").write_bytes(pickle.dumps((os.getpid(), function, arguments)))
        command = [sys.executable, "-c", _PROGRAM, folder, *map(os.fspath, sys.path)]
        with Path(folder, "log").open("wb") as log:
            status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if not Path(folder, "answer").exists():
            last = Path(folder, "log").read_text("utf-8", "replace").strip().rpartition("\n")[2]
            raise Crashed(f"its process ended with the status {status}{f': {last}' if last else ''}")
        result, error = pickle.loads(Path(folder, "answer").read_bytes())
    if error is not None:
        raise error
    return result


def _serve(folder: str) -> None:
    caller, function, arguments = pickle.loads(Path(folder, "call").read_bytes())
    threading.Thread(target=_end_with, args=(caller, folder), daemon=True).start()
    answer: tuple[Any, Exception | None]
    try:
        answer = function(*arguments), None
    except (WebNNError, TypeError, OverflowError, IndexError, MemoryError) as error:
        answer = None, error
    Path(folder, "part").write_bytes(pickle.dumps(answer))
    Path(folder, "part").rename(Path(folder, "answer"))


def _end_with(caller: int, folder: str) -> None:
    """An orphan would disturb the next measurement on this machine."""
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(caller)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
