"""Computes at build what depends only on constants."""

from ... import kernels
from ...ir.data_types import BYTES, NIBBLES
from ...ir.graph import Node, Value
from ...ir.weights import Weight

# A large result would turn mapped or absent data into private memory, so it is left for the runtime to compute.
MAX_FOLDED_BYTES = 1 << 20
MAX_TOTAL_FOLDED_BYTES = 64 << 20
_TRIFLING_BYTES = 1024

# These read no more than they produce, so the size of their input does not matter.
_SELECTING = frozenset({"gather", "gather_elements", "gather_nd", "slice"})


class Folder:
    """Folds nodes until it has created `MAX_TOTAL_FOLDED_BYTES` of constants."""

    def __init__(self) -> None:
        self._budget = MAX_TOTAL_FOLDED_BYTES

    def fold(self, node: Node) -> list[Value] | None:
        """Constants for the node's outputs, or None if it is to stay."""
        weights = [value.weight for value in node.inputs if value.weight is not None]
        if len(weights) < len(node.inputs) or _undoes_quantization(node) or node.dimension_names():
            return None
        if node.op in ("identity", "reshape"):
            return [Value.of(weights[0].reshaped(node.outputs[0].sizes))]
        created = sum(value.nbytes for value in node.outputs)
        read = 0 if node.op in _SELECTING else sum(weight.nbytes for weight in weights)
        # Shape arithmetic has to fold however much came before it, and costs no more than its own node did.
        if max(created, read) > MAX_FOLDED_BYTES or created > max(self._budget, _TRIFLING_BYTES):
            return None
        self._budget -= created
        results = kernels.evaluate(node, [weight.array() for weight in weights])
        return [Value.of(Weight.copying(array, value.data_type)) for array, value in zip(results, node.outputs)]


def _undoes_quantization(node: Node) -> bool:
    """Such a node stays, so that weights stay small and the runtime can pick its integer kernels."""
    if node.op == "cast" and node.data_type in (*BYTES, *NIBBLES):
        return node.inputs[0].nbytes > _TRIFLING_BYTES
    return node.op == "dequantize_linear"
