"""Splits a decoder's graph by how often each operator has to run."""

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ..ir import dims
from ..ir.data_types import FLOATS
from ..ir.graph import Graph, Node, Value
from .roles import LENGTHS, NEW, PAST, Roles


class NoFixedCache(Exception):
    """The model uses its cache or its lengths in a way that a cache in fixed memory cannot follow."""


class From(Enum):
    """What a value is computed from, beside constants."""

    LENGTHS = auto()  # Masks and positions too.
    IDS = auto()
    GIVEN = auto()
    LAYERS = auto()  # Several of those, the cache, or arithmetic on embeddings.


class Parts(NamedTuple):
    """The outputs of the first three are inputs of the step, under the same names."""

    lookups: Graph  # At each step, from the ids.
    positions: Graph  # As texts grow, from their lengths.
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


def split(graph: Graph, roles: Roles, tables: Collection[str], is_in_step: Callable[[Node], bool]) -> Parts:
    """`tables` are the outputs that belong with the positions.

    `is_in_step` picks the lookups of embeddings that are not left to the host.
    """
    sources = sources_of(graph, roles, is_in_step)
    outputs = {name: value for name, value in graph.outputs.items() if name not in tables}
    early = {value: source for value, source in sources.items() if source is not From.LAYERS}
    step = between(graph.nodes, {**graph.inputs, **{f"_{i}": value for i, value in enumerate(early)}}, outputs)
    names = {value: f"step input {index}" for index, value in enumerate(dict.fromkeys(step.inputs.values()))}
    names |= {value: name for name, value in graph.inputs.items() if value in names and value not in early}
    step = Graph({name: value for value, name in names.items()}, step.nodes, outputs)
    _check_step(step, [value for value in names if early.get(value) in (From.IDS, From.LENGTHS)], roles)

    def part(source: From, more: Collection[str] = ()) -> Graph:
        made = {name: value for value, name in names.items() if early.get(value) is source}
        return between(graph.nodes, graph.inputs, made | {name: graph.outputs[name] for name in more})

    return Parts(part(From.IDS), part(From.LENGTHS, tables), part(From.GIVEN), step)


def sources_of(graph: Graph, roles: Roles, is_in_step: Callable[[Node], bool] = lambda _: False) -> dict[Value, From]:
    """Constants are left out."""
    kinds = dict.fromkeys(roles.made, From.LENGTHS) | dict.fromkeys(roles.given, From.GIVEN) | {roles.ids: From.IDS}
    kinds |= dict.fromkeys(roles.state, From.LAYERS)
    sources = {value: kinds.get(name, From.LAYERS) for name, value in graph.inputs.items()}
    for node in graph.nodes:
        found, names = {sources[value] for value in node.inputs if value in sources}, node.dimension_names()
        if found == {From.IDS}:
            if (node.op == "gather" and is_in_step(node)) or not all(
                _is_for_lookup(value, sources) for value in node.inputs
            ):
                found = {From.LAYERS}
        elif names & LENGTHS or (names and not found):
            found.add(From.LENGTHS)
        if found:
            sources.update(dict.fromkeys(node.outputs, found.pop() if len(found) == 1 else From.LAYERS))
    return sources


def _is_for_lookup(value: Value, sources: Mapping[Value, From]) -> bool:
    """The host reads rows of a stored table, and unpacks them. It never computes a whole table."""
    return value.weight is not None or (value in sources and value.data_type not in FLOATS)


def _check_step(step: Graph, prepared: Iterable[Value], roles: Roles) -> None:
    if read := [name for name in step.inputs if name in roles.cache]:
        raise NoFixedCache(f"{read[0]} is read by more than plain attention")
    told = dims.name_sources({name: value.shape for name, value in step.inputs.items()}).keys() - {str(PAST)}
    if untold := step.dimension_names().union(*(node.dimension_names() for node in step.nodes)) - told:
        raise NoFixedCache(f"its layers depend on the sizes {sorted(untold)}")
    if not all(map(has_at_most_a_row_for_each_token, prepared)):
        raise NoFixedCache("its layers read a value that does not have a row for each token")


def has_at_most_a_row_for_each_token(value: Value) -> bool:
    return [size for size in value.shape if dims.names_in(size) & LENGTHS] in ([], [NEW])
