"""Which operators are computed in float16, when float16 is allowed."""

from ....ir.data_types import BYTES, FLOATS, NIBBLES
from ....ir.graph import Graph, Node, Origin


def computed_in_float16(graph: Graph, keep_widened: bool = False) -> set[Origin]:
    """All but those that hold integers in floats, for which float16 has too few bits.

    The legaliser widens a float16 operator whose sums could overflow. With `keep_widened` it stays float32, which the
    Neural Engine cannot run.
    """
    working = {node.origin for node in graph.nodes if node.op != "cast"}

    def needs_float32(node: Node) -> bool:
        if node.op == "dequantize_linear":  # A bias is worked out as it is written, and its convolution may be halved.
            return node.data_type == "int32" and any(value.weight is None for value in node.inputs)
        if node.op != "cast":
            return node.op == "_matmul_integer"
        from_float, to_float = node.data_type in FLOATS, node.outputs[0].data_type in FLOATS
        if from_float and not to_float:
            return True
        holds_exactly = not keep_widened if from_float else node.data_type in (*BYTES, *NIBBLES)
        return to_float and node.origin in working and not holds_exactly

    kept = {node.origin for node in graph.nodes if needs_float32(node)}
    # A cast from int32 may go straight to float16 only if everything that reads it would halve it anyway.
    read_whole = {*graph.outputs.values(), *(v for node in graph.nodes if node.origin in kept for v in node.inputs)}
    kept |= {
        node.origin
        for node in graph.nodes
        if (node.op, node.data_type) == ("cast", "int32")
        and node.outputs[0].data_type == "float32"
        and node.outputs[0] in read_whole
    }
    return {node.origin for node in graph.nodes} - kept
