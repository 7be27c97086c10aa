"""The parts of a quantised operator, as nodes of our IR."""

from collections.abc import Callable, Hashable

import numpy as np

from ....ir import dims
from ....ir.graph import Value
from ....ir.weights import Weight
from ....ops import MLOperand
from ...rewriter import Rewriter
from .integers import IntegerWeights
from .rotation import hadamard


class GraphWriter:
    def __init__(self) -> None:
        self.b = Rewriter()
        self._made: dict[Hashable, MLOperand] = {}

    def once(self, key: Hashable, make: Callable[[], MLOperand]) -> MLOperand:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, weight: Weight) -> MLOperand:
        return self.b.operand(Value.of(weight))

    def cast(self, x: MLOperand, data_type: str) -> MLOperand:
        return x if x.data_type == data_type else self.b.cast(x, data_type)

    def rotate(self, x: MLOperand, block: int) -> MLOperand:
        if block == 1:
            return x
        b, count = self.b, dims.product((*x.shape[:-1], x.shape[-1] // block))
        matrix = self.once(block, lambda: b.constant(hadamard(block)))
        return b.reshape(b.gemm(b.reshape(x, (count, block)), matrix, b_transpose=True), x.shape)

    def dequantized(self, integers: Weight, scales: Weight) -> MLOperand:
        zero_points = self.b.constant(np.full(scales.shape, 128 * (integers.data_type == "uint8")), integers.data_type)
        return self.b.dequantize_linear(self.constant(integers), self.constant(scales), zero_points)

    def look_up(self, table: IntegerWeights, indices: MLOperand) -> MLOperand:
        """Only the rows that are looked up are dequantised."""
        rows, scales = (self.b.gather(self.constant(weight), indices) for weight in table)
        return self.b.cast(rows, "float32") * scales
