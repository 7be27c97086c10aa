"""Turns a legal graph into an ONNX model."""

import json
from collections.abc import Callable
from typing import NamedTuple

import onnx
from onnx import helper

from ...ir import dims
from ...ir.data_types import NIBBLES, STORAGE
from ...ir.graph import Graph, Value
from ...ir.weights import Weight
from ..options import PLAIN, FileOptions
from .emitter import ELEMENT_TYPES, Emitter, Initializer, SizeInput
from .lowerings import LOWERINGS, OPSET

_IR_VERSION = 10


class WrittenModel(NamedTuple):
    proto: onnx.ModelProto
    output_names: dict[str, str]  # From the graph's names to the model's.
    size_inputs: dict[str, SizeInput]  # More inputs: vectors that the caller works out for each run.


def write_model(
    graph: Graph, locate: Callable[[Weight], tuple[str, int]], options: FileOptions = PLAIN
) -> WrittenModel:
    """`locate` takes each weight that is not inline, and returns the file name and offset that it will have."""
    prefix = "_"
    while any(name.startswith(prefix) for name in (*graph.inputs, *graph.outputs)):
        prefix += "_"
    shapes = {name: value.shape for name, value in graph.inputs.items()}
    e = Emitter(prefix, None if options.feeds_sizes else dims.name_sources(shapes), options.in_float16)
    for name, value in graph.inputs.items():
        e.bind(value, name)
    for excess, why in options.excesses.items():
        e.label = why  # The runtime's error names the node.
        e.op("Gather", [0], e.op("Max", [excess], [0]))
    for node in graph.nodes:
        e.label = node.origin.label or node.origin.op
        made = options.lowerings.get(node.op, LOWERINGS[node.op])(e, **node.arguments(lambda value: value))
        for value, tensor in zip(node.outputs, made if isinstance(made, list) else [made], strict=True):
            e.bind(value, tensor)

    # In ONNX, unlike WebNN, an output cannot have the name of an input.
    output_names = {name: f"{prefix}output_{name}" if name in graph.inputs else name for name in graph.outputs}
    renamed: dict[str, str] = {}
    # ONNX Runtime quantises what goes into a transpose that a quantise follows, and with it an output of that name.
    quantizes = any(emitted.op == "QuantizeLinear" for emitted in e.nodes)
    at_risk = {name for emitted in e.nodes for name in emitted.inputs} if quantizes else set()
    for name, value in graph.outputs.items():
        tensor = e.name(value)
        if tensor in renamed or tensor in at_risk or tensor in graph.inputs or tensor in e.initializers:
            tensor = e.op("Identity", tensor)
        renamed[tensor] = output_names[name]

    model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="webnn-native")
    model.opset_import.add(domain="", version=OPSET)
    for domain in sorted({emitted.op.rpartition(".")[0] for emitted in e.nodes} - {""}):
        model.opset_import.add(domain=domain, version=1)
    model.graph.name = "webnn"
    model.graph.input.extend(_value_info(name, value) for name, value in graph.inputs.items())
    model.graph.input.extend(
        _value_info(name, Value((len(sizes),), kind)) for name, (sizes, kind) in e.size_inputs.items()
    )
    model.graph.output.extend(_value_info(output_names[name], value) for name, value in graph.outputs.items())
    for index, emitted in enumerate(e.nodes):
        model.graph.node.add(
            op_type=emitted.op.rpartition(".")[2],
            domain=emitted.op.rpartition(".")[0],
            name=f"{emitted.label}#{index}",
            input=[renamed.get(name, name) for name in emitted.inputs],
            output=[renamed.get(name, name) for name in emitted.outputs],
            attribute=[helper.make_attribute(name, value) for name, value in emitted.attributes.items()],
        )
    for name, initializer in e.initializers.items():
        _add_initializer(model.graph, name, initializer, locate)
    for key, text in options.metadata.items():
        model.metadata_props.add(key=key, value=text)
    _record_changes(model, graph, output_names)
    return WrittenModel(model, output_names, e.size_inputs)


def _value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    shape = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[STORAGE[value.data_type].name], shape)


def _add_initializer(
    graph: onnx.GraphProto, name: str, initializer: Initializer, locate: Callable[[Weight], tuple[str, int]]
) -> None:
    weight = initializer.weight
    tensor = graph.initializer.add(name=name, data_type=ELEMENT_TYPES[weight.data_type], dims=weight.shape)
    if initializer.inline:
        tensor.raw_data = weight.stored_bytes().tobytes()
        return
    location, offset = locate(weight)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", weight.nbytes)):
        tensor.external_data.add(key=key, value=str(value))


def _record_changes(model: onnx.ModelProto, graph: Graph, output_names: dict[str, str]) -> None:
    changes = {
        "renamed_outputs": {name: new for name, new in output_names.items() if name != new},
        "input_types": {name: value.data_type for name, value in graph.inputs.items() if value.data_type in NIBBLES},
        "output_types": {name: value.data_type for name, value in graph.outputs.items() if value.data_type in NIBBLES},
    }
    for key, changed in changes.items():
        if changed:
            model.metadata_props.add(key=f"webnn_native.{key}", value=json.dumps(changed))
