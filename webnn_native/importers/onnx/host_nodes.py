"""Nodes that run on the host, as ONNX models of their own: to find their shapes, to fold them, and to run them."""

import math
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ...errors import NotSupportedError
from ...ir import data_types, dims
from ...ir.dims import Dim
from ...ir.graph import Value
from ..plan import Host, HostStep
from . import structure
from .divisions import guard_divisions
from .file import OnnxFile
from .node import Invalid
from .tensors import Tensor, array_of, tensor_proto, type_name, type_proto, with_weights_inside

MAX_FOLDED_ELEMENTS = 1 << 22
_MAX_ELEMENTS_FOR_INFERENCE = 64
_IR_VERSION = 10  # ONNX Runtime refuses one that is newer than it knows, whatever the model holds.

# Their results have a size that counts something in the data, which may well be nothing.
COUNTING = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


class Inferred(NamedTuple):
    """A result that is not computed yet. A size that depends on data is None, and so is an unknown rank."""

    type: onnx.TypeProto
    shape: tuple[Dim | None, ...] | None


class HostNode(NamedTuple):
    proto: onnx.NodeProto
    opsets: Mapping[str, int]
    file: OnnxFile
    # By the names that the node has for them:
    tensors: Mapping[str, Tensor]  # All that it reads and writes.
    values: Mapping[str, Value]  # What it is fed. The rest of what it reads are constants.
    outputs: Mapping[str, Value]


class LoneNode:
    """One node, and what is known of all that it reads."""

    def __init__(
        self, proto: onnx.NodeProto, opsets: Mapping[str, int], file: OnnxFile, reads: Mapping[str, Tensor]
    ) -> None:
        self.proto, self.opsets, self.file, self.reads = proto, opsets, file, reads
        self.outputs = list(filter(None, proto.output))
        self.is_standard = structure.schema_of(proto, opsets.get(structure.domain_of(proto.domain), 1)) is not None

    def infer(self, host: Host | None) -> list[Inferred]:
        """Raises `NotSupportedError` if the host cannot run it. What is inferred is a guess, which each run checks."""
        model = self._model(_MAX_ELEMENTS_FOR_INFERENCE)
        if self.is_standard or host is None:
            types = [output.type for output in _with_inferred_types(model, strict=False).graph.output]
        else:
            types = [_parsed(*described) for described in host.describe(model.SerializeToString())]
        sizes = {str(size): size for tensor in self.reads.values() for size in tensor.shape}
        return [self._improved(name, inferred(type, sizes)) for name, type in zip(self.outputs, types)]

    def _improved(self, name: str, found: Inferred) -> Inferred:
        """Where ONNX's inference gives up for want of a value, something of the shape is often still plain."""
        op, inputs = self.proto.op_type, [self.reads.get(name) for name in self.proto.input]
        first, second, _, axes = (*inputs, None, None, None, None)[:4]
        if op == "SequenceInsert" and second is not None:
            return Inferred(helper.make_sequence_type_proto(type_proto(second)), None)
        if op == "Slice" and first and not first.is_opaque and axes and (cut := axes.numbers()) is not None:
            rank = len(first.shape)
            shape = [None if {axis, axis - rank} & {*cut.flat} else size for axis, size in enumerate(first.shape)]
            return found._replace(shape=tuple(shape))
        if found.shape is not None:
            return found
        if op == "Reshape" and second and len(second.shape) == 1 and isinstance(rank_given := second.shape[0], int):
            return found._replace(shape=(None,) * rank_given)
        declared = inferred(self.file.described.get(name, onnx.TypeProto()), {})
        type = found.type if found.type.WhichOneof("value") else declared.type
        return Inferred(type, (None,) * len(declared.shape) if declared.shape else None)

    def folded(self, results: Sequence[Inferred]) -> list[Tensor] | None:
        """The results now, if all that it reads is known, and neither that nor they are large."""
        op = self.proto.op_type
        if not self.is_standard or op.startswith(_RANDOM) or any(structure.subgraphs(self.proto)):
            return None
        if not all(tensor.is_constant and _is_small(tensor.shape) for tensor in self.reads.values()):
            return None
        if not all(result.shape is not None and (op in COUNTING or _is_small(result.shape)) for result in results):
            return None
        types = [type_name(result.type.tensor_type.elem_type) for result in results]
        if any(type in data_types.NIBBLES for type in types):
            return None
        try:
            return [Tensor.known(array, type) for array, type in zip(self._evaluate(), types)]
        except Exception:  # ONNX's evaluator may raise anything. The host then has its turn.
            return None

    def fault(self, host: Host | None) -> str | None:
        """Why the node is invalid, in the judgement of code that is not ours; None if that finds nothing wrong."""
        try:
            if self.is_standard:
                _with_inferred_types(self._model(_MAX_ELEMENTS_FOR_INFERENCE), strict=True)
            elif host is not None:
                host.describe(self._model(_MAX_ELEMENTS_FOR_INFERENCE).SerializeToString())
        except (Invalid, NotSupportedError) as error:
            return str(error).strip()
        if not self.is_standard or not all(_is_small(tensor.shape, 1 << 14) for tensor in self.reads.values()):
            return None
        try:
            self._evaluate()
        except NotImplementedError:
            return None
        except Exception as error:
            return str(error) or type(error).__name__
        return None

    def _evaluate(self) -> Any:
        """With ones for whatever is not known."""
        from onnx.reference import ReferenceEvaluator

        feeds = {
            name: array_of(tensor) if tensor.is_constant else np.ones(dims.numbers(tensor.shape), tensor.type)
            for name, tensor in self.reads.items()
        }
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return ReferenceEvaluator(self._model(-1)).run(None, feeds)

    def _model(self, most_elements_inside: int) -> onnx.ModelProto:
        model = _empty_model([self.proto], self.opsets, self.file)
        model.graph.node.append(with_weights_inside(self.proto, self.file.node_tensors))
        for name, tensor in self.reads.items():
            if tensor.is_constant and _is_small(tensor.shape, most_elements_inside):
                model.graph.initializer.append(tensor_proto(tensor, name))
            else:
                model.graph.input.add(name=name, type=type_proto(tensor))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs)
        return model


def _with_inferred_types(model: onnx.ModelProto, strict: bool) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(model, check_type=strict, strict_mode=strict)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise Invalid(str(error)) from error


def inferred(type: onnx.TypeProto, sizes: Mapping[str, Dim]) -> Inferred:
    """`sizes` has the dimensions that the type may name."""
    if not (type.tensor_type.elem_type and type.tensor_type.HasField("shape")):
        return Inferred(type, None)
    numbers = [(dim.dim_value if dim.HasField("dim_value") else -1, dim) for dim in type.tensor_type.shape.dim]
    return Inferred(type, tuple(number if number >= 0 else sizes.get(dim.dim_param) for number, dim in numbers))


def _parsed(type: str, shape: Sequence[int | str | None]) -> onnx.TypeProto:
    """As ONNX Runtime describes a value. It does not tell a scalar from an unknown rank."""
    if not type.startswith("tensor("):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(type[7:-1].upper()), shape or None)


def _is_small(shape: Iterable[Dim | None], limit: int = MAX_FOLDED_ELEMENTS) -> bool:
    sizes = list(shape)
    numbers = [size for size in sizes if isinstance(size, int)]
    return len(numbers) == len(sizes) and math.prod(numbers) <= limit


def _empty_model(nodes: Sequence[onnx.NodeProto], opsets: Mapping[str, int], file: OnnxFile) -> onnx.ModelProto:
    """It has the oldest opsets that mean the same for these nodes, since a runtime refuses one that is too new."""
    model = onnx.ModelProto(ir_version=_IR_VERSION, graph=onnx.GraphProto(name="host"))
    oldest = {"": min(opsets.get("", 13), 13)}
    for node in nodes:
        domain = structure.domain_of(node.domain)
        schema = structure.schema_of(node, opset := opsets.get(domain, 1))
        oldest[domain] = max(oldest.get(domain, 1), opset if schema is None else schema.since_version)
    if any(any(structure.subgraphs(node)) for node in nodes):
        oldest.update(opsets)
        model.functions.extend(file.functions.values())
    model.opset_import.extend(helper.make_opsetid(*item) for item in oldest.items())
    return model


def merged(nodes: Sequence[HostNode], wanted: Container[Value]) -> HostStep:
    """One model of nodes that have the same opsets. Its outputs are those of their results that are `wanted`."""
    model = _empty_model([node.proto for node in nodes], nodes[0].opsets, nodes[0].file)
    names: dict[Value | Tensor, str] = {}
    inputs, outputs, types = {}, {}, {}
    for node in nodes:
        renamed = {}
        for own, tensor in node.tensors.items():
            value = node.values.get(own) or node.outputs.get(own)
            is_new = (value or tensor) not in names
            name = renamed[own] = names.setdefault(value or tensor, f"#{len(names)}")
            if value is None and is_new:
                model.graph.initializer.append(tensor_proto(tensor, name))
            elif value is not None and is_new and own not in node.outputs:
                model.graph.input.add(name=name, type=type_proto(tensor, with_shape=False))
                inputs[name], types[name] = value, tensor.type
            elif value is not None and is_new and value in wanted:
                model.graph.output.add(name=name)
                outputs[name], types[name] = value, tensor.type
        model.graph.node.append(with_weights_inside(node.proto, node.file.node_tensors))
        structure.rename(model.graph.node[-1], renamed)
        model.graph.node[-1].name = f"{node.proto.name}#{len(model.graph.node)}"
    first = model.graph.node[0]
    appends = len(nodes) == 1 and first.op_type == "SequenceInsert" and not any(first.input[2:]) and len(inputs) == 2
    guard_divisions(model)
    return HostStep(model.SerializeToString(), inputs, outputs, types, tuple(first.input[:2]) if appends else ())
