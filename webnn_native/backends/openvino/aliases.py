"""Where OpenVINO must copy a value, and not compute it in another's memory.

It reads a channels-last image in place, with no transpose. If that image is also concatenated or reshaped, it
may be computed in that result's memory, while the convolution goes on reading the memory that it had before.
"""

from collections import Counter

from ...ir.graph import Graph, Node, Value
from ...passes.legalize.ranks import ELEMENTWISE

_ON_IMAGES = ("average_pool2d", "conv2d", "conv_transpose2d", "instance_normalization", "max_pool2d", "resample2d")
_KEEPING_THE_LAYOUT = ELEMENTWISE | {"batch_normalization", "dequantize_linear", "quantize_linear", "pad", "reshape"}


def needed_copies(graph: Graph) -> dict[Node, set[Value]]:
    """The operands that each node must be given a copy of."""
    if not _reads_transposed_images(graph):
        return {}
    first_views: dict[Value, Node] = {}
    for node in filter(_is_view, graph.nodes):
        first_views[node.outputs[0]] = first_views.get(node.inputs[0], node)

    def base(value: Value) -> Value:
        return first_views[value].inputs[0] if value in first_views else value

    readers = Counter(value for node in graph.nodes for value in node.inputs)
    transposed = {base(node.inputs[0]) for node in graph.nodes if node.op == "transpose"}
    copies = {
        node: {value for value in node.inputs if readers[value] > 1 and base(value) in transposed}
        for node in graph.nodes
        if _is_view(node) or _joins_in_place(node)
    }
    # Every view that is an output counts, since OpenVINO finds for itself that two values differ only in shape.
    return copies | {first_views[value]: {base(value)} for value in graph.outputs.values() if value in first_views}


def _reads_transposed_images(graph: Graph) -> bool:
    transposed: set[Value] = set()
    for node in graph.nodes:
        if node.op in _ON_IMAGES and node.inputs[0] in transposed:
            return True
        if node.op == "transpose" or (node.op in _KEEPING_THE_LAYOUT and not transposed.isdisjoint(node.inputs)):
            transposed.update(node.outputs)
    return False


def _is_view(node: Node) -> bool:
    if node.op != "transpose":
        return node.op in ("identity", "reshape")
    moved = [axis for axis in node.options["permutation"] if node.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


def _joins_in_place(node: Node) -> bool:
    return node.op == "concat" and all(size == 1 for size in node.outputs[0].shape[: node.options["axis"]])
