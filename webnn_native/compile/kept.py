"""The builds that a graph or a model keeps for the shapes that it has met."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

# Each build also holds threads and open files, so even the smallest are limited.
MAX_BUILDS_KEPT = 64
MAX_BYTES_KEPT = 512 << 20
_LEAST_BUILDS_KEPT = 3  # However large: a decoder alternates between a prompt's shape and a token's.
_BUILDS_BEFORE_WARNING = 8


class _Holding(Protocol):
    @property
    def held_bytes(self) -> int: ...


_Build = TypeVar("_Build", bound=_Holding)


class KeptBuilds(Generic[_Build]):
    """When they hold too much memory, the least recently used go."""

    def __init__(self) -> None:
        self._builds: collections.OrderedDict[Hashable, _Build] = collections.OrderedDict()
        self._building, self._changing = threading.RLock(), threading.Lock()
        self._made = 0

    @property
    def held_bytes(self) -> int:
        with self._changing:
            return sum(build.held_bytes for build in self._builds.values())

    @property
    def keeps_rebuilding(self) -> bool:
        return self._made > _BUILDS_BEFORE_WARNING

    def find(self, key: Hashable) -> _Build | None:
        with self._changing:
            if (found := self._builds.get(key)) is not None:
                self._builds.move_to_end(key)
            return found

    def keep(self, key: Hashable, build: _Build) -> _Build:
        with self._changing:
            self._builds[key] = build
            self._made += 1
            held = sum(kept.held_bytes for kept in self._builds.values())
            while (count := len(self._builds)) > MAX_BUILDS_KEPT or (
                held > MAX_BYTES_KEPT and count > _LEAST_BUILDS_KEPT
            ):
                held -= self._builds.popitem(last=False)[1].held_bytes
        return build

    def get(self, key: Callable[[], Hashable], build: Callable[[], _Build]) -> _Build:
        """The key is asked for again after a build, which may find more that it depends on."""
        if (found := self.find(key())) is None:
            with self._building:
                if (found := self.find(key())) is None:
                    made = build()
                    found = self.keep(key(), made)
        return found
