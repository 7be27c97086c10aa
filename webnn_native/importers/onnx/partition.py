"""Cuts a translation into pieces to compile, with the host's steps between them."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...ir import dims
from ...ir.conditions import Condition
from ...ir.graph import Graph, Node, Origin, SourceGraph, Value
from ...signature import OPAQUE
from ..builder import ImportBuilder
from ..index_checks import find_index_checks
from ..plan import Body, Branch, Filled, Loop, Measure, Piece, Slot, Step, bodies_of, names_of
from .host_nodes import HostNode, merged


class Inside(NamedTuple):
    """What the bodies of a branch or a loop hold."""

    steps: Sequence["Recorded"] = ()  # Those that are live.
    origins: Sequence[Origin] = ()


class Recorded(NamedTuple):
    """Something that the builder cannot hold."""

    step: HostNode | Filled | Branch | Loop
    position: int  # The number of the builder's nodes that come before it.
    outputs: Sequence[Value]
    defines: Sequence[str]  # The names that it gives to sizes that depend on data.
    origin: Origin | None = None  # None for a constant.
    why: str | None = None  # Completes "<operator> ...". None if only another step puts it on the host.
    inside: Inside = Inside()
    # The sizes in the conditions so far. It runs once those are checked, or a wrong guess could make it fail.
    assumed: Collection[str] = ()

    def reads(self) -> list[Slot]:
        step = self.step
        given: list[Slot | None] = [slot for body in bodies_of(step) for slot in body.captured]
        if isinstance(step, HostNode):
            given += step.values.values()
        elif isinstance(step, Branch):
            given.append(step.condition)
        elif isinstance(step, Loop):
            given += [step.limit, step.condition, *step.carried, *(value for value, _, _ in step.scanned)]
        return [*filter(None, given), *sorted(names_of(self.outputs).difference(self.defines))]


class Section(NamedTuple):
    """All that was made of one graph of the file."""

    nodes: Sequence[Node]
    steps: Sequence[Recorded]
    conditions: Mapping[Condition, Origin]

    def in_order(self) -> Iterator[Node | Recorded]:
        start = 0
        for recorded in self.steps:
            yield from self.nodes[start : recorded.position]
            yield recorded
            start = recorded.position
        yield from self.nodes[start:]

    def origins(self) -> list[Origin]:
        """Every operator, in the order written."""
        nested = (item.inside.origins if isinstance(item, Recorded) else () for item in self.in_order())
        return [o for item, inner in zip(self.in_order(), nested) for o in (item.origin, *inner) if o is not None]

    def live(self, results: Iterable[Slot]) -> list[Node | Recorded]:
        """What the results need. A step may be left unread, when what follows it was simplified."""
        needed: set[Slot] = {*results, *(name for condition in self.conditions for name in condition.names())}
        live = []
        for item in reversed(list(self.in_order())):
            if not needed.isdisjoint([*item.outputs, *(item.defines if isinstance(item, Recorded) else ())]):
                live.append(item)
                needed.update(_reads(item))
        return live[::-1]


def with_inner(steps: Iterable[Recorded]) -> Iterator[Recorded]:
    for step in steps:
        yield step
        yield from with_inner(step.inside.steps)


def _reads(item: Node | Recorded) -> list[Slot]:
    return item.reads() if isinstance(item, Recorded) else [*item.inputs, *sorted(item.dimension_names())]


def partition(
    b: ImportBuilder, section: Section, parameters: Sequence[Value], defines: Sequence[str], results: Sequence[Value]
) -> Body:
    """`defines` has the names that the parameters bring.

    Work goes in rounds: even ones are pieces, and odd ones are steps. All is done in the earliest round that it can.
    """
    live = section.live(results)
    ready: dict[Slot, int] = dict.fromkeys([*parameters, *defines], 0)
    # What follows from constants and sizes alone is made again in each piece, so that a weight stays a constant.
    remade: dict[Value, Node] = {}
    from_host: set[Slot] = set()
    rounds: defaultdict[int, list[Node | Recorded]] = defaultdict(list)
    read_in: defaultdict[Slot, set[int]] = defaultdict(set)
    for item in live:
        reads = _reads(item)
        if isinstance(item, Node):
            turn = max((ready.get(slot, 0) for slot in reads), default=0)
            turn += turn % 2
            if all(value.weight is not None or value in remade for value in item.inputs):
                remade.update(dict.fromkeys(item.outputs, item))
        else:
            joins = isinstance(item.step, HostNode)  # Only one of these can follow another without a `Measure`.
            waits = (ready.get(s, 0) + (not (joins and (s in from_host or isinstance(s, str)))) for s in reads)
            turn = max([0, *waits, *(ready.get(name, 0) + 1 for name in item.assumed)]) | 1
            ready.update(dict.fromkeys(item.defines, turn))
            from_host.update(item.outputs if joins else ())
        ready.update(dict.fromkeys(item.outputs, turn))
        rounds[turn].append(item)
        for slot in reads:
            if not (isinstance(item, Node) and slot in remade):
                read_in[slot].add(turn)
    for value in results:
        read_in[value].add(-1)

    checked_in: defaultdict[int, list[Condition]] = defaultdict(list)
    for condition in section.conditions:
        checked_in[max((ready.get(name, 0) for name in condition.names()), default=0)].append(condition)
    order = {item: index for index, item in enumerate(section.nodes)}
    steps: list[Step] = [*_measure(parameters, defines, {}, checked_in[0])]
    for turn, items in sorted(rounds.items()):
        crossing = [value for item in items for value in item.outputs if read_in[value] - {turn}]
        if turn % 2:
            steps += _host_round([item for item in items if isinstance(item, Recorded)], crossing, checked_in[turn])
        elif crossing:
            nodes = _with_remade([item for item in items if isinstance(item, Node)], crossing, remade)
            steps.append(_piece(b, sorted(nodes, key=order.__getitem__), crossing))
    wanted = [*read_in, *(name for step in steps for name in _sizes_read(step))]
    captured = [slot for slot in wanted if slot not in ready and (isinstance(slot, str) or slot.weight is None)]
    return Body(parameters, list(dict.fromkeys(captured)), steps, results)


def _sizes_read(step: Step) -> Iterable[str]:
    if isinstance(step, Piece):
        return [slot for slot in step.inputs.values() if isinstance(slot, str)]
    return step.sizes if isinstance(step, Measure) else ()


def _with_remade(nodes: Sequence[Node], outputs: Sequence[Value], remade: Mapping[Value, Node]) -> set[Node]:
    makers = {value: node for node in nodes for value in node.outputs}
    needed: set[Node] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if (node := makers.get(value) or remade.get(value)) is not None and node not in needed:
            needed.add(node)
            pending.extend(node.inputs)
    return needed


def _piece(b: ImportBuilder, nodes: Sequence[Node], outputs: Sequence[Value]) -> Piece:
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(v for node in nodes for v in node.inputs if v.weight is None and v not in made)
    inputs = {f"in{index}": value for index, value in enumerate(read)}
    slots: dict[str, Slot] = {**inputs}
    told = dims.name_sources({name: value.shape for name, value in inputs.items()})
    for index, name in enumerate(sorted(names_of(read).union(*(node.dimension_names() for node in nodes)) - {*told})):
        inputs[f"size{index}"], slots[f"size{index}"] = Value((dims.named(name),), "float32"), name
    graph = Graph(inputs, nodes, {f"out{index}": value for index, value in enumerate(outputs)})
    checks = find_index_checks(graph, b.checked, {value: name for name, value in b.inputs.items()})
    return Piece(SourceGraph(graph, [node.origin for node in nodes], {}, ()), slots, checks)


def _host_round(items: Sequence[Recorded], crossing: Sequence[Value], conditions: Sequence[Condition]) -> list[Step]:
    defines = [name for item in items for name in item.defines]
    sized = {value for item in items for value in item.outputs if names_of([value]).intersection(item.defines)}
    kept = sized.union(crossing)
    hosted = [item.step for item in items if isinstance(item.step, HostNode)]
    groups = [list(group) for _, group in itertools.groupby(hosted, lambda node: node.opsets)]
    for group in groups:
        made = {value for node in group for value in node.outputs.values()}
        kept.update(value for node in group for value in node.values.values() if value not in made)
    steps: list[Step] = [item.step for item in items if not isinstance(item.step, HostNode)]
    steps += [merged(group, kept) for group in groups]
    guessed = {
        value: item.origin.op
        for item in items
        for value in item.outputs
        if item.origin is not None and value in kept and value.data_type != OPAQUE
    }
    return [*steps, *_measure(list(guessed), defines, guessed, conditions)]


def _measure(
    values: Sequence[Value], names: Sequence[str], guessed: Mapping[Value, str], conditions: Sequence[Condition]
) -> list[Measure]:
    sources = dims.name_sources({str(index): value.shape for index, value in enumerate(values)})
    defines = {name: (values[int(sources[name][0])], sources[name][1]) for name in names}
    sizes = names_of(guessed).union(*(condition.names() for condition in conditions)) - defines.keys()
    return [Measure(defines, guessed, conditions, sorted(sizes))] if defines or guessed or conditions else []
