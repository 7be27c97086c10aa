"""An ONNX model for ONNX Runtime to run whole, with its own nodes, branches and loops."""

import onnx
from onnx import TensorProto

from ...ir.weights import Weight
from ..plan import AsWritten, Outline
from .appending_loops import stack_what_loops_append
from .divisions import guard_divisions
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
    guard_divisions(model)
    forms = [model.SerializeToString()]
    if stack_what_loops_append(model):
        forms.insert(0, model.SerializeToString())
    return AsWritten(forms, lent, has_loops="Loop" in operators)


def _is_dilated_pool(node: onnx.NodeProto) -> bool:
    """ONNX Runtime fails ONNX's node tests of these."""
    return node.op_type.endswith("Pool") and any(a.name == "dilations" and set(a.ints) - {1} for a in node.attribute)
