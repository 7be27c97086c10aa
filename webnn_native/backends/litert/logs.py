"""Keeps LiteRT's progress messages off standard error.

It prints them from C++, and its wheel exports no switch. So while it loads a model, the descriptor points to a file,
and whatever else arrives there, from other threads too, is passed on afterwards.
"""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from ...runtime import forking

SHOW_VARIABLE = "WEBNN_NATIVE_RUNTIME_LOGS"

_CHATTER = re.compile(
    rb"(?:(?:INFO|VERBOSE): (?:\[\w+\.(?:cc|h):\d+\] |Created TensorFlow Lite|XNNPack )"
    rb"|I0000 [\d:.]+ +\d+ \w+\.cc:\d+\] |WARNING: Logging before InitGoogle|Warning: maxDynamic\w+ artificially"
    rb"|WARNING: \[npu_registry\.cc)[^\n]*\n"
)
_redirecting = threading.RLock()


def for_good(environment: Any) -> Any:
    """Keeps an environment from being destroyed at exit, when it would log each of its accelerators."""
    forking.abandon(environment)
    return environment


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # With standard error closed, or nowhere to put a file, the messages go where they would.
        with contextlib.suppress(OSError):
            if os.environ.get(SHOW_VARIABLE) != "1":
                stack.enter_context(_filtered())
        yield


@contextlib.contextmanager
def _filtered() -> Iterator[None]:
    with _redirecting, os.fdopen(os.dup(2), "wb") as real, tempfile.TemporaryFile() as caught:
        try:
            os.dup2(caught.fileno(), 2)
            yield
        finally:
            os.dup2(real.fileno(), 2)
            caught.seek(0)
            real.write(_CHATTER.sub(b"", caught.read()))


_is_primed = False


def prime(buffer: Any) -> None:
    """The first use of any `TensorBuffer` makes an environment of its own, which logs then and again at exit."""
    global _is_primed
    if _is_primed or os.environ.get(SHOW_VARIABLE) == "1":
        return
    _is_primed = True
    # C++ destroys it after Python has ended, between the exit handlers that are registered before and after it. They
    # run in reverse: the second closes standard error, and the first gets that descriptor back as the lowest free one.
    with contextlib.suppress(OSError):
        _at_c_exit("dup", os.dup(2))
    with without_chatter():
        buffer.read(1, "uint8")
    _at_c_exit("close", 2)


def _at_c_exit(function: str, argument: int) -> None:
    if sys.platform != "win32":
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc[function], ctypes.c_void_p(argument), None)
