"""The builder that passes make new nodes with."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ..ir.graph import Node, Origin, Value
from ..ops import Builder, MLOperand

Results: TypeAlias = MLOperand | Sequence[MLOperand]
# Makes the equivalent of a node from other nodes, or returns None if it does not apply to that one.
Rewrite: TypeAlias = Callable[["Rewriter", Node], Results | None]


class Rewriter(Builder):
    """Credits every node that it makes to `origin`, the user's operator that is being rewritten."""

    origin: Origin
    layout = "nchw"  # The one that the backend's image kernels take.

    def arguments(self, node: Node) -> dict[str, Any]:
        return node.arguments(self._operand)

    def call(self, op: str, **arguments: Any) -> list[MLOperand]:
        """Any builder method by name, with its results as a list."""
        return as_list(getattr(self, op)(**arguments, label=self.origin.label))

    def _add(self, node: Node) -> Sequence[Value]:
        return self._accept(replace(node, origin=self.origin))

    def _accept(self, node: Node) -> Sequence[Value]:
        return super()._add(node)


def as_list(results: Results) -> list[MLOperand]:
    return [results] if isinstance(results, MLOperand) else list(results)
