"""WebNN clamps an index that is out of range. To a loaded model it is an error, so a run checks it first.

Indices are worked out again with NumPy, where a few cheap operators make them from the inputs and their sizes.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import kernels
from ..ir import dims
from ..ir.conditions import Condition
from ..ir.data_types import FLOATS, NIBBLES, WIDE_INTEGERS, Array
from ..ir.dims import Dim, Shape
from ..ir.graph import Graph, Node, Origin, Value
from ..passes.specialize import with_sizes

MAX_NODES_FOLLOWED = 32  # For one operand of indices.

_KEEP_VALUES = frozenset({"expand", "identity", "reshape", "reverse", "tile", "transpose"})
_FOLLOWED = _KEEP_VALUES | {
    "_arange", "_dimensions", "abs", "add", "cast", "clamp", "concat", "cumulative_sum", "div", "equal", "gather",
    "greater", "greater_or_equal", "lesser", "lesser_or_equal", "logical_and", "logical_not", "logical_or", "max",
    "min", "mul", "neg", "not_equal", "pad", "reduce_sum", "slice", "split", "sub", "where",
}  # fmt: skip


class _Check(NamedTuple):
    indices: Value
    limits: Shape  # One, or one for each column of coordinates.
    origin: Origin
    source: str  # Where the indices come from, for the message.


class IndexChecks(NamedTuple):
    inputs: Mapping[str, Value]
    nodes: Sequence[Node]
    checks: Sequence[_Check]

    def verify(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        held = {value: inputs[name] for name, value in self.inputs.items()}

        def read(value: Value) -> Array:
            return held[value] if value.weight is None else value.weight.array()

        for node in self.nodes:
            fixed = replace(node, options={name: with_sizes(option, sizes) for name, option in node.options.items()})
            held.update(zip(node.outputs, kernels.evaluate(fixed, [read(value) for value in node.inputs])))
        for check in self.checks:
            indices = read(check.indices)
            for column, dim in enumerate(check.limits if indices.size else ()):
                found, limit = indices[..., column] if len(check.limits) > 1 else indices, dims.evaluate(dim, sizes)
                highest, lowest = found.max().item(), found.min().item()
                if highest >= limit or lowest <= -limit - 1:
                    raise IndexError(
                        f"{check.source} gives the index {highest if highest >= limit else lowest} to {check.origin}, "
                        f"whose axis has {limit} elements; an index must be from {-limit} to {limit - 1}"
                    )

    def conditions(self) -> dict[Condition, Origin]:
        """The checks that need only sizes, as for a table of positions. A graph keeps these, and exports by them."""
        makers = {value: node for node in self.nodes for value in node.outputs}
        return {
            Condition(highest + 1, "<=", check.limits[0]): check.origin
            for check in self.checks
            if len(check.limits) == 1 and (highest := _highest(check.indices, makers)) is not None
        }


def _highest(indices: Value, makers: Mapping[Value, Node]) -> Dim | None:
    """Of indices that count up from a constant or from a size."""
    if (node := makers.get(indices)) is None:
        return None if indices.weight is None or 0 in indices.shape else int(indices.weight.array().max())
    if node.op == "_arange":
        return node.options["count"] - 1
    if node.op == "_dimensions" and len(node.options["values"]) == 1:
        return node.options["values"][0]
    if _keeps_values(node):
        return _highest(node.inputs[0], makers)
    if node.op == "add" and any(dims.product(value.shape) == 1 for value in node.inputs):
        a, b = (_highest(value, makers) for value in node.inputs)
        return None if a is None or b is None else a + b
    return None


def find_index_checks(graph: Graph, checked: Container[Node], names: Mapping[Value, str]) -> IndexChecks | None:
    """For those of the graph's gathers and scatters that are `checked`. `names` has the model's own inputs."""
    makers = {value: node for node in graph.nodes for value in node.outputs}
    nodes: set[Node] = set()
    read: set[Value] = set()
    checks: dict[tuple[Value, Shape], _Check] = {}
    for node in graph.nodes:
        if node not in checked or "indices" not in node.roles:
            continue
        data, indices = node.input("input"), node.input("indices")
        limits = data.shape[: dims.number(indices.shape[-1])] if node.op.endswith("_nd") else None
        limits = limits or (data.shape[node.options["axis"]],)
        while len(limits) == 1 and indices in makers and _keeps_values(makers[indices]):
            indices = makers[indices].inputs[0]
        if (indices, limits) in checks or (found := _ancestors(indices, makers)) is None:
            continue
        before, inputs = found
        # Exporters count along an operand's own axes all the time. Only a table has a limit that a size can pass.
        if (before and not inputs and data.weight is None) or _always_in_range(indices, limits):
            continue
        nodes |= before
        read |= inputs
        checks[indices, limits] = _Check(indices, limits, node.origin, _source(inputs, before, limits, names))
    if not checks:
        return None
    return IndexChecks(
        {name: value for name, value in graph.inputs.items() if value in read},
        [node for node in graph.nodes if node in nodes],
        list(checks.values()),
    )


def _keeps_values(node: Node) -> bool:
    is_lossless = node.op == "cast" and (node.outputs[0].data_type == "int64" or node.data_type in FLOATS)
    return node.op in _KEEP_VALUES or (is_lossless and node.outputs[0].data_type in WIDE_INTEGERS)


def _ancestors(indices: Value, makers: Mapping[Value, Node]) -> tuple[set[Node], set[Value]] | None:
    """The nodes and the inputs that make the indices, or None if they are too costly to compute twice."""
    nodes: set[Node] = set()
    inputs: set[Value] = set()
    pending = [indices]
    while pending:
        value = pending.pop()
        if (node := makers.get(value)) is None:
            inputs |= {value} if value.weight is None else set()
        elif node.op not in _FOLLOWED or node.data_type in (*FLOATS, *NIBBLES) or len(nodes) > MAX_NODES_FOLLOWED:
            return None
        elif node not in nodes:
            nodes.add(node)
            pending.extend(node.inputs)
    return nodes, inputs


def _always_in_range(indices: Value, limits: Shape) -> bool:
    if indices.weight is None or not all(isinstance(limit, int) for limit in limits):
        return False
    values, bounds = indices.weight.array(), np.array(limits)
    return bool(((values < bounds) & (values >= -bounds)).all())


def _source(inputs: set[Value], nodes: set[Node], limits: Shape, names: Mapping[Value, str]) -> str:
    if direct := sorted(repr(names[value]) for value in inputs if value in names):
        return f"input {' with '.join(direct)}"
    sizes = set().union(*(node.dimension_names() for node in nodes), *map(dims.names_in, limits))
    sized = [name for value, name in names.items() if any(dims.names_in(dim) & sizes for dim in value.shape)]
    return f"the size of input {sized[0]!r}" if sized and not inputs else "the model"
