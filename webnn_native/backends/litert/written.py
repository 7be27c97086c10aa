"""The weights in a model's file, which its next shape copies instead of rounding or transposing them again."""

import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ... import _native
from ...ir.data_types import Array
from ...ir.weights import Weight, content_key


class WrittenWeights:
    """`first` are those in the file's first buffers. The mapping outlives the file."""

    def __init__(self, model: Path, first: Iterable[Weight]) -> None:
        self._content = np.asarray(_native.map_file(model, 0, model.stat().st_size))
        self._keys = [content_key(weight) for weight in first]

    def stored_bytes(self, weight: Weight) -> Array:
        found = self._stored.get(content_key(weight))
        return weight.stored_bytes() if found is None else found

    @functools.cached_property
    def _stored(self) -> dict[str, Array]:
        from ...formats.tflite.flatbuffer import first_buffers  # A warm start does without the schema.

        spans = zip(self._keys, first_buffers(self._content.data, len(self._keys)))
        return {key: self._content[offset : offset + size] for key, (offset, size) in spans if size}
