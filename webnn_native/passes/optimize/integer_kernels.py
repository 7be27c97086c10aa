"""Turns dequantise, operator, quantise into one `_quantized` node, where the backend has an integer kernel for it.

The node has the operator's roles and options, the integer tensors as its inputs and output, and three more options:
`op`, the `Quantization` of each input as `parameters`, and that of the output as `result`.
"""

from collections import Counter
from collections.abc import Container

import numpy as np

from ...ir.data_types import BYTES, INTEGER_RANGE
from ...ir.graph import Graph, Node, Origin, Value
from ...ir.weights import Weight
from ..analysis.quantization import Quantization, quantization_of
from ..target import Fusion, Target
from .dead_code import prune
from .deferred import fold_when_read
from .fuse import Fused
from .integer_movement import quantize_movement


def use_integer_kernels(graph: Graph, target: Target, refused: Container[Origin]) -> Fused:
    support = target.kernels.get("_quantized")
    if support is None or not any(node.op == "quantize_linear" for node in graph.nodes):
        return Fused(graph, {})
    if target.defers_weights:  # A filter that is too large to fold still counts as a constant once it is transposed.
        graph = fold_when_read(graph)
    if target.layout == "nhwc" and not any(node.origin in refused for node in graph.nodes):
        graph = quantize_movement(graph)
    producers = {value: node for node in graph.nodes if node.origin not in refused for value in node.outputs}
    readers = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])
    nodes = []
    parts: dict[Origin, Fusion] = {}
    for node in graph.nodes:
        match = _match(node, producers, readers) if node.op == "quantize_linear" else None
        if match is not None and support.covers(match[0]):
            node, absorbed = match
            parts |= {
                part.origin: Fusion("quantized", f"an integer {node.options['op']}", node.origin) for part in absorbed
            }
        nodes.append(node)
    result = prune(Graph(graph.inputs, nodes, graph.outputs))
    kept = {node.origin for node in result.nodes}
    return Fused(result, {origin: part for origin, part in parts.items() if origin not in kept})


def _match(quantize: Node, producers: dict[Value, Node], readers: Counter[Value]) -> tuple[Node, list[Node]] | None:
    def sole_source(node: Node) -> Node | None:
        return producers.get(node.inputs[0]) if readers[node.inputs[0]] == 1 else None

    result, output_type = quantization_of(quantize), quantize.outputs[0].data_type
    operator, absorbed = sole_source(quantize), [quantize]
    if result is None or not result.per_tensor or output_type not in BYTES or operator is None:
        return None
    # Where the lowest integer stands for 0, saturating already does a relu's work.
    if operator.op == "relu" and result.zero_points[0] == INTEGER_RANGE[output_type][0]:
        absorbed.append(operator)
        operator = sole_source(operator)
    if operator is None or len(operator.outputs) != 1 or not operator.inputs:
        return None
    inputs: list[Value] = []
    parameters: list[Quantization] = []
    for role, value in zip(operator.roles, operator.inputs):
        source = producers.get(value)
        # A guard keeps the float sigmoid's input in bounds, which the integer kernel has no need of.
        while operator.op == "sigmoid" and source and source.op in ("max", "min") and source.origin is operator.origin:
            source = producers.get(source.inputs[0])
        found = quantization_of(source) if source is not None and source.op == "dequantize_linear" else None
        if role in ("bias", "c"):
            bias = _integer_bias(value, source, found, parameters)
            if bias is None:
                return None
            integers, found = bias
        elif source is None or found is None or source.data_type not in BYTES:
            return None
        else:
            integers = source.inputs[0]
        inputs.append(integers)
        parameters.append(found)
        absorbed += [source] if source is not None else []
    options = {**operator.options, "op": operator.op, "parameters": tuple(parameters), "result": result}
    return Node("_quantized", operator.roles, tuple(inputs), options, quantize.outputs, operator.origin), absorbed


def _integer_bias(
    bias: Value, source: Node | None, given: Quantization | None, factors: list[Quantization]
) -> tuple[Value, Quantization] | None:
    """Kernels add the bias to the sum of products, so they want it as int32 in the units of those."""
    if bias.weight is not None:
        values = bias.weight.array().astype(np.float64)
    elif source is not None and given is not None and source.inputs[0].weight is not None:
        values = (source.inputs[0].weight.array().reshape(-1) - given.zero_points) * given.scales.astype(np.float64)
    else:
        return None
    if bias.rank != 1 or not factors[0].per_tensor or factors[1].scales.size not in (1, values.size):
        return None
    unit = factors[0].scales * factors[1].scales
    with np.errstate(all="ignore"):
        steps = np.rint(values / unit)
    # Quantisers give a nearly dead channel a bias that nearly fills int32. A model that has one asks for that sum.
    limit = 2**31 - 2**16 if source is not None and source.data_type == "int32" else 2**30
    if not (np.abs(steps) < limit).all():
        return None
    return Value.of(Weight.copying(steps.astype(np.int32), "int32")), Quantization(
        unit, np.zeros(unit.size, np.int64), 0
    )
