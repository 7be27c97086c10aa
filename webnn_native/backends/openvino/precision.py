"""Which of OpenVINO's narrow kernels a graph may use. Each is switched on for a whole model."""

import functools
import re
from typing import Any

import numpy as np

from ...ir.graph import Graph, Node, Origin, Value
from ...ops.ir_builder import IRBuilder
from ...passes.optimize.precision.integers import INT8_ACTIVATIONS
from . import kernel_caches, library
from .emitter import MATMULS
from .model import write_model

_SAFE_WEIGHT = 64  # Twice 255 times this still fits int16.
_NAMES = {"bf16": "bfloat16", "f16": "float16"}


@functools.cache
def has_bfloat16() -> bool:
    """Whether a matmul gets a kernel for AMX or AVX-512 BF16.

    OpenVINO also reports bfloat16 with AVX2 VNNI 2, which can only convert it. That is slow, or fails to compile.
    """
    if "BF16" not in library.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return False
    b = IRBuilder()
    written = write_model(b.finish({"y": b.input("x", [16, 64]) @ b.constant(np.ones((64, 64), np.float32))}))
    try:
        compiled = kernel_caches.core_for("cpu").compile_model(
            written.model, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"}
        )
    except RuntimeError:
        return False
    kernels = (kernel.get_rt_info()["primitiveType"].astype(str) for kernel in compiled.get_runtime_model().get_ops())
    return any("avx512" in name for name in kernels)


def wants_bfloat16(graph: Graph) -> bool:
    ops = {node.op for node in graph.nodes}
    return "_round_bfloat16" in ops and "_matmul_integer" not in ops  # That one relies on float32's 24 bits.


def may_quantize_rows(graph: Graph) -> bool:
    """Whether every matmul with integer weights allows its other operand to be quantised as it runs."""
    allowed = [
        node.op == "_matmul_dynamic" or node.options.get("accuracy_level") == INT8_ACTIVATIONS
        for node in graph.nodes
        if node.op in ("_matmul_dynamic", "_matmul_packed") or _widens_weights(node)
    ]
    return bool(allowed) and all(allowed)


def _widens_weights(node: Node) -> bool:
    """A filter does not count, since no convolution quantises as it runs."""
    is_matrix = bool(node.inputs) and node.inputs[0].weight is not None and node.inputs[0].rank in (2, 3)
    return is_matrix and node.op in ("cast", "dequantize_linear") and "int" in node.data_type


def may_use_integer_kernels(graph: Graph, device: str) -> bool:
    """Whether it is statically quantised, and no matmul in it can saturate here.

    Without VNNI, the kernels add each pair of products in 16 bits. Large weights then give wrong answers with no error.
    """
    makers = {value: node for node in graph.nodes for value in node.outputs}

    def steps(value: Value) -> Node | None:
        maker = makers.get(value)
        return maker if maker is not None and maker.op == "dequantize_linear" else None

    def is_small(value: Value) -> bool:
        if (found := steps(value)) is None:
            return value.weight is not None  # It stays in float.
        weight, _, zero_point = (operand.weight for operand in found.inputs)
        if weight is None or zero_point is None or weight.data_type != "int8" or zero_point.array().any():
            return False
        return bool(weight.array().min() >= -_SAFE_WEIGHT and weight.array().max() <= _SAFE_WEIGHT)

    matmuls = [node for node in graph.nodes if node.op in MATMULS]
    if not any(steps(node.inputs[0]) and steps(node.inputs[1]) for node in matmuls):
        return False
    return device != "cpu" or not saturates() or all(is_small(node.inputs[1]) for node in matmuls)


@functools.cache
def saturates() -> bool:
    b, depth = IRBuilder(), 64
    one, zeros = b.constant(np.ones((1, 1, 1, 1))), np.zeros((1, 1, 1, 1), np.uint8)
    image = b.quantize_linear(b.input("x", [1, depth, 4, 4]), one, b.constant(zeros, "uint8"))
    kernel = b.constant(np.full((16, depth, 1, 1), 127, np.int8))
    y = b.conv2d(*(b.dequantize_linear(x, one, b.constant(zeros, x.data_type)) for x in (image, kernel)))
    written = write_model(b.finish({"y": y}), integer_kernels=True)
    compiled = kernel_caches.core_for("cpu").compile_model(written.model, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
    return bool((compiled(np.full((1, depth, 4, 4), 255, np.float32))[0] != 255 * 127 * depth).any())


def narrow_types(graph: Graph, compiled: Any, device: str) -> dict[Origin, str]:
    """The operators that the compiled model may compute in fewer bits than their own type has, as it tells."""
    narrow = None if device == "npu" else _NAMES.get(compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())
    types = {node.origin: narrow for node in graph.nodes if narrow and node.data_type == "float32"}
    if device == "cpu" and any(node.op == "quantize_linear" for node in graph.nodes):
        for kernel in compiled.get_runtime_model().get_ops():
            facts = kernel.get_rt_info()
            if facts["runtimePrecision"].astype(str) in ("i8", "u8"):
                indices = re.findall(r"product(\d+)", facts["originalLayersNames"].astype(str))
                types |= {graph.nodes[int(index)].origin: "int8" for index in indices}
    return types
