"""The cache from shapes to executables."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from cachetools import LRUCache

MAX_BYTES_KEPT = 512 << 20
MAX_KEPT = 64  # Each also holds threads and open files, so even the smallest are limited.
_LEAST_KEPT = 3  # However large: a decoder alternates between a prompt's shape and a token's.
_MISSES_BEFORE_WARNING = 8


class _Holding(Protocol):
    @property
    def held_bytes(self) -> int: ...


_Entry = TypeVar("_Entry", bound=_Holding)


def _cost(entry: _Holding) -> int:
    return min(max(entry.held_bytes, MAX_BYTES_KEPT // MAX_KEPT), MAX_BYTES_KEPT // _LEAST_KEPT)


class ShapeCache(Generic[_Entry]):
    """When the entries hold too much memory, the least recently used go. A hit never waits for a compiler."""

    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(MAX_BYTES_KEPT, _cost)
        self._compiling, self._changing = threading.RLock(), threading.Lock()
        self._misses = 0

    @property
    def held_bytes(self) -> int:
        return int(self._entries.currsize)

    @property
    def keeps_missing(self) -> bool:
        return self._misses > _MISSES_BEFORE_WARNING

    def find(self, key: Hashable) -> _Entry | None:
        with self._changing:
            return self._entries.get(key)

    def keep(self, key: Hashable, entry: _Entry) -> _Entry:
        """An entry that has grown since is weighed again by keeping it again."""
        with self._changing:
            self._entries[key] = entry
        return entry

    def get(self, key: Callable[[], Hashable], compile: Callable[[], _Entry]) -> _Entry:
        """The key is asked for again after compiling, which may find more that it depends on."""
        if (found := self.find(key())) is None:
            with self._compiling:
                if (found := self.find(key())) is None:
                    made = compile()
                    found = self.keep(key(), made)
                    self._misses += 1
        return found
