"""The lowering of each ONNX operator to the builder, a file a family."""

from ..node import LOWERINGS
from . import (
    attention,
    einsum,
    elementwise,
    fourier,
    grid_sample,
    images,
    indexing,
    matrix,
    movement,
    normalization,
    quantization,
    recurrent,
    reduction,
    resize,
    sequences,
)

__all__ = [
    "LOWERINGS",
    "attention",
    "einsum",
    "elementwise",
    "fourier",
    "grid_sample",
    "images",
    "indexing",
    "matrix",
    "movement",
    "normalization",
    "quantization",
    "recurrent",
    "reduction",
    "resize",
    "sequences",
]
