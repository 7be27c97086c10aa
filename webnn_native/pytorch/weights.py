"""Tells whether weights still have the values that were exported.

PyTorch does not see a write through `.data`, a NumPy view or a pointer, so nothing short of reading them can tell.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
import xxhash

_Kept = TypeVar("_Kept")


def digest(weights: Sequence[torch.Tensor]) -> Hashable:
    arrays = (weight.numpy(force=True) for weight in weights)
    return tuple((array.strides, xxhash.xxh3_128_digest(array.ravel("K").data)) for array in arrays)


class PerWeights(Generic[_Kept]):
    """One object for each set of weights, until one of them changes or is freed.

    Dynamo gives one graph to every instance of a class, so a piece may meet many sets.
    """

    def __init__(self, make: Callable[[], _Kept]) -> None:
        self._make = make
        self._entries: dict[Hashable, tuple[Hashable, _Kept, object]] = {}

    def get(self, weights: Sequence[torch.Tensor]) -> _Kept:
        key, values, entries = tuple(weight.data_ptr() for weight in weights), digest(weights), self._entries
        entry = entries.get(key)
        if entry is None or entry[0] != values:
            # To the storages, since PyTorch cannot swap a tensor that has a weak reference.
            watchers = [weakref.ref(w.untyped_storage(), lambda _: entries.pop(key, None)) for w in weights]
            entry = entries[key] = values, self._make(), watchers
        return entry[1]
