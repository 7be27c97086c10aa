"""The builder that importers, passes and probes make graphs with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from ..ir.conditions import Condition
from ..ir.graph import Graph, Node, Origin, SourceGraph, Value
from . import Builder
from .operand import MLOperand


class IRBuilder(Builder):
    """Every operator, and the access to values and nodes that users' builders do not give."""

    # For an importer: the precision of each operator that has one of its own, by its label.
    precisions: Mapping[str, str] = MappingProxyType({})

    @property
    def nodes(self) -> Sequence[Node]:
        return self._nodes

    @property
    def inputs(self) -> Mapping[str, Value]:
        return self._inputs

    @property
    def conditions(self) -> Mapping[Condition, Origin]:
        return self._conditions

    @property
    def label(self) -> str:
        """The label of each call that has none of its own. An importer sets it to that of the file's node."""
        return self._default_label

    @label.setter
    def label(self, label: str) -> None:
        self._default_label = label

    def _origin(self, op: str, label: str) -> Origin:
        return Origin(op, label, self.precisions.get(label), imported=bool(self._default_label))

    def operand(self, value: Value) -> MLOperand:
        return MLOperand(self, value)

    def declare(self, name: str, value: Value) -> MLOperand:
        """Make `value` an input. Unlike one from `input`, it may be empty."""
        self._inputs[name] = value
        return self.operand(value)

    def require(self, condition: Condition, origin: Origin) -> None:
        self._conditions.setdefault(condition, origin)

    def reads(self, files: Iterable[Path]) -> None:
        self._files.update(files)

    def keep(self, node: Node) -> Sequence[Value]:
        """Add a node as it is, unchecked."""
        self._nodes.append(node)
        return node.outputs

    def redirect_last(self, outputs: tuple[Value, ...]) -> None:
        """Let the last node write `outputs`, so that their readers need no change."""
        self._nodes[-1] = replace(self._nodes[-1], outputs=outputs)

    def discard_from(self, count: int) -> None:
        """Undo all but the first `count` nodes."""
        del self._nodes[count:]

    def finish(self, outputs: Mapping[str, MLOperand | Value], inputs: Mapping[str, Value] | None = None) -> Graph:
        """The nodes so far as a graph. Its inputs are those declared here, unless others are given."""
        values = {name: found._value if isinstance(found, MLOperand) else found for name, found in outputs.items()}
        return Graph(self._inputs if inputs is None else inputs, self._nodes, values)

    def as_source(self, graph: Graph) -> SourceGraph:
        """`graph`, which is made of this builder's nodes, with the record of how it was written."""
        return self._source_graph(graph)
