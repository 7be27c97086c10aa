"""Stores float32 weights as float16, for a file that was asked to be in float16."""

import math

import numpy as np

from ....ir.weights import Derived, Weight

_LEAST_ELEMENTS = 1024


def halved(weight: Weight) -> Weight | None:
    """None for a weight that is too small to matter, or that has values beyond float16, as a mask does."""
    if weight.data_type != "float32" or math.prod(weight.shape) < _LEAST_ELEMENTS:
        return None
    values = weight.array()
    if not max(-values.min(), values.max()) <= np.finfo(np.float16).max:
        return None
    return Derived(lambda array: array.astype(np.float16), "halved", [weight], weight.shape, "float16")
