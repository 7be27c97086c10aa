"""Finishes what PyTorch's ONNX exporter returns."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnxscript import ir, optimizer
from torch.onnx import ONNXProgram
from torch.utils import _pytree as pytree

from ..importers.onnx import wire
from ..loading import serialized
from .traced_sizes import SizeLimit


def enforce_limits(program: ONNXProgram, limits: Sequence[SizeLimit]) -> None:
    """Makes a run fail past a limit, in any runtime, by making an empty tensor that then has a negative size.

    Each output is reshaped by that tensor's count of 0, so that the check is never dropped as unused.
    """
    graph, tape = program.model.graph, ir.tape.Tape(program.model.graph)

    def number(value: int) -> Any:
        return tape.op("Constant", [], {"value_ints": [value]})

    for place, axis, limit, is_upper in limits:
        given = graph.inputs[place]
        size = tape.op("Shape", [given], {"start": axis, "end": axis + 1})
        room = tape.op("Sub", [number(limit), size] if is_upper else [size, number(limit)])
        label = f"PyTorch traced axis {axis} of {given.name} for sizes {'up to' if is_upper else 'from'} {limit}"
        empty = tape.op("ConstantOfShape", [tape.op("Concat", [room, number(0)], {"axis": 0})], name=label)
        zero = tape.op("Size", [empty])
        for index, value in enumerate(graph.outputs):
            checked = tape.op("Reshape", [value, tape.op("Add", [tape.op("Shape", [value]), zero])], {"allowzero": 1})
            checked.shape, checked.type = value.shape, value.type
            graph.outputs[index] = checked


def name_outputs(program: ONNXProgram) -> None:
    """After their places in the result of `forward`. The exporter names them after the operators that compute them."""
    exported, graph = program.exported_program, program.model.graph
    results = exported.graph_signature.user_outputs
    paths = [path for path, result in zip(_paths(exported.call_spec.out_spec), results) if result is not None]
    if len(paths) != len(graph.outputs):
        paths = [[index] for index in range(len(graph.outputs))]
    taken = {value.name for value in graph.inputs}
    inner = {value.name: value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs}
    inner |= graph.initializers
    for index, (path, value) in enumerate(zip(paths, list(graph.outputs))):
        parts = path if path and isinstance(path[0], str) else ["output", *path]
        name = "_".join(map(str, parts))
        while name in taken:
            name += "_output"
        taken.add(name)
        if name in inner:
            inner[name].name = f"{name}/inner"
        # A node of its own, since the value may be an input, a weight or another output too.
        identity = ir.Node("", "Identity", [value], outputs=[ir.Value(name=name, shape=value.shape, type=value.type)])
        graph.append(identity)
        graph.outputs[index] = identity.outputs[0]


def _paths(spec: pytree.TreeSpec) -> list[Sequence[Any]]:
    """The keys, field names and positions that lead to each leaf."""
    if spec.is_leaf():
        return [[]]
    keys = getattr(spec.context, "_fields", spec.context)  # A named tuple's context is its class.
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # A dataclass's also lists the fields left out.
        keys = keys[0]
    if not (isinstance(keys, list | tuple) and len(keys) == spec.num_children):
        keys = getattr(spec.type, "__match_args__", ())  # As in the result of `torch.topk`.
    if len(keys) != spec.num_children:
        keys = range(spec.num_children)
    return [[key, *path] for index, key in enumerate(keys) for path in _paths(spec.child(index))]


def serialize(program: ONNXProgram) -> bytes:
    """The weights are written past protobuf, so there may be any amount of them. It takes them out of `program`."""
    model = program.model
    optimizer.inline(model)
    optimizer.remove_unused_nodes(model)
    weights = []
    for name, value in list(model.graph.initializers.items()):
        tensor: Any = value.const_value
        header = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        weights += wire.initializer_parts(header.SerializeToString(), tensor.tobytes())
        del model.graph.initializers[name]
    return b"".join([serialized(ir.serde.serialize_model(model)), *weights])
