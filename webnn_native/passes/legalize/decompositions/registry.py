"""Where decompositions are listed."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ....ir.graph import Node
from ...rewriter import Results, Rewrite, Rewriter

_Function = TypeVar("_Function", bound=Callable[..., Results | None])

DECOMPOSITIONS: dict[str, list[Rewrite]] = {}


def decomposes(*ops: str) -> Callable[[_Function], _Function]:
    """Register a function for `ops`. One that serves several is also passed the operator's name, after the builder."""

    def register(function: _Function) -> _Function:
        for op in ops:
            DECOMPOSITIONS.setdefault(op, []).append(partial(_rewrite, function, len(ops) > 1))
        return function

    return register


def _rewrite(function: Callable[..., Results | None], takes_op: bool, b: Rewriter, node: Node) -> Results | None:
    return function(b, *[node.op] * takes_op, **b.arguments(node))
