"""How a backend says what its native kernels are right for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ..ir.data_types import Types
from ..ir.dims import NeedsNumber
from ..ir.graph import Node
from ..ops.call import MAX_RANK
from .rewriter import Rewrite


@dataclass(frozen=True)
class Support:
    """The nodes for which a native kernel gives the specification's answer."""

    types: Types
    min_rank: int = 0
    max_rank: int = MAX_RANK
    when: Callable[[Node], bool] | None = None
    # Keeps values that the kernel mishandles away from it; see `guards`.
    guard: Rewrite | None = None

    def has_rank(self, rank: int) -> bool:
        return self.min_rank <= rank <= self.max_rank

    def covers(self, node: Node) -> bool:
        if node.data_type not in self.types or not self.has_rank(node.rank):
            return False
        try:
            return self.when is None or self.when(node)
        except NeedsNumber:
            return False


# Keyed by operator.
Table: TypeAlias = Mapping[str, Support]
