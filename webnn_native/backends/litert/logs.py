"""Keeps LiteRT's environments from logging as they are made and destroyed."""

import os
from typing import Any

from ... import _native
from ...runtime import forking
from ..logs import SHOW_VARIABLE, without_chatter


def for_good(environment: Any) -> Any:
    """Keeps an environment from being destroyed at exit, when it would log each of its accelerators."""
    forking.abandon(environment)
    return environment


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
