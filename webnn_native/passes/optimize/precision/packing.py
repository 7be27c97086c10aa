"""Integer weights in the blocks that `_matmul_packed` takes."""

import math

import numpy as np

from ....ir.data_types import Array
from ....ir.graph import Value
from ....ir.weights import Derived, Weight, pack_nibbles
from ....ops import MLOperand
from ...rewriter import Rewriter
from .integers import IntegerWeights

_LEAST_BLOCK, _LARGEST_BLOCK = 32, 128


def packed_matmul(b: Rewriter, x: MLOperand, weights: IntegerWeights, accuracy_level: int = 0) -> MLOperand | None:
    """None if the rows do not fill whole blocks."""
    rows, scales = weights
    (columns, depth), bits = rows.shape, 4 if rows.data_type == "int4" else 8
    block = depth // scales.shape[1] if bits == 4 else math.gcd(depth, _LARGEST_BLOCK)
    if block < _LEAST_BLOCK:
        return None
    shape = (columns, depth // block)
    if bits == 4:
        packed = packed_int4(rows, shape[1])
    else:
        packed = Derived(lambda array: array.view(np.uint8) ^ 0x80, "unsigned", [rows], (*shape, block), "uint8")
        scales = Derived(lambda array: array.repeat(shape[1], 1), "for each block", [scales], shape, "float32")
    return b._matmul_packed(x, b.operand(Value.of(packed)), b.operand(Value.of(scales)), bits, accuracy_level)


def packed_int4(rows: Weight, blocks: int) -> Weight:
    columns, depth = rows.shape
    return Derived(_two_to_a_byte, "unsigned, two to a byte", [rows], (columns, blocks, depth // blocks // 2), "uint8")


def _two_to_a_byte(steps: Array) -> Array:
    return pack_nibbles(steps + np.int8(8))
