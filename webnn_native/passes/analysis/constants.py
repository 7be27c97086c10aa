"""The values of constants that are too large to fold, as weights that are computed when they are read."""

from collections.abc import Sequence

from ... import kernels
from ...ir.data_types import FLOATS
from ...ir.graph import Graph, Node, Value
from ...ir.weights import Derived, Weight, depth_of

MAX_CHAIN = 8  # Reading a derived weight runs its whole chain again, by recursion.

_REARRANGING = frozenset({"concat", "identity", "reshape", "reverse", "slice", "split", "transpose"})


def only_rearranges(node: Node) -> bool:
    return node.op in _REARRANGING or (
        node.op == "cast" and node.data_type in FLOATS and node.outputs[0].data_type in FLOATS
    )


def derived_results(node: Node, weights: Sequence[Weight | None]) -> list[Derived] | None:
    """The node's results, given a weight for each of its inputs."""
    sources = [weight for weight in weights if weight is not None and depth_of(weight) < MAX_CHAIN]
    if len(sources) < len(weights) or node.dimension_names():
        return None

    def derived(index: int, result: Value) -> Derived:
        how = repr((node.op, node.options, index))
        return Derived(
            lambda *arrays: kernels.evaluate(node, arrays)[index], how, sources, result.sizes, result.data_type
        )

    return [derived(index, result) for index, result in enumerate(node.outputs)]


class Constants:
    """The constants of a graph, with those that are rearranged or dequantised from others."""

    def __init__(self, graph: Graph) -> None:
        self._derived: dict[Value, Weight] = {}
        self._transposed: dict[Value, Weight] = {}
        for node in graph.nodes:
            if only_rearranges(node) or node.op == "dequantize_linear":
                weights = [self.weight(value) for value in node.inputs]
                self._derived.update(zip(node.outputs, derived_results(node, weights) or ()))
                if node.op == "transpose" and node.options["permutation"] == (1, 0) and weights[0] is not None:
                    self._transposed[node.outputs[0]] = weights[0]

    def weight(self, value: Value) -> Weight | None:
        return value.weight or self._derived.get(value)

    def transposed(self, matrix: Value) -> Weight | None:
        """The transpose of a constant matrix. For tied embeddings that is the very weight that the gather reads."""
        if matrix not in self._transposed and (weight := self.weight(matrix)) is not None:
            self._transposed[matrix] = transpose_of(weight)
        return self._transposed.get(matrix)


def transpose_of(matrix: Weight) -> Weight:
    if isinstance(matrix, Derived) and matrix.how == "transposed":
        return matrix.sources[0]
    return Derived(lambda array: array.T, "transposed", [matrix], matrix.shape[::-1], matrix.data_type)
