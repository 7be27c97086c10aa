"""Calls Core AI's asynchronous functions from ordinary code.

asyncio's own loop will not do: the runtime leaks what `call_soon_threadsafe` returns, and with it every run's results.
"""

import asyncio
import atexit
import queue
import time
import weakref
from collections.abc import Callable, Coroutine, Generator
from typing import Any

_LONGEST_WAIT_AT_EXIT, _PAUSE = 1.0, 0.01


class _Call(asyncio.AbstractEventLoop):
    """All that the runtime asks of a loop and of its future. Awaiting it blocks."""

    def __init__(self) -> None:
        self._outcome = queue.SimpleQueue[tuple[Any, BaseException | None]]()
        _CALLS.add(self)

    def create_future(self) -> Any:
        return self

    def call_soon_threadsafe(self, callback: Any, *arguments: Any, context: Any = None) -> Any:  # type: ignore[override]
        callback(*arguments)

    def set_result(self, result: Any) -> None:
        self._outcome.put((result, None))

    def set_exception(self, error: BaseException) -> None:
        self._outcome.put((None, error))

    def __await__(self) -> Generator[None, None, Any]:
        try:
            result, error = self._outcome.get()
        except KeyboardInterrupt:  # A run cannot be stopped, and is still reading its inputs.
            self._outcome.get()
            raise
        if error is not None:
            raise error
        yield from ()
        return result


_CALLS = weakref.WeakSet[_Call]()


@atexit.register
def _let_the_runtime_finish() -> None:
    """Its thread takes the GIL once more, to let go of a call. If Python has begun to exit, that aborts the process."""
    deadline = time.monotonic() + _LONGEST_WAIT_AT_EXIT
    while _CALLS and time.monotonic() < deadline:
        time.sleep(_PAUSE)


def awaited(start: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    """The caller's thread may be running a loop of its own."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(_Call())  # type: ignore[abstract]
    try:
        start().send(None)
    except StopIteration as done:
        return done.value
    finally:
        asyncio._set_running_loop(outer)
    raise AssertionError("Core AI waited for something other than its own call")
