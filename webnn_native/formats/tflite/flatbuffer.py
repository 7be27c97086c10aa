"""Writes a legal graph as one `.tflite` file: the flatbuffer, then the weights that it points to by offset."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...ir import dims
from ...ir.data_types import NIBBLES, Array
from ...ir.graph import Graph
from ...ir.weights import Weight
from ..inlining import goes_inline
from ..options import PLAIN, FileOptions
from .emitter import SIGNATURE, Operator, Tensor
from .sizes import with_own_sizes
from .subgraph import Subgraph, emit, with_halved_weights
from .versions import version_of

_ALIGNMENT = 64
_TRAILING_BYTES = 128  # XNNPACK's kernels may read a little past the end of a tensor.
_OFFSET_FIELD = 6  # Its place in the vtable of a Buffer.

_OPTIONS_TABLES = {
    "ADD": "Add", "ARG_MAX": "ArgMax", "ARG_MIN": "ArgMin", "AVERAGE_POOL_2D": "Pool2D", "BATCH_MATMUL": "BatchMatMul",
    "CONCATENATION": "Concatenation", "CONV_2D": "Conv2D", "CUMSUM": "Cumsum", "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "DIV": "Div", "FULLY_CONNECTED": "FullyConnected", "GATHER": "Gather", "GELU": "Gelu", "LEAKY_RELU": "LeakyRelu",
    "MAX_POOL_2D": "Pool2D", "MEAN": "Reducer", "MIRROR_PAD": "MirrorPad", "MUL": "Mul", "REDUCE_MAX": "Reducer",
    "REDUCE_MIN": "Reducer", "REDUCE_PROD": "Reducer", "RESIZE_BILINEAR": "ResizeBilinear",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor", "SHAPE": "Shape", "SOFTMAX": "Softmax", "SPLIT": "Split",
    "SPLIT_V": "SplitV", "STRIDED_SLICE": "StridedSlice", "SUB": "Sub", "SUM": "Reducer",
    "TRANSPOSE_CONV": "TransposeConv",
}  # fmt: skip


def write(graph: Graph, path: Path, options: FileOptions = PLAIN, sizes: Mapping[str, int] | None = None) -> None:
    """A file that needs nothing of ours. It has `sizes` for its dynamic dimensions until its inputs are resized."""
    subgraph = with_own_sizes(emit(graph), options.excesses)
    subgraph = with_halved_weights(subgraph) if options.in_float16 else subgraph
    write_subgraph(subgraph, path, metadata=options.metadata, sizes=sizes)


def write_subgraph(
    subgraph: Subgraph,
    path: Path,
    first: Sequence[Weight] = (),
    metadata: Mapping[str, str] = PLAIN.metadata,
    sizes: Mapping[str, int] | None = None,
    read: Callable[[Weight], Array] = Weight.stored_bytes,
) -> None:
    """The file's inputs and outputs are in the graph's order, and its one signature has their names.

    The weights in `first` get the first buffers, in that order. `sizes` has numbers for any dynamic dimensions, which
    hold until the inputs are resized. `read` gives the bytes of a large weight.
    """
    model = _Model(subgraph, first, sizes or {})
    for key, text in metadata.items():
        model.record(key, text)
    model.record_types(subgraph.graph)
    with path.open("wb") as file:
        file.write(model.packed())
        _write_weights(file, list(model.outside.values()), read)


def first_buffers(content: memoryview, count: int) -> list[tuple[int, int]]:
    """In a file that was written with `count` weights `first`, each one's offset and size, or zeros if it is inline."""
    model = schema.Model.GetRootAs(content)
    return [(buffer.Offset(), buffer.Size()) for buffer in map(model.Buffers, range(1, count + 1))]


def _offsets(weights: Sequence[Weight], start: int) -> Iterator[int]:
    for weight in weights:
        start += -start % _ALIGNMENT
        yield start
        start += weight.nbytes


def _write_weights(file: BinaryIO, weights: Sequence[Weight], read: Callable[[Weight], Array]) -> None:
    for offset, weight in zip(_offsets(weights, file.tell()), weights):
        file.write(bytes(offset - file.tell()))
        file.write(read(weight).data)
    file.write(bytes(_TRAILING_BYTES))


def _make(table: str, **fields: Any) -> Any:
    made = getattr(schema, f"{table}T")()
    made.__dict__.update(fields)
    return made


def _type(name: str) -> int:
    return getattr(schema.TensorType, name.upper())


class _AlignedBuffer:
    """The schema asks for inline data to be aligned, but its Python classes do not see to that."""

    def __init__(self, data: Array) -> None:
        self._data = data

    def Pack(self, builder: Any) -> int:
        builder.Prep(16, self._data.size)
        return _make("Buffer", data=self._data).Pack(builder)


class _Model:
    def __init__(self, source: Subgraph, first: Sequence[Weight], sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        _, inputs, operators, outputs = source
        self.outside: dict[int, Weight] = {}  # Those that follow the flatbuffer, by the numbers of their buffers.
        self._names = {tensor: name for name, tensor in (*inputs.items(), *outputs.items())}
        self._indices: dict[Tensor, int] = {}
        self._tensors: list[Any] = []
        self._buffers = [_make("Buffer")]  # By convention the first is empty, for tensors that have no data.
        self._buffer_of: dict[Weight, int] = {}
        self._codes: dict[tuple[str, int], int] = {}
        for weight in first:
            self._buffer(weight, shapes_depend_on_it=False)
        ends = [
            [_make("TensorMap", name=name, tensorIndex=self._index(t)) for name, t in side.items()]
            for side in (inputs, outputs)
        ]
        subgraph = _make(
            "SubGraph",
            name="main",
            operators=[self._operator(operator) for operator in operators],
            tensors=self._tensors,
            inputs=[end.tensorIndex for end in ends[0]] + [self._index(tensor) for tensor in source.fed_sizes()],
            outputs=[end.tensorIndex for end in ends[1]],
        )
        self._model = _make(
            "Model",
            version=3,
            description="webnn-native",
            subgraphs=[subgraph],
            buffers=self._buffers,
            operatorCodes=[_operator_code(*code) for code in self._codes],
            signatureDefs=[_make("SignatureDef", signatureKey=SIGNATURE, inputs=ends[0], outputs=ends[1])],
            metadata=[],
        )

    def record_types(self, graph: Graph) -> None:
        for key, values in (("input_types", graph.inputs), ("output_types", graph.outputs)):
            if changed := {name: value.data_type for name, value in values.items() if value.data_type in NIBBLES}:
                self.record(f"webnn_native.{key}", json.dumps(changed))

    def record(self, key: str, text: str) -> None:
        self._model.metadata.append(_make("Metadata", name=key, buffer=len(self._buffers)))
        self._buffers.append(_make("Buffer", data=np.frombuffer(text.encode(), np.uint8)))

    def packed(self) -> bytearray:
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        packed = builder.Output()
        # Offsets count from the start of the file, so they are filled in once the flatbuffer's length is known.
        buffers = schema.Model.GetRootAs(packed).Buffers
        for number, offset in zip(self.outside, _offsets(list(self.outside.values()), len(packed))):
            table = buffers(number)._tab
            struct.pack_into("<Q", packed, table.Pos + table.Offset(_OFFSET_FIELD), offset)
        return packed

    def _operator(self, operator: Operator) -> Any:
        made = _make(
            "Operator",
            opcodeIndex=self._codes.setdefault((operator.code, version_of(operator)), len(self._codes)),
            inputs=[-1 if tensor is None else self._index(tensor) for tensor in operator.inputs],
            outputs=[self._index(tensor) for tensor in operator.outputs],
        )
        if operator.code in _OPTIONS_TABLES:
            table = f"{_OPTIONS_TABLES[operator.code]}Options"
            options = {
                name: _type(value) if isinstance(value, str) else value for name, value in operator.options.items()
            }
            made.builtinOptionsType, made.builtinOptions = (
                getattr(schema.BuiltinOptions, table),
                _make(table, **options),
            )
        return made

    def _index(self, tensor: Tensor) -> int:
        if tensor not in self._indices:
            self._indices[tensor] = index = len(self._tensors)
            made = _make(
                "Tensor",
                name=self._names.get(tensor, f"t{index}"),
                shape=[dims.evaluate(size, self._sizes) for size in tensor.shape],
                type=_type(tensor.type),
                hasRank=True,
            )
            if not all(isinstance(size, int) for size in tensor.shape):
                made.shapeSignature = [size if isinstance(size, int) else -1 for size in tensor.shape]
            if tensor.weight is not None:
                made.buffer = self._buffer(tensor.weight, tensor.shapes_depend_on_it)
            if (found := tensor.quantization) is not None:
                axis = 0 if found.per_tensor else found.axis
                made.quantization = _make(
                    "QuantizationParameters", scale=found.scales, zeroPoint=found.zero_points, quantizedDimension=axis
                )
            if tensor.row_scales is not None:
                values = tensor.row_scales.array().reshape(-1)
                made.quantization = _make(
                    "QuantizationParameters", scale=values, zeroPoint=np.zeros(values.size, np.int64)
                )
            self._tensors.append(made)
            if (scales := tensor.block_scales) is not None:
                block = tensor.shape[1] // scales.shape[1]
                made.quantization = _make(
                    "QuantizationParameters",
                    detailsType=schema.QuantizationDetails.BlockwiseQuantization,
                    details=_make("BlockwiseQuantization", scales=self._index(scales), zeroPoints=-1, blockSize=block),
                )
        return self._indices[tensor]

    def _buffer(self, weight: Weight, shapes_depend_on_it: bool) -> int:
        if weight not in self._buffer_of:
            self._buffer_of[weight] = len(self._buffers)
            if goes_inline(weight, shapes_depend_on_it=shapes_depend_on_it):
                self._buffers.append(_AlignedBuffer(weight.stored_bytes()))
            else:
                self.outside[len(self._buffers)] = weight
                self._buffers.append(_make("Buffer", offset=1, size=weight.nbytes))  # A 0 would be left out.
        return self._buffer_of[weight]


def _operator_code(name: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    # Old readers know only the one-byte field, in which 127 points to the new one.
    return _make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=version)
