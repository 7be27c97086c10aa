"""Splits a decoder's graph by how often each operator has to run."""

from collections.abc import Collection, Iterable, Mapping
from enum import Flag, auto
from typing import NamedTuple

from ..ir import dims
from ..ir.data_types import FLOATS
from ..ir.graph import Graph, Node, Value
from .roles import LENGTHS, NEW, PAST, Roles


class NoFixedCache(Exception):
    """The model uses its cache or its lengths in a way that a cache in fixed memory cannot follow."""


class _From(Flag):
    """What a value is computed from. A constant has none of these."""

    LENGTHS = auto()  # Masks and positions too.
    IDS = auto()
    GIVEN = auto()
    LAYERS = auto()  # The cache, or arithmetic on embeddings.


class Parts(NamedTuple):
    """The outputs of the first two are inputs of the step, under the same names."""

    host: Graph  # At each step, from the ids and the lengths.
    given: Graph  # When the user's inputs change: in an encoder-decoder model, the keys and values of cross-attention.
    step: Graph


def between(nodes: Iterable[Node], inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> Graph:
    """The nodes that make `outputs`, as far back as `inputs`, with those of the inputs that they read."""
    needed, starts, live = set(outputs.values()), set(inputs.values()), []
    for node in reversed(list(nodes)):
        if any(value in needed and value not in starts for value in node.outputs):
            live.append(node)
            needed.update(node.inputs)
    return Graph({name: value for name, value in inputs.items() if value in needed}, live[::-1], outputs)


def split(graph: Graph, roles: Roles, host_outputs: Collection[str], unpacks_on_host: bool) -> Parts:
    """Without `unpacks_on_host`, the step looks up its own embeddings in a table of integers."""
    sources = _sources(graph, roles, unpacks_on_host)

    def made_from(values: Iterable[Value], allowed: _From) -> list[Value]:
        return [value for value in values if value in sources and sources[value] in allowed]

    on_host = _From.LENGTHS | _From.IDS
    outputs = {name: value for name, value in graph.outputs.items() if name not in host_outputs}
    early = {*made_from(sources, on_host), *made_from(sources, _From.GIVEN)}
    step = between(graph.nodes, {**graph.inputs, **{f"_{i}": v for i, v in enumerate(sources) if v in early}}, outputs)
    names = {value: f"step input {index}" for index, value in enumerate(dict.fromkeys(step.inputs.values()))}
    names |= {value: name for name, value in graph.inputs.items() if value in names and value not in early}
    masks = {name: graph.outputs[name] for name in host_outputs}
    if any(sources.get(mask, _From.LENGTHS) is not _From.LENGTHS for mask in masks.values()):
        raise NoFixedCache("its attention mask depends on more than the lengths")
    prepared = {names[value]: value for value in made_from(names, on_host)}
    step = Graph({name: value for value, name in names.items()}, step.nodes, outputs)
    _check_step(step, prepared.values(), roles)
    return Parts(
        between(graph.nodes, graph.inputs, prepared | masks),
        between(graph.nodes, graph.inputs, {names[value]: value for value in made_from(names, _From.GIVEN)}),
        step,
    )


def _sources(graph: Graph, roles: Roles, unpacks_on_host: bool) -> dict[Value, _From]:
    kinds = dict.fromkeys(roles.made, _From.LENGTHS) | dict.fromkeys(roles.given, _From.GIVEN) | {roles.ids: _From.IDS}
    sources = {value: kinds.get(name, _From.LAYERS) for name, value in graph.inputs.items()}
    for node in graph.nodes:
        found = _From(0)
        for value in node.inputs:
            found |= sources.get(value, found)
        names = node.dimension_names()
        if names & LENGTHS or (names and not found):
            found |= _From.LENGTHS
        unpacks = node.op == "gather" and node.data_type not in FLOATS
        is_lookup = (unpacks_on_host or not unpacks) and all(_is_for_lookup(value, sources) for value in node.inputs)
        if _From.IDS in found and not is_lookup:
            found |= _From.LAYERS
        if found:
            sources.update(dict.fromkeys(node.outputs, found))
    return sources


def _is_for_lookup(value: Value, sources: Mapping[Value, _From]) -> bool:
    """The host reads rows of a stored table, and unpacks them. It never computes a whole table."""
    return value.weight is not None or (value in sources and value.data_type not in FLOATS)


def _check_step(step: Graph, prepared: Iterable[Value], roles: Roles) -> None:
    if read := [name for name in step.inputs if name in roles.cache]:
        raise NoFixedCache(f"{read[0]} is read by more than plain attention")
    told = dims.name_sources({name: value.shape for name, value in step.inputs.items()}).keys() - {str(PAST)}
    if untold := step.dimension_names().union(*(node.dimension_names() for node in step.nodes)) - told:
        raise NoFixedCache(f"its layers depend on the sizes {sorted(untold)}")
    if any(size != NEW and str(NEW) in dims.names_in(size) for value in prepared for size in value.shape):
        raise NoFixedCache("its layers read a value that does not have a row for each token")
