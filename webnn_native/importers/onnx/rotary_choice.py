"""The `If` by which onnxruntime-genai's LongRoPE models choose their rotary tables for the length of the text."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from . import structure
from .node import OnnxNode
from .tensors import Tensor

_TABLE_INPUTS = {"com.microsoft.GroupQueryAttention": (7, 8), "com.microsoft.RotaryEmbedding": (2, 3)}


def chooses_rotary_tables(n: OnnxNode, nodes: Iterable[onnx.NodeProto]) -> bool:
    """Whether both branches only hold constants, and `nodes` only turn by them."""
    branches = n.attribute("then_branch"), n.attribute("else_branch")
    return all(node.op_type == "Constant" for branch in branches for node in branch.node) and all(
        index in _TABLE_INPUTS.get(structure.qualified(node), ())
        for node in nodes
        for index, name in enumerate([*node.input, *(structure.names_read(node) - set(node.input))])
        if name in n.outputs
    )


def chosen_table(n: OnnxNode, tables: Sequence[Tensor | None]) -> Tensor | None:
    """A `where`, so that one graph serves all lengths. The shorter table's added rows are for no position in use."""
    arrays = [table.numbers() for table in tables if table is not None]
    first, second = (*arrays, None, None)[:2]
    if first is None or second is None or first.ndim != 2 or first.dtype not in (np.float16, np.float32):
        return None
    if (first.shape[1:], first.dtype) != (second.shape[1:], second.dtype) or n.shape() not in ((), (1,)):
        return None
    rows = max(len(first), len(second))
    padded = (np.pad(table, [(0, rows - len(table)), (0, 0)], constant_values=np.nan) for table in (first, second))
    chosen = n.b.where(n[0], *(n.b.constant(table) for table in padded))
    return Tensor(chosen.data_type, chosen.shape, operand=chosen, decided_by=None)
