"""A forked child has its parent's objects but none of its threads, so a runtime that waits for them there hangs."""

import ctypes
import os
import weakref
from typing import Protocol


class _Owner(Protocol):
    def forked(self) -> None: ...


_owners: "weakref.WeakSet[_Owner]" = weakref.WeakSet()


def after_fork(owner: _Owner) -> None:
    """Have `owner.forked()` called in each child that is forked while it lives."""
    _owners.add(owner)


def abandon(inherited: object) -> None:
    """Keep an object from ever being destroyed, even at exit, since its destructor would join threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _tell_owners() -> None:
    for owner in list(_owners):
        owner.forked()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_tell_owners)
