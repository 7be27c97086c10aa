"""Keeps ONNX Runtime's integer matmuls exact on x86 processors that lack VNNI.

There its kernels for int8 weights add each pair of products in 16 bits, with saturation, so large values give wrong
answers and no error. Its kernels for uint8 weights do not, and the same numbers can be written in either type. Those
are slower, so weights that are small enough stay int8.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...formats.onnx.unsigned import as_unsigned
from ...ir.data_types import Array
from ...ir.graph import Graph, Node, Value
from ...ops.ir_builder import IRBuilder
from ...passes.optimize.precision.integers import PAIR_LIMIT, largest_pairs
from ...passes.rewriter import Rewriter
from ..base import Settings
from .session import Session, prepare

_SAFE_WEIGHT = PAIR_LIMIT // 2  # Whichever two a kernel takes together.


def without_saturation(graph: Graph) -> Graph:
    """A legal graph, with uint8 for each int8 operand that could saturate on this machine."""
    multiplies_integers = any(
        node.op in ("_matmul_dynamic", "_matmul_integer", "_quantized")
        or (node.op == "dequantize_linear" and not node.inputs[0].weight)
        for node in graph.nodes
    )
    if not multiplies_integers or not saturates():
        return graph
    readers = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])
    # The runtime itself turns a quantise that one dequantise reads to uint8.
    paired = {node.outputs[0] for node in graph.nodes if node.op == "quantize_linear" and readers[node.outputs[0]] == 1}
    b = Rewriter()

    def visit(node: Node) -> Sequence[Value] | None:
        is_paired = node.op == "dequantize_linear" and node.inputs[0] in paired
        return None if is_paired else b.keep(_with_unsigned_weights(b, node))

    return b.rewrite(graph, visit)


def _with_unsigned_weights(b: Rewriter, node: Node) -> Node:
    roles = {
        "dequantize_linear": ("input", "zero_point"),
        "_matmul_dynamic": ("weights",),
        "_matmul_integer": ("b", "b_zero_point"),
        "_quantized": ("filter",),
    }.get(node.op)
    if node.op == "_matmul_dynamic" and _has_safe_pairs(node.input("weights")):
        return node
    if roles is None or not _may_saturate(node.input(roles[0])):
        return node
    if node.op == "_matmul_integer" and node.data_type == "int8":
        roles += ("a", "a_zero_point")
    inputs = tuple(as_unsigned(b, value) if role in roles else value for role, value in zip(node.roles, node.inputs))
    if node.op != "_quantized":
        return node.with_inputs(inputs)
    image, kernel, *bias = node.options["parameters"]
    parameters = (image, kernel._replace(zero_points=kernel.zero_points + 128), *bias)
    return replace(node, inputs=inputs, options={**node.options, "parameters": parameters})


def _may_saturate(value: Value) -> bool:
    if value.data_type != "int8" or value.weight is None:
        return value.data_type == "int8"
    values = value.weight.array()
    return bool(values.min() < -_SAFE_WEIGHT or values.max() > _SAFE_WEIGHT)


def _has_safe_pairs(rows: Value) -> bool:
    if rows.data_type != "int8" or rows.weight is None or not adds_neighbours():
        return False
    return largest_pairs(rows.weight.array()).max() <= PAIR_LIMIT


@functools.cache
def saturates() -> bool:
    return not _is_exact(np.full((64, 16), 127, np.int8))


@functools.cache
def adds_neighbours() -> bool:
    """Whether the kernel saturates, but only within the pairs that `PAIR_LIMIT` is about."""
    # One large weight in each pair. Any other way of pairing them brings two together in some column.
    first = np.random.default_rng(0).integers(0, 2, (32, 1, 16))
    return saturates() and _is_exact((127 * np.concatenate([first, 1 - first], 1)).reshape(64, 16).astype(np.int8))


def _is_exact(weights: Array) -> bool:
    """On the largest input. A single row has a kernel of its own."""
    b, depth = IRBuilder(), len(weights)
    zeros = [b.constant(0, name) for name in ("uint8", "int8")]
    inputs = {f"x{rows}": np.full((rows, depth), 255, np.uint8) for rows in (1, 4)}
    products = {
        f"y{len(x)}": b._matmul_integer(b.input(name, x.shape, "uint8"), b.constant(weights), *zeros)
        for name, x in inputs.items()
    }
    found = Session(prepare(b.finish(products), Settings(threads=1)), ["CPUExecutionProvider"]).run(inputs)
    return all((y == 255 * weights.sum(0, np.int32)).all() for y in found.values())
