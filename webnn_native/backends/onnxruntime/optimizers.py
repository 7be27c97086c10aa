"""Which of ONNX Runtime's own optimisers a session must do without, and why."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...ir import dims
from ...ir.graph import Graph, Node, Value

ALWAYS_DISABLED = [
    "SkipLayerNormFusion",  # The fused kernel is slower than the two that it replaces.
    "DoubleQDQPairsRemover",  # It merges two quantisations into one that rounds differently.
    "QDQPropagationTransformer",  # It adds quantise nodes that the graph lacks, some of a type that does not compile.
    "WeightBiasQuantization",  # It quantises float weights and biases that the user left in float.
    "WhereDummyDq",  # In some releases it crashes on a `where` between a dequantised value and a scalar input.
    "DivMulFusion",  # In (1 / x) * y it loses the axes that the 1 broadcasts to.
    "Pad_Fusion",  # In some releases a pool then ignores the zeros that the pad put in.
]
# On WebGPU and in old releases, the kernel that these make cancels far from 0.
LAYER_NORM_FUSIONS = ["LayerNormFusionL1", "LayerNormFusionL2"]


def harmful_to(graph: Graph, *, is_old_release: bool) -> list[str]:
    disabled = list(ALWAYS_DISABLED)
    batched = [node for node in graph.nodes if node.op in ("cast", "transpose") and node.rank > 2]
    moves_first_axis = any(node.op == "transpose" and node.options["permutation"][0] != 0 for node in batched)
    if moves_first_axis and any(node.op == "cast" for node in batched):
        disabled.append("MatmulTransposeFusion")  # It crashes on such a transpose behind a cast.
    if {node.input("input").shape[2] for node in graph.nodes if node.op == "conv2d"} == {1}:
        # The file's 1-D convolutions get no blocked layout either. Here it would reorder before and after each one.
        disabled.append("NchwcTransformer")
    if any(map(_quantizes_activations_by_axis, graph.nodes)):
        disabled.append("QDQSelectorActionTransformer")  # Its fused kernels take only one scale.
    if _resamples_channels(graph):
        # It would resample before the transpose, on axes that have no kernel.
        disabled.append("TransposeOptimizer_CPUExecutionProvider")
    # These take any power for the square in a variance.
    if is_old_release or _averages_another_power(graph):
        disabled += [*LAYER_NORM_FUSIONS, "SimplifiedLayerNormFusion"]
    if is_old_release:
        disabled.append("ClipQuantRewrite")  # It fails on a clip of an input, or of a value that has other readers.
    return disabled


def _averages_another_power(graph: Graph) -> bool:
    powers = {
        node.outputs[0]
        for node in graph.nodes
        if node.op == "pow" and ((weight := node.inputs[1].weight) is None or (weight.array() != 2).any())
    }
    return any(node.op in ("cast", "reduce_mean") and node.inputs[0] in powers for node in graph.nodes)


def _quantizes_activations_by_axis(node: Node) -> bool:
    return (
        node.op == "quantize_linear" and node.inputs[0].weight is None and dims.product(node.input("scale").shape) != 1
    )


def _resamples_channels(graph: Graph) -> bool:
    """Whether a channels-last image reaches a `resample2d`, which works on the last two axes."""
    channels_last: set[Value] = set()
    for node in graph.nodes:
        if node.op == "transpose":
            channels_last.update(node.outputs if node.options["permutation"] == (0, 2, 3, 1) else ())
        elif not channels_last.isdisjoint(node.inputs):
            if node.op == "resample2d":
                return True
            channels_last.update(value for value in node.outputs if value.rank == 4)
    return False


def harmful_on_directml(nodes: Sequence[Any]) -> Iterator[str]:
    """Those that would break these ONNX nodes there, beyond `harmful_to`."""
    quantized = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    attributes = {(node.op_type, attribute.name) for node in nodes for attribute in node.attribute}
    has_activation = any(node.op_type in ("Clip", "Relu") and node.output[0] in quantized for node in nodes)
    # It would leave that activation behind with no input, and give dilations to a quantised pool, which has none.
    if has_activation or (quantized and ("AveragePool", "dilations") in attributes):
        yield "QDQSelectorActionTransformer"
    if attributes & {("QuantizeLinear", "axis"), ("DequantizeLinear", "axis")}:
        yield "TransposeOptimizer"  # It would move the scales to another axis, and the kernel reads only the last.
