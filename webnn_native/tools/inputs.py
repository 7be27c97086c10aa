"""Inputs for a model or graph whose user gave none. Sizes and values are guessed from the names that exporters use."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from ..autotune.inputs import made_up
from ..errors import ValidationError
from ..ir.data_types import STORAGE, Array
from ..signature import MLOperandDescriptor

_BATCH, _CHANNELS, _LENGTH, _IMAGE_SIDE, _AUDIO_SAMPLES = 1, 3, 32, 224, 512
_SAMPLE_RATE = 16_000

_IS_SAMPLE_RATE = re.compile(r"sr|sampl(e|ing)_?rate", re.I).fullmatch
_IS_LENGTH = re.compile(r"(.*_)?(seq)?(len|lens|length|lengths)", re.I).fullmatch
_IS_FACTOR = re.compile(r"(.*_)?(scales?|speed|temperature|scale_factor)", re.I).fullmatch
_IS_RECURRENT_STATE = re.compile(r"(state|hidden|cell|h|c)(_?(\d+|in|n))?", re.I).fullmatch


def dimension_names(name: str, found: MLOperandDescriptor) -> list[str | None]:
    """What `dims` calls each axis of an input, or None if it is fixed. One without a name goes by its place: `x[2]`."""
    return [None if isinstance(dim, int) else dim or f"{name}[{axis}]" for axis, dim in enumerate(found.shape)]


def made_up_inputs(
    descriptors: Mapping[str, MLOperandDescriptor], dims: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Array]:
    """Seeded arrays. A dimension that `dims` does not fix gets a size that suits its place and its name."""
    shapes = _shapes(descriptors, dims or {})
    # What an input of lengths measures: the first input that is a batch of sequences.
    length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
    random = np.random.default_rng(seed)

    def values(name: str, data_type: str) -> Array:
        if data_type not in STORAGE and data_type not in np.sctypeDict:
            raise ValidationError(f"no value can be made up for the input {name!r}, which is {data_type}")
        shape, dtype = shapes[name], np.dtype(STORAGE.get(data_type, data_type))
        if len(shape) <= 1:
            if _IS_SAMPLE_RATE(name) and dtype.itemsize > 1:
                return np.full(shape, _SAMPLE_RATE, dtype)
            if _IS_LENGTH(name) and dtype.name in ("int32", "int64"):
                return np.full(shape, length, dtype)
            if _IS_FACTOR(name):  # A negative one may make a size negative.
                return np.ones(shape, dtype)
        return made_up(name, shape, data_type, random)

    return {name: values(name, found.data_type) for name, found in descriptors.items()}


def _shapes(descriptors: Mapping[str, MLOperandDescriptor], dims: Mapping[str, int]) -> dict[str, list[int]]:
    sizes = dict(dims)
    # The descriptors hold numbers where `dims` has fixed a name, so those names count as lengths too.
    named = {dim for found in descriptors.values() for dim in found.shape[1:] if isinstance(dim, str)} | set(sizes)
    lengths = {name for name in named if not any(word in name.lower() for word in ("batch", "total", "+", "["))}
    takes_audio = any(map(_IS_SAMPLE_RATE, descriptors))

    def size(name: str, by_place: int) -> int:
        name = name.strip()
        if name.isdecimal():
            return int(name)
        if name in sizes:
            return sizes[name]
        if "+" in name:  # Exporters name the length of a decoder's mask as the sum that it is, or as a total.
            return sum(size(part, by_place) for part in name.split("+"))
        if "total" in name.lower():
            return sum(size(other, _LENGTH) for other in lengths) or _LENGTH
        by_name = {"batch": _BATCH, "channel": _CHANNELS, "height": _IMAGE_SIDE, "width": _IMAGE_SIDE}
        word = "" if "[" in name else name.lower()  # In `x[2]`, the name is the input's.
        return sizes.setdefault(name, next((guess for key, guess in by_name.items() if key in word), by_place))

    return {
        name: [
            size(called or str(dim), _size_by_place(name, found.shape, axis, takes_audio))
            for axis, (dim, called) in enumerate(zip(found.shape, dimension_names(name, found)))
        ]
        for name, found in descriptors.items()
    }


def _size_by_place(name: str, shape: Sequence[int | str | None], axis: int, takes_audio: bool) -> int:
    # A recurrent network's state is [layers, batch, width].
    if axis == 0 or (axis == 1 and len(shape) == 3 and _IS_RECURRENT_STATE(name)):
        return _BATCH
    if len(shape) == 4 and _CHANNELS in (shape[1], shape[3]) and not re.search("past|cache", name, re.I):
        return _IMAGE_SIDE
    return _AUDIO_SAMPLES if takes_audio and len(shape) == 2 else _LENGTH
