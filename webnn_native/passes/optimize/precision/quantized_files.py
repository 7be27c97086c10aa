"""Moves the matmuls of models that arrive quantised onto `_matmul_dynamic`, for a target that lacks their own kernels.

No permission is needed, since each rewrite keeps the rounding that the model asks for.
"""

import math

import numpy as np

from .... import kernels
from ....ir import dims
from ....ir.data_types import Array
from ....ir.graph import Graph, Node, Value
from ....ir.weights import Derived, Weight
from ....ops import MLOperand
from ...analysis.constants import transpose_of
from ...rewriter import Rewriter
from ...target import Target
from ..dead_code import without_dead_nodes
from .integers import INT8_ACTIVATIONS

# Packed weights that have to meet float activations are unpacked once, up to this size in all. Past it they stay
# packed, and are unpacked at each run, which is several times slower.
MAX_UNPACKED_BYTES = 2 << 30


def use_dynamic_kernels(graph: Graph, target: Target) -> Graph:
    lacking = {"_dynamic_quantize", "_matmul_packed"} - target.kernels.keys()
    if "_matmul_dynamic" not in target.kernels or not any(node.op in lacking for node in graph.nodes):
        return graph
    b, makers = Rewriter(), {value: node for node in graph.nodes for value in node.outputs}
    packed = [node for node in graph.nodes if node.op == "_matmul_packed"]
    unpacks = sum(node.input("b").nbytes * 32 // node.options["bits"] for node in packed) <= MAX_UNPACKED_BYTES

    def visit(node: Node) -> MLOperand | None:
        makers.update(dict.fromkeys(node.outputs, node))
        if node.op == "_matmul_packed" and node.op in lacking and all(value.weight for value in node.inputs[1:]):
            return _on_blocks(b, node, target) or (_on_floats(b, node) if unpacks else None)
        return _on_dynamic_int8(b, node, makers) if node.op == "mul" and "_dynamic_quantize" in lacking else None

    return without_dead_nodes(b.rewrite(graph, visit))


def _on_blocks(b: Rewriter, node: Node, target: Target) -> MLOperand | None:
    """The kernel has no zero points, and takes only positive scales, where ONNX Runtime's quantiser gives either sign.

    So such a block is stored mirrored or shifted, and what that leaves out is added as a multiple of its inputs' sum.
    """
    x, (packed, scales, *zero_points) = b.operand(node.inputs[0]), (v.weight for v in node.inputs[1:] if v.weight)
    columns, blocks, block_bytes = packed.shape
    is_whole = node.data_type == "float32" and x.shape[-1] == 2 * blocks * block_bytes
    if (node.options["bits"], node.options["accuracy_level"]) != (4, INT8_ACTIVATIONS) or not is_whole:
        return None

    def nibbles(array: Array) -> Array:
        return np.stack([array & 15, array >> 4], -1).reshape(*array.shape[:-1], -1).view(np.int8) - np.int8(8)

    def mirrored(array: Array, factors: Array) -> Array:
        steps, signs = nibbles(array), factors[..., None]
        return np.where(signs < 0, ~steps, steps) * (signs != 0)

    signed = Derived(mirrored, "mirrored", [packed, scales], (columns, 2 * blocks * block_bytes), "int4")
    factors = scales.array()
    y = b._matmul_dynamic(x, b.operand(Value.of(signed)), b.constant(np.maximum(np.abs(factors), 2.0**-24)))
    if not target.kernels["_matmul_dynamic"].covers(b.nodes[-1]):
        return None
    zeros = nibbles(zero_points[0].array())[:, :blocks] if zero_points else 0
    left_out = np.maximum(-factors, 0) - factors * zeros
    if not left_out.any():
        return y
    by_block = b.reshape(x, [*x.shape[:-1], blocks, 2 * block_bytes])
    return y + b.reduce_sum(by_block, axes=[len(x.shape)]) @ left_out.T


def _on_floats(b: Rewriter, node: Node) -> MLOperand | None:
    x, *parts = node.inputs
    if x.rank < 2:
        return None
    shape, bits = (dims.number(x.shape[-1]), parts[0].sizes[0]), node.options["bits"]
    weights = Derived(
        lambda *arrays: kernels.low_precision.unpacked_weights(bits, *arrays)[:, : shape[0]].T.astype(node.data_type),
        f"unpacked from {bits} bits",
        [part.weight for part in parts if part.weight],
        shape,
        node.data_type,
    )
    return b.matmul(b.operand(x), b.operand(Value.of(weights)))


def _on_dynamic_int8(b: Rewriter, node: Node, makers: dict[Value, Node]) -> MLOperand | None:
    """`cast(matmul_integer(quantize(x), weights)) * (x's scale * the weights' scales)`, as `quantize_dynamic` writes.

    That has one scale for all of `x`, and the kernel finds one for each row. So each row is given the least and the
    greatest value of the whole as two more columns, whose weights are 0.
    """

    def made_by(value: Value, op: str) -> Node | None:
        return maker if (maker := makers.get(value)) and maker.op == op else None

    for total, factor in (node.inputs, node.inputs[::-1]):
        cast, scaling = made_by(total, "cast"), made_by(factor, "mul")
        product = cast and made_by(cast.inputs[0], "_matmul_integer")
        quantize = product and made_by(product.inputs[0], "_dynamic_quantize")
        if not (product and quantize and scaling) or quantize.outputs[1] not in scaling.inputs:
            continue
        weights, zero_points = product.input("b").weight, product.input("b_zero_point").weight
        scales = scaling.inputs[1 - scaling.inputs.index(quantize.outputs[1])].weight
        if not (weights and zero_points and scales) or product.input("a_zero_point") is not quantize.outputs[2]:
            continue
        if len(weights.shape) == 2 and scales.shape in ((), (1,), weights.shape[1:]) and _are_normal(scales):
            return _with_range_columns(b, b.operand(quantize.inputs[0]), weights, zero_points, scales)
    return None


def _are_normal(scales: Weight) -> bool:
    return bool(((scales.array() >= np.finfo(np.float32).tiny) & (scales.array() < math.inf)).all())


def _with_range_columns(b: Rewriter, x: MLOperand, weights: Weight, zero_points: Weight, scales: Weight) -> MLOperand:
    (depth, columns), shift = weights.shape, 128 if weights.data_type == "uint8" else 0
    # Each row first, which the runtime shares between its threads.
    by_row = [reduce(x, axes=[len(x.shape) - 1], keep_dimensions=True) for reduce in (b.reduce_min, b.reduce_max)]
    extremes = [by_row[0] * 0 + b.reduce_min(by_row[0]), by_row[1] * 0 + b.reduce_max(by_row[1])]
    widened = b.concat([x, *extremes], len(x.shape) - 1)
    rows = Derived(
        lambda array: np.pad((array ^ shift).view(np.int8), [(0, 0), (0, 2)]),
        "signed, with two more columns",
        [transpose_of(weights)],
        (columns, depth + 2),
        "int8",
    )
    each_scale = np.broadcast_to(scales.array(), columns)
    y = b._matmul_dynamic(widened, b.operand(Value.of(rows)), b.constant(each_scale[:, None]))
    offsets = shift - zero_points.array().astype(np.float32)
    if not offsets.any():
        return y
    ones = b.constant(np.array([[1] * depth + [0, 0]], np.int8))
    return y + b._matmul_dynamic(widened, ones, b.constant(np.ones((1, 1)))) * (offsets * each_scale)
