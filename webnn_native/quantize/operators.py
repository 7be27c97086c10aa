"""Finds the operators of a translated model whose precision can be lowered."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..importers.plan import Piece, Translation
from ..ir.data_types import FLOATS, Array
from ..ir.graph import Graph, Node, Value
from ..ir.weights import Derived, Weight
from ..passes.analysis.constants import Constants, only_rearranges
from ..passes.optimize.precision.integers import INT8_ACTIVATIONS
from ..passes.optimize.precision.weighted import Kind, Weighted, weighted
from .recipe import Key, Place

# With fixed scales, the result of each of these has the scale of its operands. Those that only move need no kernel.
MOVING = frozenset({"identity", "reshape", "transpose"})
KEEPING_SCALE = frozenset({"average_pool2d", "concat", "max_pool2d", "pad", "relu", "resample2d", "slice"})
_ARITHMETIC = frozenset({"add", "mul", "sub"})
_RESCALING = frozenset({"hard_sigmoid", "hard_swish", "leaky_relu", "reduce_mean", "sigmoid", "softmax", "tanh"})
_MATMULS = frozenset({"conv2d", "conv_transpose2d", "gemm", "matmul", "_attention"})


@dataclass(frozen=True, eq=False)
class Operator:
    """A node, with those after it that a kernel does in the same step."""

    kind: Kind
    label: str
    op: str
    nodes: Sequence[Node] = ()  # Its own, and a batch norm that is folded into it.
    operands: Sequence[Value] = ()  # The inputs that hold floats, but for weights and bias.
    weighted: Weighted | None = None
    bias: Array | None = None
    bias_node: Node | None = None  # The addition after a matmul.
    bias_position: int = 1  # Among that one's inputs.
    activation: Node | None = None  # A relu, or a clamp from 0, which is all that reads the result.
    is_one_row_high: bool = False  # For a convolution that the model has in one dimension.
    has_new_weights: bool = False  # Whether it needs `weighted` and `bias` even where it is exact.

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def output(self) -> Value:
        return (self.activation or self.nodes[-1]).outputs[0]

    @property
    def rows(self) -> Weight:
        assert self.weighted is not None
        return self.weighted.rows

    @property
    def channel_axis(self) -> int:
        """Of its input and its result."""
        return 1 if self.node.options.get("input_layout") == "nchw" else -1

    @property
    def groups(self) -> int:
        return int(self.node.options.get("groups", 1))

    def places(self) -> dict[Value, Place]:
        """Where its operands and its result are found in any translation."""
        operands = {x: Place(Key.of(self.node), self.node.inputs.index(x)) for x in self.operands}
        return operands | {self.output: Place(Key.of(self.activation or self.nodes[-1]))}

    def scaled(self, factors: Array, bias: Array | None) -> "Operator":
        """With its weights times `factors`, which cover their first two axes."""
        rows, own = self.rows, factors.reshape(*factors.shape, *(1,) * (len(self.rows.shape) - 2)).astype(np.float32)
        scaled = Derived(np.multiply, "scaled", [rows, Weight.copying(own, "float32")], rows.shape, "float32")
        assert self.weighted is not None
        return replace(self, weighted=self.weighted._replace(rows=scaled), bias=bias, has_new_weights=True)


def graphs_of(translation: Translation) -> list[Graph]:
    """Those outside branches and loops, where examples can watch them."""
    pieces = [step.source.graph for step in translation.steps if isinstance(step, Piece)]
    return [translation.source.graph] if translation.body is None else pieces


class Limits(NamedTuple):
    """What a model's file has that one translation of it does not show."""

    can_save: Callable[[Node], bool] = lambda _: True  # Whether a treatment of the node has a place in the file.
    nested_matmuls: Sequence[str] = ()  # The labels of those in branches and loops, which may not have been reached.
    read_by_branches: Container[str] = ()  # The labels of the nodes whose results they read.


class Structure:
    """Who makes and who reads each value of a model, and its `operators` in the order that they run."""

    def __init__(self, translation: Translation, limits: Limits) -> None:
        graphs, self.inputs = graphs_of(translation), translation.source.graph.inputs
        self.nodes = [node for graph in graphs for node in graph.nodes]
        self.constants = Constants(Graph({}, self.nodes, {}))
        self.makers = {value: node for node in self.nodes for value in node.outputs}
        self.readers: dict[Value, list[Node | None]] = defaultdict(list)  # None stands for whatever is outside.
        for value in (value for graph in graphs for value in graph.outputs.values()):
            self.readers[value].append(None)
        for node in (node for node in self.nodes if node.origin.label in limits.read_by_branches):
            self.readers[node.outputs[0]].append(None)
        self._quantized: set[Value] = set()
        for node in self.nodes:
            for value in node.inputs:
                self.readers[value].append(node)
            if node.op == "dequantize_linear" or (only_rearranges(node) and node.inputs[0] in self._quantized):
                self._quantized.update(node.outputs)
        self._counts, self._can_save = Counter(map(Key.of, self.nodes)), limits.can_save
        self._matmuls = Counter(node.origin.label for node in self.nodes if node.op in _MATMULS)
        inner = [
            n.origin.label
            for p in translation.pieces()
            if p.graph not in graphs
            for n in p.graph.nodes
            if n.op in _MATMULS
        ]
        found = [
            *self._find_operators(),
            *(Operator(Kind.UNSEEN, label, "matmul") for label in (*inner, *limits.nested_matmuls)),
        ]
        self.operators = list({(o.label, o.op if o.nodes else ""): o for o in found}.values())

    def is_treatable(self, node: Node) -> bool:
        return self._counts[Key.of(node)] == 1 and self._can_save(node)

    def only_reader(self, value: Value, *ops: str) -> Node | None:
        """Past the reshape by which an importer gives a result its own rank again."""
        first, *others = self.readers[value] or [None]
        if first is None or others:
            return None
        if first.op == "reshape" and first.origin.label == self.makers[value].origin.label:
            return self.only_reader(first.outputs[0], *ops)
        return first if first.op in ops and self.is_treatable(first) else None

    def vector(self, value: Value, size: int) -> Array | None:
        """A constant with a number for each of `size` channels along the last axis."""
        weight = self.constants.weight(value)
        fits = weight is not None and weight.shape in ((size,), (1, size)) and value not in self._quantized
        return weight.array().reshape(-1).astype(np.float32) if weight and fits else None

    def _find_operators(self) -> Iterator[Operator]:
        with_weights = {node: found for node in self.nodes if (found := self._weighted(node))}
        # The values that are in int8 if every operator so far has fixed scales.
        reached = {value for value in self.inputs.values() if value.data_type == "float32"}
        reached.update(value for found in with_weights.values() for value in found.operands)
        for node in (node for node in reversed(self.nodes) if node.op in MOVING and node.outputs[0] in reached):
            reached.add(node.inputs[0])
        absorbed: set[Node | None] = set()
        for node in self.nodes:
            if node.op in MOVING and node.inputs[0] in reached:
                reached.update(node.outputs)
            found = None if node in absorbed else with_weights.get(node) or self._unweighted(node, reached)
            if found is not None and found.kind in (Kind.MATMUL, Kind.CONVOLUTION, Kind.BETWEEN):
                found = self._with_activation(found)
                reached.add(found.output)
                absorbed.update(found.nodes, [found.activation])
            yield from filter(None, [found])

    def _weighted(self, node: Node) -> Operator | None:
        label, unseen = node.origin.label, Operator(Kind.UNSEEN, node.origin.label, node.op)
        if node.op == "_matmul_packed":
            return None if node.options["accuracy_level"] == INT8_ACTIVATIONS else unseen
        if (found := weighted(node, self.constants)) is None or not self._quantized.isdisjoint(node.inputs):
            return None
        if self.constants.weight(found.operand) is not None:  # A fixed lookup, as of positions, is done only once.
            return None
        if not self.is_treatable(node) or self._matmuls[label] > 1:
            return unseen
        count, is_table = found.rows.shape[0], found.kind is Kind.TABLE
        operator = Operator(
            found.kind, label, node.op, [node], () if is_table else node.inputs[:1], found.laid_out("oihw")
        )
        if node.op == "matmul":
            after = self.only_reader(node.outputs[0], "add")
            for position, value in enumerate(after.inputs if after else ()):
                if value.rank == 1 and (bias := self.vector(value, count)) is not None:
                    return replace(operator, bias=bias, bias_node=after, bias_position=position)
            return operator
        bias = self.vector(node.inputs[2], count) if node.inputs[2:] else None
        if (node.inputs[2:] and bias is None) or any(node.options.get(name, 1) != 1 for name in ("alpha", "beta")):
            return unseen
        if node.op != "conv2d":
            return replace(operator, bias=bias)
        before = self.makers.get(node.inputs[0])
        is_reshaped = before is not None and (before.op, before.origin.label) == ("reshape", label)
        return self._with_batch_norm(replace(operator, bias=bias, is_one_row_high=is_reshaped))

    def _with_batch_norm(self, conv: Operator) -> Operator:
        """No integer kernel has one."""
        norm = self.only_reader(conv.output, "batch_normalization")
        if norm is None or norm.data_type != "float32" or norm.options["axis"] != conv.channel_axis % 4:
            return conv
        found = {role: self.vector(value, conv.rows.shape[0]) for role, value in zip(norm.roles[1:], norm.inputs[1:])}
        if len(given := {role: values for role, values in found.items() if values is not None}) < len(found):
            return conv
        factors = given.get("scale", 1) / np.sqrt(given["variance"] + np.float32(norm.options["epsilon"]))
        bias = given.get("bias", 0) + ((0 if conv.bias is None else conv.bias) - given["mean"]) * factors
        return replace(conv.scaled(factors[:, None], bias), nodes=[conv.node, norm])

    def _unweighted(self, node: Node, reached: set[Value]) -> Operator | None:
        operator = functools.partial(Operator, label=node.origin.label, op=node.op, nodes=[node])
        if node.data_type not in FLOATS:
            return None
        if node.op in _MATMULS:
            is_plain = self._matmuls[node.origin.label] == 1 and self._quantized.isdisjoint(node.inputs)
            return operator(Kind.OTHER_MATMUL, operands=node.inputs[:2]) if is_plain else None
        if node.op not in KEEPING_SCALE | _ARITHMETIC | _RESCALING or not self.is_treatable(node):
            return None
        varying = [value for value in node.inputs if self.constants.weight(value) is None]
        return operator(Kind.BETWEEN, operands=node.inputs) if varying and reached.issuperset(varying) else None

    def _with_activation(self, operator: Operator) -> Operator:
        after = self.only_reader(operator.output, "clamp", "relu")
        is_absorbed = after is not None and operator.op not in KEEPING_SCALE and bounds(after)[0] == 0
        return replace(operator, activation=after) if is_absorbed else operator


def bounds(node: Node) -> tuple[float, float]:
    """Those of a relu or a clamp."""
    if node.op == "relu":
        return 0.0, math.inf
    lowest, highest = node.options["min_value"], node.options["max_value"]
    return -math.inf if lowest is None else lowest, math.inf if highest is None else highest
