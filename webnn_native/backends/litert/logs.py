"""Keeps LiteRT's progress messages off standard error.

It prints them through C's `stderr`, and its wheel exports no switch. So while a thread loads a model, that thread's
lines are filtered. What the rest of the program writes is neither held back nor lost.
"""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from ... import _native
from ...runtime import forking

SHOW_VARIABLE = "WEBNN_NATIVE_RUNTIME_LOGS"

# How its lines start, in the syntax that Python and C++ share.
_CHATTER = (
    r"(?:INFO|VERBOSE): (?:\[[\w/]+\.(?:cc|h):\d+\] |Created TensorFlow Lite|XNNPack )"
    r"|I0000 [\d:.]+ +\d+ \w+\.cc:\d+\] |WARNING: Logging before InitGoogle|Warning: maxDynamic\w+ artificially"
    r"|WARNING: \[[\w/]*npu_registry\.cc"
)


def for_good(environment: Any) -> Any:
    """Keeps an environment from being destroyed at exit, when it would log each of its accelerators."""
    forking.abandon(environment)
    return environment


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if os.environ.get(SHOW_VARIABLE) != "1":
            if _native.start_log_filter(_CHATTER):
                stack.callback(_native.stop_log_filter)
            elif sys.platform == "win32" and threading.active_count() == 1:
                # With standard error closed, or nowhere to put a file, the messages go where they would.
                with contextlib.suppress(OSError):
                    stack.enter_context(_through_a_file())
        yield


@contextlib.contextmanager
def _through_a_file() -> Iterator[None]:
    """On Windows only the descriptor can be redirected, which is safe while no other thread may use it."""
    with os.fdopen(os.dup(2), "wb") as real, tempfile.TemporaryFile() as caught:
        try:
            os.dup2(caught.fileno(), 2)
            yield
        finally:
            os.dup2(real.fileno(), 2)
            caught.seek(0)
            real.writelines(line for line in caught if not re.match(_CHATTER.encode(), line))


_is_primed = False


def prime(buffer: Any) -> None:
    """The first use of any `TensorBuffer` makes an environment of its own, which logs then and again at exit."""
    global _is_primed
    if _is_primed or os.environ.get(SHOW_VARIABLE) == "1":
        return
    _is_primed = True
    # C++ destroys it after Python has ended, between the exit handlers that are added before and after it.
    _native.stop_log_filter_at_exit()
    with without_chatter():
        buffer.read(1, "uint8")
    _native.start_log_filter_at_exit()
