"""Turns a legal graph into an OpenVINO model, which reads the weights where they lie."""

from typing import Any, NamedTuple

from ...ir.data_types import STORAGE
from ...ir.graph import Graph
from .aliases import needed_copies
from .emitter import ELEMENT_TYPES, MATMULS, Emitter
from .library import import_runtime
from .lowerings import LOWERINGS
from .post_ops import misfused_results


class WrittenModel(NamedTuple):
    model: Any  # Its inputs and outputs are the graph's, in order.
    lent: object  # The model reads this memory, but does not hold it.


def write_model(graph: Graph, *, rounds_float16: bool = True, integer_kernels: bool = False) -> WrittenModel:
    ov, e = import_runtime(), Emitter(graph, rounds_float16=rounds_float16, integer_kernels=integer_kernels)
    unfused, copies = misfused_results(graph, e.varying), needed_copies(graph)
    for index, node in enumerate(graph.nodes):
        stand_ins = {value: e.copied(value) for value in copies.get(node, ()) if value in e.varying}
        reader = node.with_inputs(tuple(stand_ins.get(value, value) for value in node.inputs))
        made = LOWERINGS[node.op](e, **reader.arguments(lambda value: value))
        for value, port in zip(node.outputs, made if isinstance(made, list) else [made], strict=True):
            e.bind(value, e.rounded_here(port) if value in unfused else port)
            if node.op in MATMULS:  # To find its kernel in the compiled model.
                port.get_node().set_friendly_name(f"product{index}")
    ends = [parameter.output(0) for parameter in e.parameters.values()]
    for value in graph.outputs.values():
        data_type = STORAGE[value.data_type].name
        port = e.convert(value, data_type)
        # Two ends of one port share a tensor, so that binding an output would replace an input.
        ends.append(e.op("Convert", port, destination_type=ELEMENT_TYPES[data_type]) if port in ends else port)
    results = [ov.op.Result(port) for port in ends[len(graph.inputs) :]]
    return WrittenModel(ov.Model(results, list(e.parameters.values()), "webnn"), e.lent)
