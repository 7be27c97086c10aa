"""Keeps ONNX Runtime's integer products exact on x86 processors that lack VNNI.

There its kernels for int8 weights add each pair of products in 16 bits, with saturation, so large values give wrong
answers and no error. Its kernels for uint8 weights do not, and the same numbers can be written in either type.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir.graph import Graph, Node, Value
from ...ir.weights import Derived
from ...ops.ir_builder import IRBuilder
from ...passes.rewriter import Rewriter
from ..base import Settings
from .session import Session, prepare

_SAFE_WEIGHT = 64  # Twice 255 times this still fits int16.


def without_saturation(graph: Graph) -> Graph:
    """A legal graph, with uint8 for each int8 operand that could saturate on this machine."""
    multiplies_integers = any(
        node.op in ("_matmul_dynamic", "_matmul_integer", "_quantized")
        or (node.op == "dequantize_linear" and not node.inputs[0].weight)
        for node in graph.nodes
    )
    if not multiplies_integers or not _saturates():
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
    if roles is None or not _may_saturate(node.input(roles[0])):
        return node
    if node.op == "_matmul_integer" and node.data_type == "int8":
        roles += ("a", "a_zero_point")
    inputs = tuple(_unsigned(b, value) if role in roles else value for role, value in zip(node.roles, node.inputs))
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


def _unsigned(b: Rewriter, value: Value) -> Value:
    if (weight := value.weight) is not None:
        return Value.of(Derived(lambda array: array.view(np.uint8) ^ 0x80, "unsigned", [weight], weight.shape, "uint8"))
    return b.cast(b.cast(b.operand(value), "int32") + 128, "uint8")._value


@functools.cache
def _saturates() -> bool:
    b, depth = IRBuilder(), 64
    weights, zeros = b.constant(np.full((depth, 16), 127, np.int8)), [b.constant(0, name) for name in ("uint8", "int8")]
    product = b._matmul_integer(b.input("x", [4, depth], "uint8"), weights, *zeros)
    trial = prepare(b.finish({"y": product}), Settings(threads=1))
    found = Session(trial, ["CPUExecutionProvider"]).run({"x": np.full((4, depth), 255, np.uint8)})["y"]
    return bool((found != 255 * 127 * depth).any())
