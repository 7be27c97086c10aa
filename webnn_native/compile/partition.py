"""Cuts a graph into pieces that alternate between a backend and its fallback."""

from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

from ..ir import dims
from ..ir.graph import Graph, Node, Origin, Value


class Part(NamedTuple):
    graph: Graph
    refused: bool


def partition(graph: Graph, refused: Container[Origin], most_nodes: int | None = None) -> list[Part]:
    """As few pieces as the dependencies and `most_nodes` allow, in the order in which they run."""
    groups = min((_alternate(graph, refused, first) for first in (False, True)), key=len)
    if most_nodes is not None:
        groups = [nodes[start : start + most_nodes] for nodes in groups for start in range(0, len(nodes), most_nodes)]
    piece_of = {value: index for index, nodes in enumerate(groups) for node in nodes for value in node.outputs}
    names = {value: f"v{index}" for index, value in enumerate([*graph.inputs.values(), *piece_of])}
    inputs = [
        {
            value: None
            for node in nodes
            for value in node.inputs
            if value.weight is None and piece_of.get(value) != index
        }
        for index, nodes in enumerate(groups)
    ]
    for nodes, read in zip(groups, inputs):
        read.update(dict.fromkeys(_telling_sizes(graph, nodes, read)))
    crossing = {*graph.outputs.values()}.union(*inputs)
    return [
        Part(
            Graph(
                {names[value]: value for value in read},
                nodes,
                {names[value]: value for node in nodes for value in node.outputs if value in crossing},
            ),
            nodes[0].origin in refused,
        )
        for nodes, read in zip(groups, inputs)
    ]


def _telling_sizes(graph: Graph, nodes: Iterable[Node], read: Collection[Value]) -> list[Value]:
    """The graph's inputs that a piece needs beside those that it reads, to learn its dynamic dimensions from."""
    needed = {name for value in read for dim in value.shape for name in dims.names_in(dim)}
    needed.update(*(node.dimension_names() for node in nodes))
    needed -= {str(dim) for value in read for dim in value.shape}
    sources = dims.name_sources({name: value.shape for name, value in graph.inputs.items()})
    return [graph.inputs[given] for name, (given, _) in sources.items() if name in needed]


def _alternate(graph: Graph, refused: Container[Origin], refused_first: bool) -> list[list[Node]]:
    """Put each node in the earliest group of its kind that comes no sooner than its inputs. That is never a cycle."""
    group_of: dict[Value, int] = {}
    groups: dict[int, list[Node]] = {}
    for node in graph.nodes:
        index = max((group_of.get(value, 0) for value in node.inputs), default=0)
        index += (index % 2 == 0) != ((node.origin in refused) == refused_first)
        groups.setdefault(index, []).append(node)
        group_of.update(dict.fromkeys(node.outputs, index))
    return [groups[index] for index in sorted(groups)]
