"""A list whose items are made when they are first read."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import TypeVar, overload

_Item = TypeVar("_Item")


class LazyList(Sequence[_Item]):
    """Iterating, slicing and testing for emptiness make no more than they need. `len` and negative indices make all."""

    def __init__(self, items: Iterable[_Item]) -> None:
        self._made: list[_Item] = []
        self._rest, self._lock = iter(items), threading.Lock()

    @overload
    def __getitem__(self, index: int) -> _Item: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[_Item]: ...
    def __getitem__(self, index: int | slice) -> _Item | Sequence[_Item]:
        if isinstance(index, slice):
            return LazyList(itertools.islice(self, index.start, index.stop, index.step))
        return self._up_to(None if index < 0 else index + 1)[index]

    def __len__(self) -> int:
        return len(self._up_to(None))

    def __bool__(self) -> bool:
        return bool(self._up_to(1))

    def _up_to(self, count: int | None) -> list[_Item]:
        with self._lock:
            self._made += itertools.islice(self._rest, None if count is None else max(count - len(self._made), 0))
        return self._made
