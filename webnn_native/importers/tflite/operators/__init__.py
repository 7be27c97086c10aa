"""The lowerings of TFLite's operators. Importing a module adds its own to the table."""

from ..node import LOWERINGS
from . import elementwise, images, indexing, matrix, movement, reduction, slicing

__all__ = ["LOWERINGS", "elementwise", "images", "indexing", "matrix", "movement", "reduction", "slicing"]
