"""Finds the operators of an ONNX model whose precision can be lowered."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from ..importers.onnx.editable import EditableModel
from ..importers.onnx.structure import domain_of, names_read, subgraphs
from ..importers.onnx.tensors import type_name
from ..ir.data_types import FLOATS
from ..ir.weights import Derived, Weight, depth_of
from ..passes.analysis.constants import MAX_CHAIN

# With fixed scales, the result of each of these has the scale of its operands.
KEEPING_SCALE = frozenset({
    "AveragePool", "Concat", "Flatten", "Identity", "MaxPool", "Pad", "Relu", "Reshape", "Resize", "Slice", "Squeeze",
    "Transpose", "Unsqueeze",
})  # fmt: skip
_ARITHMETIC = frozenset({"Add", "Mul", "Sub"})
_RESCALING = frozenset(
    {"GlobalAveragePool", "HardSigmoid", "HardSwish", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax", "Tanh"}
)
_LEAST_TABLE_ELEMENTS, _LEAST_TABLE_WIDTH = 1 << 16, 64


class Kind(Enum):
    MATMUL = "a matmul with constant weights"
    CONVOLUTION = "a convolution with constant weights"
    TABLE = "a lookup in a table of embeddings"
    OTHER_MATMUL = "a matmul that only a narrower float can speed up, such as those of attention"
    NESTED = "a matmul in a branch or a loop, where no example can watch it, so that the backend rounds it"
    BETWEEN = "an operator that stays in int8 between two that have fixed scales"


@dataclass(frozen=True, eq=False)
class Operator:
    """A node, with those after it that a kernel does in the same step."""

    kind: Kind
    node: onnx.NodeProto
    operands: Sequence[str]  # The inputs that hold floats, but for `weight` and `bias`.
    weight: Weight | None = None
    output_axis: int = 0  # Of `weight`.
    bias: Weight | None = None
    bias_node: onnx.NodeProto | None = None  # The Add after a MatMul.
    activation: onnx.NodeProto | None = None  # A Relu, or a Clip from 0, which is all that reads the result.

    @property
    def label(self) -> str:
        return str(self.node.name or self.node.output[0])

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [node for node in (self.node, self.bias_node, self.activation) if node is not None]

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])

    @property
    def stored(self) -> Weight:
        assert self.weight is not None
        return self.weight

    def rows(self) -> Any:
        """The weights as float32, with the output channels first."""
        return np.moveaxis(self.stored.array(), self.output_axis, 0).astype(np.float32, copy=False)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def prepared(model: EditableModel) -> EditableModel:
    """The same model, with its functions inlined, a name of its own for each node, and batch norms folded."""
    whole = model.with_header(lambda header: header.graph.node.extend(model.nodes)).header
    whole = inliner.inline_local_functions(whole) if whole.functions else whole
    nodes, taken = list(whole.graph.node), set()
    for index, node in enumerate(nodes):
        label = node.name or next(iter(node.output), "")
        node.name = f"{label}#{index}" if label in taken else label
        taken.add(node.name)
    model = replace(model, header=whole, nodes=nodes)
    return _with_batch_norms_folded(Structure(model.with_header(lambda header: header.graph.ClearField("node"))))


def _with_batch_norms_folded(structure: "Structure") -> EditableModel:
    """Into the convolution before each, since no integer kernel has one."""
    model = structure.model
    nodes, weights = {node.name: node for node in model.nodes}, dict(model.weights)
    for conv in (operator for operator in structure.operators if operator.kind is Kind.CONVOLUTION):
        norm = structure.only_reader(conv.node.output[0], "BatchNormalization")
        found = [structure.constants.get(name) for name in norm.input[1:]] if norm else [None]
        if norm is None or any(norm.output[1:]) or conv.stored.data_type != "float32" or None in found:
            continue
        scale, bias, mean, variance = (weight.array().astype(np.float32) for weight in filter(None, found))
        factors = scale / np.sqrt(variance + np.float32(attribute(norm, "epsilon", 1e-5)))
        names = [f"{norm.output[0]}/folded {part}" for part in ("weights", "bias")]
        weights[names[0]] = Weight.copying((conv.rows().T * factors).T, "float32")
        weights[names[1]] = Weight.copying(bias + ((conv.bias.array() if conv.bias else 0) - mean) * factors, "float32")
        nodes[conv.label] = helper.make_node("Conv", [conv.operands[0], *names], norm.output[:1], conv.label)
        nodes[conv.label].attribute.extend(conv.node.attribute)
        del nodes[norm.name]
    return replace(model, nodes=list(nodes.values()), weights=weights).pruned()


def _nested_matmuls(nodes: Sequence[onnx.NodeProto]) -> Iterator[Operator]:
    for graph in (graph for node in nodes for graph in subgraphs(node)):
        for node in graph.node:
            if node.op_type in ("Conv", "Gemm", "MatMul"):
                yield Operator(Kind.NESTED, node, ())
        yield from _nested_matmuls(graph.node)


class Structure:
    """Who makes and who reads each value of a model, its constants, and its `operators` in the order that they run."""

    def __init__(self, model: EditableModel) -> None:
        self.model = model
        self.makers = {name: node for node in model.nodes for name in node.output}
        self.constants = {name: weight for name, weight in model.weights.items() if name not in model.overridden}
        self._readers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for info in model.header.graph.output:
            self._readers[info.name].append(None)
        for node in model.nodes:
            for name in names_read(node):
                self._readers[name].append(node)
            if not domain_of(node.domain) and (constant := self._constant_from(node)) is not None:
                self.constants[node.output[0]] = constant
        self.operators = [*self._find_operators(), *_nested_matmuls(model.nodes)]

    def readers(self, name: str) -> list[onnx.NodeProto | None]:
        """None stands for an output of the model."""
        return self._readers[name]

    def clip_bounds(self, node: onnx.NodeProto) -> tuple[float, float]:
        """Those of a Relu or a Clip. One that is not a constant is NaN."""

        def bound(index: int, name: str, default: float) -> float:
            if not any(node.input[index : index + 1]):
                return float(attribute(node, name, default))
            found = self.constants.get(node.input[index])
            return math.nan if found is None else float(found.array().item())

        return (0.0, math.inf) if node.op_type == "Relu" else (bound(1, "min", -math.inf), bound(2, "max", math.inf))

    def _constant_from(self, node: onnx.NodeProto) -> Weight | None:
        if node.op_type == "Constant":
            value = attribute(node, "value")
            is_float = value is not None and type_name(value.data_type) in FLOATS and 0 not in value.dims
            return Weight.copying(numpy_helper.to_array(value), type_name(value.data_type)) if is_float else None
        source = self.constants.get(node.input[0]) if node.input else None
        if source is None or source.data_type not in FLOATS or depth_of(source) >= MAX_CHAIN:
            return None
        if node.op_type == "Transpose":
            order = attribute(node, "perm", list(range(len(source.shape)))[::-1])
            shape = tuple(source.shape[axis] for axis in order)
            return Derived(
                lambda array: array.transpose(order), f"transposed {order}", [source], shape, source.data_type
            )
        if node.op_type == "Cast" and (to := type_name(attribute(node, "to"))) in FLOATS:
            return Derived(lambda array: array.astype(to), f"cast to {to}", [source], source.shape, to)
        return source if node.op_type == "Identity" else None

    def _find_operators(self) -> Iterator[Operator]:
        standard = [node for node in self.model.nodes if not domain_of(node.domain)]
        weighted = {node.name: found for node in standard if (found := self._weighted(node))}
        absorbed: set[str] = set()
        # The values that are in int8 if every operator so far has fixed scales.
        reached = {info.name for info in self.model.header.graph.input if info.type.tensor_type.elem_type == 1}
        reached.update(name for found in weighted.values() for name in found.operands)
        for node in standard:
            found = None if node.name in absorbed else weighted.get(node.name) or self._unweighted(node, reached)
            if found is not None:
                if found.kind is not Kind.OTHER_MATMUL and found.kind is not Kind.TABLE:
                    found = self._with_activation(found)
                    reached.add(found.output)
                absorbed.update(part.name for part in found.nodes)
                yield found

    def _weighted(self, node: onnx.NodeProto) -> Operator | None:
        if node.op_type not in ("Conv", "Gather", "Gemm", "MatMul"):
            return None
        first, second, bias = (self.constants.get(name) for name in [*node.input, ""][:3])
        if node.op_type == "Gather":
            is_table = (
                first is not None and second is None and len(first.shape) == 2 and attribute(node, "axis", 0) == 0
            )
            if first is None or not is_table or first.data_type not in FLOATS:
                return None
            is_large = first.shape[1] >= _LEAST_TABLE_WIDTH and math.prod(first.shape) >= _LEAST_TABLE_ELEMENTS
            return Operator(Kind.TABLE, node, (), first) if is_large else None
        if first is not None or second is None or second.data_type not in FLOATS or (any(node.input[2:]) and not bias):
            return None
        if node.op_type == "Conv":
            return Operator(Kind.CONVOLUTION, node, node.input[:1], second, 0, bias)
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1 and not attribute(node, "transA")
        if len(second.shape) != 2 or not is_plain:
            return None
        axis, after = 0 if attribute(node, "transB") else 1, self.only_reader(node.output[0], "Add")
        found = Operator(Kind.MATMUL, node, node.input[:1], second, axis, bias)
        if node.op_type == "Gemm":
            return found if bias is None or bias.shape in ((second.shape[axis],), (1, second.shape[axis])) else None
        addends = [self.constants.get(name) for name in after.input] if after else []
        bias = next((addend for addend in addends if addend and addend.shape == second.shape[1:]), None)
        return replace(found, bias=bias, bias_node=after) if bias else found

    def _unweighted(self, node: onnx.NodeProto, reached: set[str]) -> Operator | None:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            return Operator(Kind.OTHER_MATMUL, node, node.input[:2])
        if node.op_type not in KEEPING_SCALE | _ARITHMETIC | _RESCALING or len(node.output) > 1:
            return None
        operands = node.input if node.op_type in _ARITHMETIC | {"Concat"} else node.input[:1]
        varying = [name for name in operands if name not in self.constants]
        return Operator(Kind.BETWEEN, node, operands) if varying and reached.issuperset(varying) else None

    def _with_activation(self, operator: Operator) -> Operator:
        after = self.only_reader(operator.output, "Clip", "Relu")
        if after is None or operator.node.op_type in KEEPING_SCALE or self.clip_bounds(after)[0] != 0:
            return operator
        return replace(operator, activation=after) if after.input[0] == operator.output else operator

    def only_reader(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        first, *others = self._readers[name] or [None]
        return first if first and not others and first.op_type in op_types and not domain_of(first.domain) else None
