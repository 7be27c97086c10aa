"""Keeps runtimes' progress messages off standard error.

LiteRT and Core AI have no switch for them. So while a thread loads a model, that thread's lines are filtered.
What the rest of the program writes is neither held back nor lost.
"""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator

from .. import _native

SHOW_VARIABLE = "WEBNN_NATIVE_RUNTIME_LOGS"

# How their lines start, in the syntax that Python and C++ share.
_CHATTER = (
    r"(?:INFO|VERBOSE): (?:\[[\w/]+\.(?:cc|h):\d+\] |Created TensorFlow Lite|XNNPack )"
    r"|I0000 [\d:.]+ +\d+ \w+\.cc:\d+\] |WARNING: Logging before InitGoogle|Warning: maxDynamic\w+ artificially"
    r"|WARNING: \[[\w/]*npu_registry\.cc"
    r"|ODIE \[default\]: Loading function "
)


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if os.environ.get(SHOW_VARIABLE) != "1":
            if _native.start_log_filter(_CHATTER):
                stack.callback(_native.stop_log_filter)
            elif sys.platform == "win32":
                stack.enter_context(without_chatter_on_the_descriptor())
        yield


@contextlib.contextmanager
def without_chatter_on_the_descriptor() -> Iterator[None]:
    """For Windows, and for Swift, which bypasses C's `stderr`. It is safe only while no other thread may write."""
    with contextlib.ExitStack() as stack:
        if os.environ.get(SHOW_VARIABLE) != "1" and threading.active_count() == 1:
            # With standard error closed, or nowhere to put a file, the messages go where they would.
            with contextlib.suppress(OSError):
                stack.enter_context(_through_a_file())
        yield


@contextlib.contextmanager
def _through_a_file() -> Iterator[None]:
    with os.fdopen(os.dup(2), "wb") as real, tempfile.TemporaryFile() as caught:
        try:
            os.dup2(caught.fileno(), 2)
            yield
        finally:
            os.dup2(real.fileno(), 2)
            caught.seek(0)
            real.writelines(line for line in caught if not re.match(_CHATTER.encode(), line))
