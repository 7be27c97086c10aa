"""Rewrites a graph into the operators, types, ranks and options that a backend's table has."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...errors import ValidationError
from ...ir.graph import Graph, Node, Origin, Value
from ..optimize.deferred import deferred_results
from ..optimize.folding import Folder
from ..rewriter import Rewrite, Rewriter, as_list
from ..support import Table
from ..target import Target
from .decompositions import DECOMPOSITIONS
from .ranks import at_other_rank
from .types import at_other_type


class Legalized(NamedTuple):
    graph: Graph
    refused: dict[Origin, str]  # Operators that stay in the graph as they were, each with what the table lacks.


def legalize(graph: Graph, target: Target) -> Legalized:
    """For each node, take the first that works: the native kernel, another type, another rank, a decomposition."""
    legalizer = _Legalizer(target)
    refused: dict[Origin, str] = {}

    def visit(node: Node) -> Sequence[Value] | None:
        try:
            return legalizer.accept(node)
        except _NoKernel:
            refused[node.origin] = _what_is_missing(node, target.kernels)
            return None

    return Legalized(legalizer.rewrite(graph, visit), refused)


class _NoKernel(Exception):
    """A node can be neither run nor rewritten."""


class _Legalizer(Rewriter):
    """Legalises each node as it is made, so a rewrite may use any operator, and fails if one of them cannot run."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.layout = target.layout
        self._target = target
        self._folder = Folder()
        self._under_way: set[Hashable] = set()

    def accept(self, node: Node) -> Sequence[Value]:
        if (constants := self._folder.fold(node)) is not None:
            return constants
        if self._target.needs_constants and (constants := deferred_results(node)) is not None:
            return constants
        support = self._target.kernels.get(node.op)
        if support is not None and support.covers(node):
            # A guard makes the node again around safe operands, and that one comes back here to be accepted.
            guarded = None if support.guard is None else self._apply(support.guard, node)
            return self.keep(node) if guarded is None else guarded
        by_rank = [at_other_rank] if support is not None and not support.has_rank(node.rank) else []
        for rewrite in (at_other_type, *by_rank, *DECOMPOSITIONS.get(node.op, ())):
            try:
                if (results := self._apply(rewrite, node)) is not None:
                    return results
            except _NoKernel:
                continue
        raise _NoKernel

    def _apply(self, rewrite: Rewrite, node: Node) -> list[Value] | None:
        # A rewrite is never nested in itself, which bounds the recursion and stops two from undoing each other.
        key = (rewrite, node.op, node.data_type)
        if key in self._under_way:
            return None
        self._under_way.add(key)
        start = len(self.nodes)
        try:
            results = rewrite(self, node)
        except (_NoKernel, ValidationError) as error:
            # The builder may refuse a step: a type that the operator lacks, or a result that is too large.
            self.discard_from(start)
            raise _NoKernel from error
        finally:
            self._under_way.remove(key)
        return None if results is None else [operand._value for operand in as_list(results)]


def _what_is_missing(node: Node, table: Table) -> str:
    support = table.get(node.op)
    if support is None:
        return f"no {node.op}"
    if node.data_type not in support.types:
        return f"no {node.op} for {node.data_type}"
    if not support.has_rank(node.rank):
        return f"no {node.op} at rank {node.rank}"
    return f"no {node.op} for {node.data_type} with these operands and options"
