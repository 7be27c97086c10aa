"""Saves a recipe into the ONNX model that it was made for, whose other nodes stay as they were written."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner

from ..importers.onnx.editable import EditableModel
from ..importers.onnx.structure import all_graphs, domain_of, names_captured, opsets_of, qualified, subgraphs
from ..importers.onnx.tensors import element_type
from ..ir.graph import Node
from ..ir.weights import Weight
from ..passes.optimize.precision.halving import halved
from ..passes.optimize.precision.integers import INT4_BLOCK, INT8_ACTIVATIONS, IntegerWeights
from .operators import Limits
from .recipe import ROUNDED, QuantizationParameters, Recipe, Treatment
from .rewriting import Writer

_MICROSOFT = "com.microsoft"
_AXES_AS_INPUT_OPSET = 18
_PER_AXIS_OPSET = 13  # Before it, only ONNX Runtime's own DequantizeLinear has a scale for each channel.
# The nodes that are one operator of ours, with the same inputs in the same places.
_SAME_OPERATOR = {
    "Add": "add", "AveragePool": "average_pool2d", "BatchNormalization": "batch_normalization", "Clip": "clamp",
    "Concat": "concat", "Conv": "conv2d", "Gather": "gather", "Gemm": "gemm", "GlobalAveragePool": "average_pool2d",
    "HardSigmoid": "hard_sigmoid", "HardSwish": "hard_swish", "LayerNormalization": "layer_normalization",
    "LeakyRelu": "leaky_relu", "MatMul": "matmul", "MaxPool": "max_pool2d", "Mul": "mul", "Pad": "pad",
    "ReduceMean": "reduce_mean", "Relu": "relu", "Resize": "resample2d", "Sigmoid": "sigmoid", "Slice": "slice",
    "Softmax": "softmax", "Sub": "sub", "Tanh": "tanh",
}  # fmt: skip
_ENDING_IN_THEIR_SCALE = ("RMSNormalization", "SimplifiedLayerNormalization")
# ONNX Runtime drops these, or moves a DequantizeLinear past them.
_SEEN_THROUGH = ("Cast", "Dropout", "Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def with_unique_labels(model: EditableModel) -> EditableModel:
    """The same model, with its functions inlined and a name of its own for each node of the main graph."""
    whole = model.with_header(lambda header: header.graph.node.extend(model.nodes)).header
    whole = inliner.inline_local_functions(whole) if whole.functions else whole
    nodes = list(whole.graph.node)
    taken = set(map(_label, _nested(nodes)))
    for index, node in enumerate(nodes):
        node.name = f"{_label(node)}#{index}" if _label(node) in taken else _label(node)
        taken.add(node.name)
    return replace(model, header=whole, nodes=nodes).with_header(lambda header: header.graph.ClearField("node"))


def limits_of(model: EditableModel, translated: Sequence[Node]) -> Limits:
    types = {node.name: qualified(node) for node in model.nodes}
    working = Counter(node.origin.label for node in translated if node.op not in ("identity", "reshape"))

    def has_a_place(node: Node) -> bool:
        op_type = types.get(node.origin.label, "")
        if op_type in _ENDING_IN_THEIR_SCALE:
            return node.op == "mul"
        return _SAME_OPERATOR.get(op_type) == node.op and working[node.origin.label] == 1

    captured = set[str]().union(*(names_captured(graph) for node in model.nodes for graph in subgraphs(node)))
    return Limits(
        has_a_place,
        [_label(node) for node in _nested(model.nodes) if node.op_type in ("Conv", "Gemm", "MatMul")],
        {node.name for node in model.nodes if not captured.isdisjoint(node.output)},
    )


def with_recipe(model: EditableModel, recipe: Recipe) -> EditableModel:
    w, treatments = _FileWriter(model), {key.label: (key.op, t) for key, t in recipe.treatments.items()}
    for node in model.nodes:
        if node.name in treatments:
            w.write(node, *treatments[node.name])
        else:
            w.nodes.append(node)
    model = replace(model, nodes=w.nodes, weights=w.weights).pruned()
    if _MICROSOFT in opsets_of(model.header) or not any(node.domain == _MICROSOFT for node in w.nodes):
        return model
    return model.with_header(lambda header: header.opset_import.add(domain=_MICROSOFT, version=1))


def with_halved_scales(model: EditableModel) -> EditableModel:
    """Those of 4-bit blocks, where float16 holds them exactly. In float32 they are a fifth of the weights' bytes."""
    casts, weights = [], dict(model.weights)
    declared = {info.name for info in model.header.graph.input}
    for name in dict.fromkeys(node.input[2] for node in model.nodes if node.op_type == "MatMulNBits"):
        own = None if name in declared else weights.get(name)
        if own and (half := halved(own)) and np.array_equal(half.array(), own.array()):
            del weights[name]
            weights[f"{name}/halved"] = half
            casts.append(helper.make_node("Cast", [f"{name}/halved"], [name], to=onnx.TensorProto.FLOAT))
    return replace(model, nodes=[*casts, *model.nodes], weights=weights)


def with_float_weights_fenced(model: EditableModel) -> EditableModel:
    """ONNX Runtime rounds the float weights of a node between quantised values. A `Sum` of one input hides that."""
    nodes, dequantized = [], set()
    for node in model.nodes:
        is_product = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and not domain_of(node.domain)
        if is_product and node.input[0] in dequantized and node.input[1] not in dequantized:
            fenced = f"{node.output[0]}/fenced"
            nodes.append(helper.make_node("Sum", node.input[:1], [fenced], fenced))
            node = deepcopy(node)
            node.input[0] = fenced
        elif node.op_type == "DequantizeLinear" or (node.op_type in _SEEN_THROUGH and node.input[0] in dequantized):
            dequantized.add(node.output[0])
        nodes.append(node)
    return replace(model, nodes=nodes)


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _nested(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    return (inner for node in nodes for top in subgraphs(node) for graph in all_graphs(top) for inner in graph.node)


class _FileWriter(Writer[str]):
    _node: onnx.NodeProto

    def __init__(self, model: EditableModel) -> None:
        super().__init__()
        self.nodes: list[onnx.NodeProto] = []
        self.weights = dict(model.weights)
        self._names: dict[Weight, str] = {}
        self._taken = {name for node in (*model.nodes, *_nested(model.nodes)) for name in (node.name, *node.output)}
        self._taken.update(model.weights, (info.name for info in model.header.graph.input))
        self._count = 0
        self._opset = next((entry.version for entry in model.header.opset_import if not domain_of(entry.domain)), 0)

    def write(self, node: onnx.NodeProto, op: str, t: Treatment) -> None:
        self._node, start = node, len(self.nodes)
        y = self.treat(t, op, node.input)
        if len(self.nodes) > start and t.passes_on is None:
            self.nodes[-1].output[0] = node.output[0]
        else:
            self.nodes.append(helper.make_node("Identity", [y], node.output[:1], node.name))
        self.is_same(node.output[0], y)

    def again(self, inputs: Mapping[int, str], has_new_weights: bool) -> str:
        copy = deepcopy(self._node)
        copy.input[:], copy.output[0] = inputs.values(), self._new_name()
        if has_new_weights and copy.op_type == "Gemm":  # It was plain but for this, or it would have no treatment.
            copy.ClearField("attribute")
            copy.attribute.append(helper.make_attribute("transB", 1))
        self.nodes.append(copy)
        return str(copy.output[0])

    def identity(self, x: str) -> Hashable:
        return x

    def constant(self, weight: Weight) -> str:
        if weight not in self._names:
            self._names[weight] = self._new_name()
            self.weights[self._names[weight]] = weight
        return self._names[weight]

    def filter(self, rows: Weight, t: Treatment) -> Weight:
        return rows.reshaped((*rows.shape[:2], rows.shape[3])) if t.is_one_row_high else rows

    def binary(self, op: str, left: str, right: str) -> str:
        return self._op(op.capitalize(), left, right)

    def cast(self, x: str, own: str, wanted: str) -> str:
        return x if own == wanted else self._op("Cast", x, to=element_type(wanted))

    def transposed(self, matrix: str) -> str:
        return self._op("Transpose", matrix, perm=[1, 0])

    def mean(self, x: str, axes: Sequence[int]) -> str:
        if self._opset < _AXES_AS_INPUT_OPSET:
            return self._op("ReduceMean", x, name=self._node.name, axes=axes)
        return self._op("ReduceMean", x, self.array(np.array(axes, np.int64)), name=self._node.name)

    def round_to(self, x: str, grid: QuantizationParameters) -> str:
        parameters = self.array(np.array(grid.scale, np.float32)), self.array(np.array(grid.zero_point, np.uint8))
        steps = self._quantization("QuantizeLinear", x, *parameters)
        self.nodes[-1].name += ROUNDED
        return self._quantization("DequantizeLinear", steps, *parameters)

    def dequantized(self, integers: Weight, scales: Weight, axis: int) -> str:
        shape = (integers.shape[axis],)
        zeros = self.array(np.full(shape, 128 * (integers.data_type == "uint8"), integers.data_type))
        factors = self.constant(scales.reshaped(shape))
        return self._quantization("DequantizeLinear", self.constant(integers), factors, zeros, axis=axis)

    def look_up(self, table: IntegerWeights, indices: str) -> str:
        rows = self._op("Gather", self.constant(table.integers), indices, name=self._node.name)
        return self._op(
            "Mul", self.cast(rows, "int8", "float32"), self._op("Gather", self.constant(table.scales), indices)
        )

    def packed_matmul(self, x: str, weights: IntegerWeights) -> str:
        columns, blocks = weights.scales.shape
        sizes = {"K": blocks * INT4_BLOCK, "N": columns, "bits": 4, "block_size": INT4_BLOCK}
        operands = x, *map(self.constant, weights)
        return self._op(
            "MatMulNBits", *operands, name=self._node.name, domain=_MICROSOFT, accuracy_level=INT8_ACTIVATIONS, **sizes
        )

    def _quantization(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        is_standard = self._opset >= (_PER_AXIS_OPSET if attributes else 10)
        return self._op(op_type, *inputs, domain="" if is_standard else _MICROSOFT, **attributes)

    def _op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self._new_name()
        self.nodes.append(helper.make_node(op_type, inputs, [output], **{"name": output} | attributes))
        return output

    def _new_name(self) -> str:
        self._count += 1
        while (name := f"optimized/{self._count}") in self._taken:
            self._count += 1
        return name
