"""What patterns walk a graph with."""

import math
from collections import Counter
from collections.abc import Iterator

from ....ir.graph import Graph, Node, Value
from ....ops import MLOperand
from ...rewriter import Rewriter
from ...target import Target


class Matcher:
    """A pattern takes one of these and its last node. It builds the replacement with `b`, or returns None."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.b = Rewriter()
        self.target = target
        self._last: Node
        self.producers = {value: node for node in graph.nodes for value in node.outputs}
        self.readers = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])

    def start(self, node: Node) -> None:
        self.b = Rewriter()
        self.b.origin, self._last = node.origin, node

    def absorb(self) -> list[Node]:
        """Count the replacement in, and return the nodes that it has made needless."""
        self.readers.update(value for node in self.b.nodes for value in node.inputs)
        gone = [self._last]
        for node in gone:
            for value in node.inputs:
                self.readers[value] -= 1
                if not self.readers[value] and (source := self.producers.get(value)) and self.is_absorbed(source):
                    gone.append(source)
        return gone

    def is_absorbed(self, node: Node) -> bool:
        return not any(self.readers[value] for value in node.outputs)

    def made_by(self, value: Value, *ops: str) -> Node | None:
        node = self.producers.get(value)
        return node if node is not None and node.op in ops else None

    def made_only_for_this_by(self, value: Value, *ops: str) -> Node | None:
        """For a costly node, which must not be computed twice."""
        return self.made_by(value, *ops) if self.readers[value] == 1 else None

    def operand(self, value: Value) -> MLOperand:
        return self.b.operand(value)

    def has_kernel(self, op: str) -> bool:
        return op in self.target.kernels


def beside(node: Node | None, number: float) -> Value | None:
    """The other operand of a binary node, if the second is `number`, or either is where order does not matter."""
    for other, constant in orders(node):
        found = scalar(constant, other)
        if found is not None and math.isclose(found, number, rel_tol=1e-3 if other.data_type == "float16" else 1e-6):
            return other
    return None


def orders(node: Node | None) -> Iterator[tuple[Value, Value]]:
    if node is not None:
        yield node.inputs[0], node.inputs[1]
        if node.op in ("add", "mul"):
            yield node.inputs[1], node.inputs[0]


def scalar(constant: Value, other: Value) -> float | None:
    """The value of a one-element constant that broadcasts to `other` and leaves its shape as it is."""
    if constant.weight is None or any(size != 1 for size in constant.shape) or constant.rank > other.rank:
        return None
    return float(constant.weight.array().item())
