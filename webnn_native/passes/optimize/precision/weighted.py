"""Which operators have constant weights that integers can stand for. `precision=` and `optimize` both ask here."""

import math
from enum import Enum, auto
from typing import NamedTuple

from ....ir import windows
from ....ir.data_types import FLOATS
from ....ir.graph import Node, Value
from ....ir.weights import Derived, Weight
from ...analysis.constants import Constants
from .integers import INT4_BLOCK

# With fewer terms in each sum, quantising the input costs more than the integer kernel saves.
_LEAST_DEPTH, _LEAST_CHANNELS = 16, 8
# A smaller or narrower table saves little, and is more often one of angles or masks than of embeddings.
_LEAST_TABLE_ELEMENTS, _LEAST_TABLE_WIDTH = 1 << 16, 64


class Kind(Enum):
    MATMUL = auto()
    CONVOLUTION = auto()
    TABLE = auto()
    # Only `optimize` tells these apart.
    OTHER_MATMUL = auto()  # Only a narrower float can speed it up, as in attention.
    UNSEEN = auto()  # A matmul that no example can watch, as in a loop, so that the backend rounds it plainly.
    BETWEEN = auto()  # It stays in int8 between two operators that have fixed scales.


class Weighted(NamedTuple):
    """`rows` has the output channels first, or a table's entries. `layout` is that of a convolution's."""

    kind: Kind
    operand: Value
    rows: Weight
    layout: str = ""

    def integer_type(self, wanted: str) -> str | None:
        """What its weights become where activations are quantised at each run. None if that would not pay."""
        if self.kind is Kind.TABLE:
            return "int8"  # No gather takes 4 bits.
        if self.kind is Kind.CONVOLUTION:
            return "int8" if self.rows.shape[self.layout.index("i")] >= _LEAST_CHANNELS else None
        depth = self.rows.shape[1]
        return None if depth < _LEAST_DEPTH else wanted if depth % INT4_BLOCK == 0 else "int8"

    def laid_out(self, layout: str) -> "Weighted":
        if self.layout in ("", layout):
            return self
        order, rows = windows.permutation(self.layout, layout), self.rows
        shape = tuple(rows.shape[axis] for axis in order)
        moved = Derived(lambda array: array.transpose(order), f"transposed {order}", [rows], shape, rows.data_type)
        return self._replace(rows=moved, layout=layout)


def weighted(node: Node, constants: Constants) -> Weighted | None:
    if node.op not in ("conv2d", "gather", "gemm", "matmul") or node.data_type not in FLOATS:
        return None
    first, second = node.inputs[:2]
    if node.op == "gather":
        table = constants.weight(first)
        if table is None or len(table.shape) != 2 or node.options["axis"] != 0:
            return None
        is_large = table.shape[1] >= _LEAST_TABLE_WIDTH and math.prod(table.shape) >= _LEAST_TABLE_ELEMENTS
        return Weighted(Kind.TABLE, second, table) if is_large else None
    if constants.weight(first) is not None or (weight := constants.weight(second)) is None:
        return None
    if node.op == "conv2d":
        found = Weighted(Kind.CONVOLUTION, first, weight, node.options["filter_layout"])
        return found if found.layout[0] == "o" else found.laid_out("oihw")
    if second.rank != 2 or node.options.get("a_transpose"):
        return None
    rows = weight if node.options.get("b_transpose") else constants.transposed(second)
    return None if rows is None else Weighted(Kind.MATMUL, first, rows)
