"""Finds the values whose range the examples do not show, which therefore must not get a fixed scale."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..autotune.tolerances import MASK
from ..ir.data_types import FLOATS
from ..ir.graph import Value
from .operators import Structure

# The range of their results does not follow that of their inputs.
_BOUNDING = frozenset({"hard_sigmoid", "layer_normalization", "sigmoid", "softmax", "tanh", "_rms_norm"})


def unexercised_values(structure: Structure, examples: Sequence[Mapping[str, Any]]) -> set[Value]:
    """All that follows from a mask, or from an input that has one value throughout, such as a mask of all ones."""
    found = {x for name, x in structure.inputs.items() if _has_one_value(example.get(name) for example in examples)}
    if found:  # What the host makes may follow from them too.
        given = {*structure.inputs.values(), *structure.makers}
        found.update(value for value in structure.readers if value.weight is None and value not in given)
    # A mask is made from one number, or is a table of such numbers and zeros.
    floats = [value for value in structure.readers if value.data_type in FLOATS]
    found.update(value for value in floats if value.weight and value.weight.array().min() <= 0.99 * MASK)
    for node in structure.nodes:
        if node.op not in _BOUNDING and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _has_one_value(arrays: Iterable[Any]) -> bool:
    numbers = [array for array in arrays if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.size]
    return len({float(end) for array in numbers for end in (array.min(), array.max())}) == 1
