"""The builder that a source adds its operators to."""

from ..ir.conditions import Condition
from ..ir.graph import Node, Origin
from ..ops.ir_builder import IRBuilder


class ImportBuilder(IRBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.checked: set[Node] = set()

    def check_indices(self, start: int) -> None:
        """In the nodes from `start` on, an index that is out of range is an error of the run, and is not clamped."""
        self.checked.update(self.nodes[start:])

    def take_conditions(self, count: int) -> dict[Condition, Origin]:
        """Remove all but the first `count` conditions, and return them."""
        return dict([self._conditions.popitem() for _ in range(len(self._conditions) - count)][::-1])
