"""What an ONNX model says about itself, read without importing `onnx`, which a warm start never does."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from . import wire

# Field numbers in onnx.proto.
_PRODUCER_NAME, _DOMAIN, _MODEL_VERSION, _MODEL_DOC_STRING, _GRAPH = 2, 4, 5, 6, 7  # ModelProto
_GRAPH_NAME, _INITIALIZER, _GRAPH_DOC_STRING, _INPUT, _OUTPUT = 2, 5, 10, 11, 12  # GraphProto
_TENSOR_NAME = 8  # TensorProto
_VALUE_NAME, _VALUE_TYPE = 1, 2  # ValueInfoProto


class Header(NamedTuple):
    producer_name: str
    domain: str
    version: int | None
    description: str
    graph_name: str
    graph_description: str
    initializers: Sequence[str]
    types: dict[str, bytes]  # The serialised TypeProto of each input and output.


def read_header(content: memoryview) -> Header:
    """Of a model that the importer has read already. No content gives an empty header."""
    model = _Message(content)
    graph = _Message(model.last(_GRAPH))
    values = map(_Message, (*graph.fields[_INPUT], *graph.fields[_OUTPUT]))
    return Header(
        model.text(_PRODUCER_NAME),
        model.text(_DOMAIN),
        wire.varint(model.last(_MODEL_VERSION), 0)[0] if model.fields[_MODEL_VERSION] else None,
        model.text(_MODEL_DOC_STRING),
        graph.text(_GRAPH_NAME),
        graph.text(_GRAPH_DOC_STRING),
        [_Message(tensor).text(_TENSOR_NAME) for tensor in graph.fields[_INITIALIZER]],
        {value.text(_VALUE_NAME): bytes(value.last(_VALUE_TYPE)) for value in values},
    )


class _Message:
    def __init__(self, content: memoryview) -> None:
        self.fields: dict[int, list[memoryview]] = collections.defaultdict(list)
        for key, _, payload in wire.fields(content):
            self.fields[key >> 3].append(payload)

    def last(self, number: int) -> memoryview:
        return self.fields[number][-1] if self.fields[number] else memoryview(b"")

    def text(self, number: int) -> str:
        return str(self.last(number), "utf-8", "replace")
