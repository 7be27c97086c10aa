"""Builds on another thread, one at a time, which give way when their graph is dropped or the process exits."""

import atexit
import contextvars
import os
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

_Result = TypeVar("_Result")

# A runtime's own compiler cannot be interrupted. The process waits this long for it, and then exits all the same.
_EXIT_PATIENCE_SECONDS = 1.0

_stop: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)
_running: weakref.WeakKeyDictionary[threading.Thread, threading.Event] = weakref.WeakKeyDictionary()
_one_at_a_time = threading.Lock()


class _Cancelled(BaseException):
    pass


def stop_if_cancelled() -> None:
    """Called between passes. It does nothing outside a background build."""
    if (stop := _stop.get()) is not None and stop.is_set():
        raise _Cancelled


class Background(Generic[_Result]):
    """`work` must not refer to this object's owner, since dropping this object is what cancels it."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        stop = threading.Event()
        results: list[_Result] = []
        errors: list[Exception] = []

        def run() -> None:
            _stop.set(stop)
            try:
                with _one_at_a_time:
                    stop_if_cancelled()
                    results.append(work())
            except _Cancelled:
                pass
            except Exception as error:  # It is raised again for whoever takes the result.
                errors.append(error)

        self._results, self._errors = results, errors
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[run], name="webnn-build", daemon=True
        )
        _running[self._thread] = stop
        weakref.finalize(self, stop.set)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return bool(self._results or self._errors)

    def wait(self) -> bool:
        """False if it will never end, as in a forked child."""
        self._thread.join()
        return self.is_done

    def result(self) -> _Result:
        if self._errors:
            raise self._errors[0]
        return self._results[0]


@atexit.register
def _stop_all() -> None:
    for stop in list(_running.values()):
        stop.set()
    if _one_at_a_time.acquire(timeout=_EXIT_PATIENCE_SECONDS):
        _one_at_a_time.release()


def _unlock_in_child() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
