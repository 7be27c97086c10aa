"""An ONNX model for ONNX Runtime to run whole, with its own nodes, branches and loops."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ...ir.weights import Weight
from ..plan import AsWritten, Outline
from .appending_loops import stack_what_loops_append
from .editable import EditableModel
from .source import OnnxSource
from .structure import all_graphs

# ONNX Runtime's one kernel for each of these is faster than several of WebNN's operators: some, a hundred times.
_EMULATED = frozenset({
    "Acos", "Asin", "Atan", "AveragePool", "ConvInteger", "DepthToSpace", "GRU", "GridSample", "Hardmax", "LRN", "LSTM",
    "LogSoftmax", "MaxPool", "Mod", "QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax", "RNN", "Resize",
    "ReverseSequence", "Shrink", "SpaceToDepth", "ThresholdedRelu", "Upsample",
})  # fmt: skip
# The translation of these is closer to the exact result, as ONNX's node tests demand, and is faster too.
_TRANSLATED_BETTER = frozenset({"DFT", "STFT"})
# The place of the weights among the inputs. ONNX Runtime guards only constant ones against saturation.
_INTEGER_WEIGHTS = {
    "ConvInteger": 1,
    "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1,
    "QLinearConv": 3,
    "QLinearMatMul": 3,
}


def as_written(source: OnnxSource, translation: Outline) -> AsWritten | None:
    """None if the translation is the better way to run it."""
    graphs = list(all_graphs(source.file.skeleton.graph))
    nodes = [node for graph in graphs for node in graph.node]
    nodes += (node for function in source.file.functions.values() for node in function.node)
    operators = {node.op_type for node in nodes}
    constants = {tensor.name for graph in graphs for tensor in graph.initializer} - source.inputs.keys()
    weights_read = {
        name for n in nodes if n.op_type in _INTEGER_WEIGHTS for name in n.input[_INTEGER_WEIGHTS[n.op_type] :][:1]
    }
    expanded = set(translation.expanded)
    is_emulated = any(n.op_type in _EMULATED and (n.name or n.output[0]) in expanded for n in nodes)
    is_slower = is_emulated or not translation.is_general
    gains = translation.has_overhead or (is_slower and not operators & _TRANSLATED_BETTER)
    if not gains or not weights_read <= constants or any(map(_is_dilated_pool, nodes)):
        return None
    lent: dict[str, Weight] = {}

    def lend(tensor: TensorProto, weight: Weight) -> None:
        tensor.data_location = tensor.EXTERNAL
        lent[tensor.external_data.add(key="location", value=f"weight{len(lent)}").value] = weight

    editable = EditableModel.of(source, dict.fromkeys(source.file.outputs))
    model = onnx.ModelProto.FromString(
        editable.without_inputs({*source.file.defaults} - {*source.inputs}).serialized(lend)
    )
    _guard_divisions(model)
    forms = [model.SerializeToString()]
    if stack_what_loops_append(model):
        forms.insert(0, model.SerializeToString())
    return AsWritten(forms, lent, has_loops="Loop" in operators)


def _is_dilated_pool(node: onnx.NodeProto) -> bool:
    """ONNX Runtime fails ONNX's node tests of these."""
    return node.op_type.endswith("Pool") and any(a.name == "dilations" and set(a.ints) - {1} for a in node.attribute)


def _guard_divisions(model: onnx.ModelProto) -> None:
    """The least integer divided by -1 would kill the process, so both operands change their signs first."""
    graphs = list(all_graphs(model.graph))
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for graph in graphs for n in graph.node if n.op_type == "Constant"}

    def may_overflow(node: onnx.NodeProto) -> bool:
        if node.op_type not in ("Div", "Mod") or node.domain:
            return False
        if (divisor := constants.get(node.input[1])) is None:
            return True
        is_readable = divisor.data_type and divisor.data_location != TensorProto.EXTERNAL
        return not is_readable or bool((numpy_helper.to_array(divisor) == -1).any())

    if not any(may_overflow(node) for graph in graphs for node in graph.node):
        return
    types = {
        info.name: info.type.tensor_type.elem_type
        for graph in all_graphs(onnx.shape_inference.infer_shapes(model).graph)
        for info in (*graph.input, *graph.value_info, *graph.output)
    } | {name: tensor.data_type for name, tensor in constants.items()}
    for graph in graphs:
        for index, node in reversed(list(enumerate(graph.node))):
            found = {types.get(name) for name in node.input} & {TensorProto.INT32, TensorProto.INT64}
            for step in reversed(list(_with_safe_signs(node, found.pop()))) if found and may_overflow(node) else ():
                graph.node.insert(index, step)


def _with_safe_signs(node: onnx.NodeProto, type: int | None) -> Iterator[onnx.NodeProto]:
    """The nodes to go before a division, which is changed to read them."""
    assert type is not None
    minus_one, is_minus_one, one_there, two_there, sign, dividend, divisor, one = (
        f"{node.output[0]}/guard {number}" for number in range(8)
    )
    for name, number in ((minus_one, -1), (one, 1)):
        value = numpy_helper.from_array(np.array(number, helper.tensor_dtype_to_np_dtype(type)))
        yield helper.make_node("Constant", [], [name], value=value)
    yield helper.make_node("Equal", [node.input[1], minus_one], [is_minus_one])
    yield helper.make_node("Cast", [is_minus_one], [one_there], to=type)
    yield helper.make_node("Add", [one_there, one_there], [two_there])
    yield helper.make_node("Sub", [one, two_there], [sign])
    yield helper.make_node("Mul", [node.input[0], sign], [dividend])
    yield helper.make_node("Mul", [node.input[1], sign], [divisor])
    node.input[:] = dividend, divisor
