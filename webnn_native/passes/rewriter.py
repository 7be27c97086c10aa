"""The builder that passes make new nodes with, and the one loop that replaces nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ..ir.graph import Graph, Node, Origin, Value
from ..ops import MLOperand
from ..ops.ir_builder import IRBuilder

Results: TypeAlias = MLOperand | Sequence[MLOperand]
# Makes the equivalent of a node from other nodes, or returns None if it does not apply to that one.
Rewrite: TypeAlias = Callable[["Rewriter", Node], Results | None]


class Rewriter(IRBuilder):
    """Credits every node that it makes to `origin`, the user's operator that is being rewritten."""

    origin: Origin
    layout = "nchw"  # The one that the backend's image kernels take.

    def rewrite(self, graph: Graph, visit: Callable[[Node], Results | Sequence[Value] | None]) -> Graph:
        """Hand `visit` each node in order, with its inputs already replaced.

        It returns what stands for the node's outputs from then on, or None to keep the node.
        """
        replacements: dict[Value, Value] = {}
        for original in graph.nodes:
            node = original.with_inputs(tuple([replacements.get(value, value) for value in original.inputs]))
            self.origin = node.origin
            if (results := visit(node)) is None:
                self.keep(node)
                continue
            listed: Sequence[MLOperand | Value] = [results] if isinstance(results, MLOperand) else results
            for value, result in zip(node.outputs, listed):
                replacements[value] = result._value if isinstance(result, MLOperand) else result
        return self.finish({name: replacements.get(v, v) for name, v in graph.outputs.items()}, graph.inputs)

    def arguments(self, node: Node) -> dict[str, Any]:
        return node.arguments(self.operand)

    def call(self, op: str, **arguments: Any) -> list[MLOperand]:
        """Any builder method by name, with its results as a list."""
        return as_list(getattr(self, op)(**arguments, label=self.origin.label))

    def cast_back(self, result: MLOperand, data_type: str, uncast: dict[Value, MLOperand]) -> MLOperand:
        """`result` in the type that the graph had. `uncast` learns what it was cast from, for later readers."""
        if result.data_type == data_type:
            return result
        restored = self.cast(result, data_type)
        uncast[restored._value] = result
        return restored

    def accept(self, node: Node) -> Sequence[Value]:
        """Take a node that an operator's method has made, and return the values that stand for its outputs."""
        return self.keep(node)

    def _add(self, node: Node) -> Sequence[Value]:
        return self.accept(replace(node, origin=self.origin))


def as_list(results: Results) -> list[MLOperand]:
    return [results] if isinstance(results, MLOperand) else list(results)
