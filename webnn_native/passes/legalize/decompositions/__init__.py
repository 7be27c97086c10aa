"""Operators written in terms of others, for any backend that lacks them.

A decomposition takes a builder and then the arguments of the operator's method. It returns None where it does not
apply. Where an operator has several, they are tried in order.
"""

from . import (
    dynamic,
    elementwise,
    images,
    indexing,
    movement,
    normalization,
    quantization,
    recurrent,
    reduction,
    transformer,
)
from .registry import DECOMPOSITIONS

__all__ = [
    "DECOMPOSITIONS",
    "dynamic",
    "elementwise",
    "images",
    "indexing",
    "movement",
    "normalization",
    "quantization",
    "recurrent",
    "reduction",
    "transformer",
]
