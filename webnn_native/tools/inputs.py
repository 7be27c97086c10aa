"""Inputs for a model or graph whose user gave none."""

from collections.abc import Mapping

import numpy as np

from ..compile.measuring import made_up
from ..ir.data_types import Array
from ..signature import MLOperandDescriptor

_BATCH, _CHANNELS, _LENGTH, _IMAGE_SIDE = 1, 3, 32, 224


def made_up_inputs(
    descriptors: Mapping[str, MLOperandDescriptor], dims: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Array]:
    """Seeded arrays. A named dimension that `dims` does not fix gets a size that suits its place and its name."""
    sizes = dict(dims or {})
    # The descriptors hold numbers where `dims` has fixed a name, so those names count as lengths too.
    lengths = {dim for found in descriptors.values() for dim in found.shape[1:] if isinstance(dim, str)}
    lengths |= {name for name in sizes if "batch" not in name.lower()}

    def size(dim: int | str | None, axis: int) -> int:
        if isinstance(dim, int):
            return dim
        name = (dim or "").strip()
        if name in sizes:
            return sizes[name]
        if "+" in name:  # Exporters name the length of a decoder's mask as the sum that it is, or as a total.
            return sum(size(int(part) if part.strip().isdecimal() else part, axis) for part in name.split("+"))
        if "total" in name.lower():
            return sum(size(other, 1) for other in lengths if "total" not in other.lower()) or _LENGTH
        if any(word in name.lower() for word in ("height", "width")):
            guess = _IMAGE_SIDE
        else:
            guess = _CHANNELS if "channel" in name.lower() else _BATCH if axis == 0 else _LENGTH
        return sizes.setdefault(name, guess) if name else guess

    random = np.random.default_rng(seed)
    return {
        name: made_up(name, [size(dim, axis) for axis, dim in enumerate(found.shape)], found.data_type, random)
        for name, found in descriptors.items()
    }
