"""The lowerings of TFLite's operators. Importing a module adds its own to the table."""

from ..node import LOWERINGS
from . import detection, elementwise, images, indexing, matrix, movement, on_data, reduction, slicing

__all__ = [
    "LOWERINGS",
    "detection",
    "elementwise",
    "images",
    "indexing",
    "matrix",
    "movement",
    "on_data",
    "reduction",
    "slicing",
]
