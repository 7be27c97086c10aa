"""Finds the values whose range the examples do not show, which therefore must not get a fixed scale."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..autotune.tolerances import MASK
from ..importers.onnx.structure import names_read
from .operators import Structure

# The range of their results does not follow that of their inputs.
_BOUNDING = frozenset({"HardSigmoid", "Shape", "Sigmoid", "Size", "Softmax", "Tanh"})


def unexercised_values(structure: Structure, examples: Sequence[Mapping[str, Any]]) -> set[str]:
    """All that follows from a mask, or from an input that has one value throughout, such as a mask of all ones."""
    found = {name for name in examples[0] if _has_one_value(example.get(name) for example in examples)}
    # A mask is made from one number, or is a table of such numbers and zeros.
    found |= {name for name, weight in structure.constants.items() if weight.array().min(initial=0) <= 0.99 * MASK}
    for node in structure.model.nodes:
        is_bounding = node.op_type in _BOUNDING or node.op_type.endswith("LayerNormalization")
        if not is_bounding and not found.isdisjoint(names_read(node)):
            found.update(node.output)
    return found


def _has_one_value(arrays: Iterable[Any]) -> bool:
    numbers = [array for array in arrays if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.size]
    return len({float(end) for array in numbers for end in (array.min(), array.max())}) == 1
