"""Lets Ctrl-C stop a long native call. Python runs a signal's handler only once the main thread is back from it."""

import contextlib
import functools
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_STOPPING = {getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)}


class _Watcher:
    """The interpreter writes the number of each signal that has a handler to the wake-up socket, at once."""

    def __init__(self) -> None:
        self._reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        self.stop: Callable[[], object] | None = None
        self.replaced = -1  # The program's own wake-up descriptor, as an event loop has.
        threading.Thread(target=self._watch, name="webnn-signals", daemon=True).start()

    def _watch(self) -> None:
        self._reader.setblocking(True)
        while numbers := self._reader.recv(64):
            with contextlib.suppress(OSError):
                os.write(self.replaced, numbers)
            if (stop := self.stop) is not None and not _STOPPING.isdisjoint(numbers):
                stop()


@functools.cache
def _watcher(process: int) -> _Watcher:
    return _Watcher()


def interruptibly(call: Callable[[], _Result], stop: Callable[[], object]) -> _Result:
    """`stop` is called on another thread if such a signal comes during the call."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    watcher = _watcher(os.getpid())
    watcher.stop, watcher.replaced = stop, signal.set_wakeup_fd(watcher.writer.fileno())
    try:
        return call()
    finally:
        signal.set_wakeup_fd(watcher.replaced)
        watcher.stop = None
