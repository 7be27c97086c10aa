"""Turns a legal graph into an OpenVINO model, which reads the weights where they lie."""

from typing import Any, NamedTuple

from ...ir.data_types import STORAGE
from ...ir.graph import Graph, Node, Value
from ...passes.legalize.ranks import ELEMENTWISE
from .emitter import ELEMENT_TYPES, PRODUCTS, Emitter
from .library import import_runtime
from .lowerings import LOWERINGS

_FUSIBLE = ELEMENTWISE | {"batch_normalization", "dequantize_linear", "quantize_linear", "_round_bfloat16"}


class WrittenModel(NamedTuple):
    model: Any  # Its inputs and outputs are the graph's, in order.
    lent: object  # The model reads this memory, but does not hold it.


def write_model(graph: Graph, *, rounds_float16: bool = True, integer_kernels: bool = False) -> WrittenModel:
    ov, e = import_runtime(), Emitter(graph, rounds_float16=rounds_float16, integer_kernels=integer_kernels)
    unfused = _misfused_results(graph, e.varying)
    for index, node in enumerate(graph.nodes):
        made = LOWERINGS[node.op](e, **node.arguments(lambda value: value))
        for value, port in zip(node.outputs, made if isinstance(made, list) else [made], strict=True):
            e.bind(value, e.rounded_here(port) if value in unfused else port)
            if node.op in PRODUCTS:  # To find its kernel in the compiled model.
                port.get_node().set_friendly_name(f"product{index}")
    ends = [parameter.output(0) for parameter in e.parameters.values()]
    for value in graph.outputs.values():
        data_type = STORAGE[value.data_type].name
        port = e.convert(value, data_type)
        # Two ends of one port share a tensor, so that binding an output would replace an input.
        ends.append(e.op("Convert", port, destination_type=ELEMENT_TYPES[data_type]) if port in ends else port)
    results = [ov.op.Result(port) for port in ends[len(graph.inputs) :]]
    return WrittenModel(ov.Model(results, list(e.parameters.values()), "webnn"), e.lent)


def _misfused_results(graph: Graph, varying: set[Value]) -> set[Value]:
    """The values that must not be fused with their readers.

    Above rank 3, a product with weights takes in a scale or a shift along axis 1, and lays it along the last axis.
    """

    def has_constant_by_row(node: Node) -> bool:
        by_row = any(set(value.shape[:-1]) - {1} for value in node.inputs if value not in varying)
        return by_row or node.op == "batch_normalization"

    behind_products: set[Value] = set()
    misfused: set[Value] = set()
    for node in graph.nodes:
        if node.op in ("matmul", "_matmul_dynamic", "_matmul_packed"):
            behind_products.update(node.outputs if node.rank > 3 and node.inputs[1] not in varying else ())
        elif node.op in _FUSIBLE and (read := behind_products.intersection(node.inputs)):
            if has_constant_by_row(node):
                misfused.update(value for value in read if value.data_type == "float32")
            else:
                behind_products.update(node.outputs)
    return misfused
