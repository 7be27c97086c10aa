"""Keeps values away from native kernels that would raise, crash or read out of bounds on them."""

from collections.abc import Sequence

import numpy as np

from ...ir import dims
from ...ir.data_types import FLOATS, INTEGER_RANGE, NIBBLES, Types
from ...ir.dims import Dim
from ...ir.graph import Node
from ...ops import Builder, MLOperand
from ..optimize.folding import MAX_FOLDED_BYTES
from ..rewriter import Results, Rewrite, Rewriter


def clamped_indices(index_types: Types) -> Rewrite:
    """For a gather or scatter whose kernel takes `index_types`, and counts a negative index from the end."""

    def guard(b: Rewriter, node: Node) -> Results:
        arguments = b.arguments(node)
        indices, shape = arguments["indices"], node.input("input").shape
        sizes = shape[arguments["axis"] :][:1] if "axis" in arguments else shape[: indices.shape[-1]]
        if indices.data_type == "uint32":  # Which cannot hold the lower bound.
            indices = b.cast(indices, "int64")
        if len(sizes) == 1 and isinstance(sizes[0], int):
            indices = b.clamp(indices, min_value=-sizes[0], max_value=sizes[0] - 1)
        else:
            bound = b.reshape(b.cast(b._dimensions(sizes), indices.data_type), [len(sizes)] if indices.shape else [])
            indices = b.min(b.max(indices, -bound), bound - 1)
        if indices.data_type not in index_types:
            indices = b.cast(indices, index_types[0])
        return b.call(node.op, **arguments | {"indices": indices})

    return guard


def clamped_in_int32(index_type: str) -> Rewrite:
    """The same for a backend that cannot compare int64, to which that guard would widen unsigned indices."""
    clamped = clamped_indices((index_type,))

    def guard(b: Rewriter, node: Node) -> Results | None:
        indices = b.operand(node.input("indices"))
        if indices.data_type == "uint32":
            signed = b.cast(b.clamp(indices, max_value=2**31 - 1), "int32")
            node = node.with_inputs((node.inputs[0], signed._value, *node.inputs[2:]))
        return clamped(b, node)

    return guard


def safe_divisor(b: Rewriter, node: Node) -> Results | None:
    """Integer division traps on 0, and on -1 under the lowest integer. For both, the answer is the product."""
    if node.data_type in FLOATS:
        return None
    traps = (0,) if node.data_type.startswith("u") else (0, -1)
    weight = node.input("b").weight
    if weight is not None and weight.nbytes <= MAX_FOLDED_BYTES and not np.isin(weight.array(), traps).any():
        return None
    dividend, divisor = map(b.operand, node.inputs)
    one = b.constant(1, node.data_type)
    tests = [b.equal(divisor, b.constant(trap, node.data_type)) for trap in traps]
    unsafe = b.logical_or(*tests) if len(tests) == 2 else tests[0]
    return b.div(dividend, b.where(unsafe, one, divisor)) * b.where(unsafe, divisor, one)


def saturated_nibbles(b: Rewriter, node: Node) -> Results | None:
    """For a cast on a backend that holds 4-bit values in whole bytes, where nothing else would keep them in range."""
    target, x = node.options["data_type"], b.operand(node.inputs[0])
    if target not in NIBBLES:
        return None
    lowest, highest = INTEGER_RANGE[target]
    return b.cast(
        b.clamp(b.cast(x, "int32") if x.data_type in NIBBLES else x, min_value=lowest, max_value=highest), target
    )


def indices_from_zero(b: Builder, indices: MLOperand, sizes: Sequence[Dim]) -> MLOperand:
    """As int32, clamped, and with the negative ones counted from the end. `sizes` broadcasts along the last axis."""
    wide = b.cast(indices, "int64") if indices.data_type == "uint32" else indices
    lowest = size_operand(b, [-1 * size for size in sizes], wide.data_type)
    highest = size_operand(b, [size - 1 for size in sizes], wide.data_type)
    narrow = b.cast(b.min(b.max(wide, lowest), highest), "int32")
    return narrow - b.max(b.min(narrow, b.constant(0)), b.constant(-1)) * size_operand(b, sizes, "int32")


def size_operand(b: Builder, sizes: Sequence[Dim], data_type: str) -> MLOperand:
    """A vector of sizes that may be named, or a scalar if there is one."""
    shape = [len(sizes)] if len(sizes) > 1 else []
    if all(isinstance(size, int) for size in sizes):
        return b.constant(np.reshape(dims.numbers(sizes), shape), data_type)
    return b.reshape(b.cast(b._dimensions(sizes), data_type), shape)


def indexing_from_zero(b: Rewriter, node: Node) -> Results:
    """For any gather or scatter whose kernel takes only int32 indices that are in range and not negative."""
    arguments, shape = b.arguments(node), node.input("input").shape
    indices = arguments["indices"]
    sizes = shape[arguments["axis"] :][:1] if "axis" in arguments else shape[: dims.number(indices.shape[-1])]
    return b.call(node.op, **arguments | {"indices": indices_from_zero(b, indices, sizes)})
