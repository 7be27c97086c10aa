"""What an ONNX model says about itself, read without importing `onnx`, which a warm start never does."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from . import wire

# Field numbers in onnx.proto.
_PRODUCER_NAME, _DOMAIN, _MODEL_VERSION, _MODEL_DOC_STRING, _GRAPH, _FUNCTION = 2, 4, 5, 6, 7, 25  # ModelProto
_NODE, _GRAPH_NAME, _INITIALIZER, _GRAPH_DOC_STRING, _INPUT, _OUTPUT = 1, 2, 5, 10, 11, 12  # GraphProto
_SPARSE_INITIALIZER, _SPARSE_VALUES = 15, 1  # GraphProto, SparseTensorProto
_NODE_OUTPUT, _OP_TYPE, _ATTRIBUTE, _SUBGRAPH = 2, 4, 5, 6  # NodeProto, AttributeProto
_TENSOR_NAME, _EXTERNAL_DATA = 8, 13  # TensorProto
_VALUE_NAME, _VALUE_TYPE = 1, 2  # ValueInfoProto
_TENSOR_TYPE, _OPTIONAL_TYPE, _ELEMENT_TYPE, _SHAPE = 1, 9, 1, 2  # TypeProto, and the messages in it
_DIM, _DIM_VALUE, _DIM_PARAM = 1, 1, 2  # TensorShapeProto

_LOCATION = re.compile(rb"\x0a\x08location\x12")  # How the entry that names a tensor's file starts, however deep it is.
# A Constant's type of operator, or the type of an attribute that is a graph. It spares parsing every node.
_MAY_HOLD_WEIGHTS = re.compile(rb"\x22\x08Constant|\xa0\x01\x05")
_IR_10, _OPSET_17 = b"\x08\x0a", b"\x42\x02\x10\x11"


class Header(NamedTuple):
    producer_name: str
    domain: str
    version: int | None
    description: str
    graph_name: str
    graph_description: str
    outputs: Sequence[str]  # One may be listed twice.
    weights: Sequence[str]  # The names of the initializers and of the Constant nodes' values, in subgraphs too.
    data_files: Sequence[str]  # The locations of external data, as they are written.
    types: dict[str, bytes]  # The serialised TypeProto of each input and output.


def read_header(content: memoryview) -> Header:
    """No content gives an empty header. Raises `ValueError`."""
    model = _Message(content)
    graph = _Message(model.last(_GRAPH))
    inputs, outputs = graph.messages(_INPUT), graph.messages(_OUTPUT)
    entries = [entry for tensor in graph.messages(_INITIALIZER) for entry in tensor.fields[_EXTERNAL_DATA]]
    holders = [*entries, *graph.fields[_NODE], *graph.fields[_SPARSE_INITIALIZER], *model.fields[_FUNCTION]]
    return Header(
        model.text(_PRODUCER_NAME),
        model.text(_DOMAIN),
        wire.varint(model.last(_MODEL_VERSION), 0)[0] if model.fields[_MODEL_VERSION] else None,
        model.text(_MODEL_DOC_STRING),
        graph.text(_GRAPH_NAME),
        graph.text(_GRAPH_DOC_STRING),
        [value.text(_VALUE_NAME) for value in outputs],
        list(_weights(graph)),
        sorted({location for holder in holders for location in _locations(holder)}),
        {value.text(_VALUE_NAME): bytes(value.last(_VALUE_TYPE)) for value in (*inputs, *outputs)},
    )


def declared_shape(type: bytes) -> list[int | str | None] | None:
    """Of a serialised TypeProto, with each name as it is written. None if it gives no rank."""
    found = _Message(memoryview(type))
    if found.fields[_OPTIONAL_TYPE]:
        found = _Message(_Message(found.last(_OPTIONAL_TYPE)).last(_ELEMENT_TYPE))
    tensor = _Message(found.last(_TENSOR_TYPE))
    if not tensor.fields[_SHAPE]:
        return None
    shape: list[int | str | None] = []
    for dim in _Message(tensor.last(_SHAPE)).messages(_DIM):
        size = wire.varint(dim.last(_DIM_VALUE), 0)[0] if dim.fields[_DIM_VALUE] else None
        shape.append(size if size is not None and size < 2**63 else dim.text(_DIM_PARAM) or None)  # Else it is -1.
    return shape


def passing_model(types: Mapping[str, bytes]) -> bytes:
    """A serialised model with no operators, whose outputs are its inputs."""
    values = [_field(_VALUE_NAME, name.encode()) + _field(_VALUE_TYPE, type) for name, type in types.items()]
    ends = b"".join(_field(end, value) for end in (_INPUT, _OUTPUT) for value in values)
    return _IR_10 + _field(_GRAPH, _field(_GRAPH_NAME, b"passing") + ends) + _OPSET_17


def tensor_type_proto(element_type: int) -> bytes:
    """Serialised, for a tensor of any shape."""
    return _field(_TENSOR_TYPE, bytes([_ELEMENT_TYPE << 3, element_type]))


def _field(number: int, payload: bytes) -> bytes:
    return bytes([number << 3 | 2]) + wire._encoded(len(payload)) + payload


def _weights(root: "_Message") -> Iterator[str]:
    graphs = [root]
    for graph in graphs:
        sparse = (_Message(tensor.last(_SPARSE_VALUES)) for tensor in graph.messages(_SPARSE_INITIALIZER))
        yield from (tensor.text(_TENSOR_NAME) for tensor in (*graph.messages(_INITIALIZER), *sparse))
        for node in map(_Message, filter(_MAY_HOLD_WEIGHTS.search, graph.fields[_NODE])):
            if node.text(_OP_TYPE) == "Constant":
                yield node.text(_NODE_OUTPUT)
            else:
                graphs += (inner for attribute in node.messages(_ATTRIBUTE) for inner in attribute.messages(_SUBGRAPH))


def _locations(message: memoryview) -> Iterator[str]:
    for found in _LOCATION.finditer(message):
        length, start = wire.varint(message, found.end())
        yield str(message[start : start + length], "utf-8", "replace")


class _Message:
    def __init__(self, content: memoryview) -> None:
        self.fields: dict[int, list[memoryview]] = collections.defaultdict(list)
        for key, _, payload in wire.fields(content):
            self.fields[key >> 3].append(payload)

    def messages(self, number: int) -> list["_Message"]:
        return list(map(_Message, self.fields[number]))

    def last(self, number: int) -> memoryview:
        return self.fields[number][-1] if self.fields[number] else memoryview(b"")

    def text(self, number: int) -> str:
        return str(self.last(number), "utf-8", "replace")
