"""The builds that a graph or a model keeps for the shapes that it has met."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

MAX_BUILDS_KEPT = 8

_Build = TypeVar("_Build")


class KeptBuilds(Generic[_Build]):
    """The least recently used go first."""

    def __init__(self) -> None:
        self._builds: collections.OrderedDict[Hashable, _Build] = collections.OrderedDict()
        self._lock = threading.RLock()
        self.has_dropped_any = False

    def get(self, key: Callable[[], Hashable], build: Callable[[], _Build]) -> _Build:
        """The key is asked for again after a build, which may find more that it depends on."""
        with self._lock:
            if (wanted := key()) not in self._builds:
                made = build()
                self._builds[wanted := key()] = made
            self._builds.move_to_end(wanted)
            if len(self._builds) > MAX_BUILDS_KEPT:
                self._builds.popitem(last=False)
                self.has_dropped_any = True
            return self._builds[wanted]
