"""What is found out about a language model's graph, once for all its decoders on one backend."""

import functools

from ..ir.data_types import FLOATS
from ..ir.graph import Graph, SourceGraph, Value
from ..passes.legalize.decompositions.transformer import counting_from
from ..passes.rewriter import Rewriter
from ..passes.target import Target
from .host import HostGraph
from .independence import Independence, check_independence
from .layers import find_layers, with_whole_attention
from .masks import Mask, Visibility
from .parts import From, NoFixedCache, between, has_at_most_a_row_for_each_token, sources_of
from .roles import LENGTHS, NEW, PAST, Roles


class Analysis:
    def __init__(self, source: SourceGraph, roles: Roles, target: Target) -> None:
        self.source, self.roles, self.target = source, roles, target
        graph, self.fusions = with_whole_attention(source.graph, target)
        self.graph = Graph(source.graph.inputs, graph.nodes, graph.outputs)
        self.layers = find_layers(self.graph, roles)
        self._sources = sources_of(self.graph, roles)
        self._on_lengths = [condition for condition in source.conditions if condition.names() <= LENGTHS]
        self.goes_token_by_token = roles.continues_token_by_token or not self.takes(0, 2)

    def takes(self, past: int, count: int) -> bool:
        """Whether the graph works for a step of `count` tokens after `past`."""
        sizes = {str(NEW): count, str(PAST): past}
        return (count == 1 or self.roles.takes_chunks) and all(found.holds(sizes) for found in self._on_lengths)

    @functools.cached_property
    def masks(self) -> dict[Visibility, Mask]:
        """Raises `NoFixedCache`."""
        distinct = dict.fromkeys(layer.seen for layer in self.layers.values())
        return {seen: Mask(seen, self.graph, self.roles) for seen in distinct}

    @functools.cached_property
    def independence(self) -> Independence:
        """Raises `NoFixedCache` unless a text may go through a fixed cache in chunks, and give the same logits."""
        if self.roles.state:
            raise NoFixedCache(f"it has the recurrent state {next(iter(self.roles.state))!r}")
        if not self.layers:
            raise NoFixedCache("no attention that reads its cache was recognised")
        for mask in self.masks.values():
            mask.classify(self.takes, self.goes_token_by_token)
        live = between(self.graph.nodes, self.graph.inputs, {"logits": self.graph.outputs[self.roles.logits]}).nodes
        for node in live:
            angles = [value for role, value in zip(node.roles, node.inputs) if role in ("cos", "sin", "positions")]
            if any(self._sources.get(value, From.LENGTHS) is not From.LENGTHS for value in angles):
                raise NoFixedCache(f"{node.origin} turns by angles that depend on more than the positions")
        in_step = (node for node in live if self._sources.get(node.outputs[0]) in (From.IDS, From.LAYERS))
        return check_independence(in_step, self.layers)

    @functools.cached_property
    def positional_values(self) -> HostGraph:
        """For a model that runs as it is written: the numbers that its layers read for each position."""
        b, found = Rewriter(), dict[Value, Value]()
        for node in self.graph.nodes:
            b.keep(node)
        for node in self.graph.nodes:
            if self._sources.get(node.outputs[0]) is not From.LAYERS:
                continue
            for role, value in zip(node.roles, node.inputs):
                if self._sources.get(value) is not From.LENGTHS or value.data_type not in FLOATS or value in found:
                    continue
                if NEW in value.shape and has_at_most_a_row_for_each_token(value):
                    found[value] = value
                elif role in ("cos", "sin"):
                    b.origin = node.origin
                    found[value] = b.gather(b.operand(value), counting_from(b, PAST, NEW))._value
        outputs = {str(index): value for index, value in enumerate(found.values())}
        return HostGraph(between(b.nodes, self.graph.inputs, outputs), self.roles)
