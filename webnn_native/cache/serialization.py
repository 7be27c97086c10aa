"""Writes the IR as bytes for the cache, with large weights left out, and reads it back.

It is pickle, restricted to the IR's own records, so that reading a cache folder can run no code. The entry's name has a
digest of our source, which is the format's version.
"""

import dataclasses
import io
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..ir.dims import Expression
from ..ir.weights import Weight

_PLAIN_DATA = {
    "builtins": {"frozenset", "set", "slice", "range"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


def dumps(record: object, refer: Callable[[Any], Hashable | None]) -> bytes:
    """`refer` gives a reference for an object that is kept elsewhere, or None. A weight without one is written out."""
    numbers: dict[Weight, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, found: object) -> object:
            if not isinstance(found, Weight):
                return None if (reference := refer(found)) is None else (None, reference, None)
            if found in numbers:
                return numbers[found], None, None
            numbers[found] = len(numbers)
            if (reference := refer(found)) is not None:
                return numbers[found], reference, None
            return numbers[found], None, (found.stored_bytes().tobytes(), found.shape, found.data_type)

    stream = io.BytesIO()
    Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(record)
    return stream.getvalue()


def loads(content: bytes, resolve: Callable[[Any], object]) -> Any:
    """`resolve` turns each reference back into its object."""
    weights: dict[int, object] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> object:
            number, reference, data = saved
            if number is None:
                return resolve(reference)
            if number not in weights:
                weights[number] = resolve(reference) if data is None else _from_bytes(*data)
            return weights[number]

        def find_class(self, module: str, name: str) -> Any:
            if name in _PLAIN_DATA.get(module, ()):
                return super().find_class(module, name)
            if module.startswith("webnn_native.") and "." not in name and "__main__" not in module:
                found = super().find_class(module, name)
                is_record = isinstance(found, type) and (issubclass(found, tuple) or dataclasses.is_dataclass(found))
                if is_record or found is Expression:
                    return found
            raise pickle.UnpicklingError(f"{module}.{name} is not a part of the IR")

    return Unpickler(io.BytesIO(content)).load()


def _from_bytes(data: bytes, shape: tuple[int, ...], data_type: str) -> Weight:
    stored = np.frombuffer(data, np.uint8)
    return Weight(lambda: stored, shape, data_type)
