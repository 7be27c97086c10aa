"""Compiles on another thread, one graph at a time, and gives way when the graph is dropped or the process exits."""

import atexit
import contextvars
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..errors import OperationError

_Result = TypeVar("_Result")

# A runtime's own compiler cannot be interrupted. The process waits this long for it, and then exits all the same.
_EXIT_PATIENCE_SECONDS = 1.0

_stop: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)
_running: weakref.WeakKeyDictionary[Future[Any], threading.Event] = weakref.WeakKeyDictionary()
_one_at_a_time = threading.Lock()


class _Cancelled(BaseException):
    pass


def stop_if_cancelled() -> None:
    """Called between passes. It does nothing outside the background."""
    if (stop := _stop.get()) is not None and stop.is_set():
        raise _Cancelled


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """Dropping the future cancels the work, which therefore must not refer to the future's owner."""
    future, stop = Future[_Result](), threading.Event()
    awaited = weakref.ref(future, lambda _: stop.set())

    def run() -> None:
        _stop.set(stop)
        with _one_at_a_time:
            try:
                stop_if_cancelled()
                result = work()
                (awaited() or Future()).set_result(result)
            except BaseException as error:  # It is raised again for whoever takes the result.
                (awaited() or Future()).set_exception(error)

    _running[future] = stop
    threading.Thread(target=contextvars.copy_context().run, args=[run], name="webnn-compile", daemon=True).start()
    return future


@atexit.register
def _stop_all() -> None:
    for stop in list(_running.values()):
        stop.set()
    if _one_at_a_time.acquire(timeout=_EXIT_PATIENCE_SECONDS):
        _one_at_a_time.release()


def _unlock_in_child() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()
    for future in (future for future in list(_running) if not future.done()):
        future.set_exception(OperationError("the process was forked while it compiled"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
