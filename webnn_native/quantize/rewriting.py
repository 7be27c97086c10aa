"""The pass that applies a recipe. Its results are ordinary operators, which every backend and format takes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from ..errors import NotSupportedError
from ..ir.data_types import Array
from ..ir.graph import Graph, Node, Origin, Value
from ..ir.weights import Weight
from ..ops import MLOperand
from ..passes.analysis.constants import transpose_of
from ..passes.optimize.dead_code import without_dead_nodes
from ..passes.optimize.precision.graph_writer import GraphWriter
from ..passes.optimize.precision.integers import INT8_ACTIVATIONS, IntegerWeights
from .recipe import GATES, ROUNDED, Key, Place, QuantizationParameters, Recipe, Treatment

_T = TypeVar("_T")
_NEW_WEIGHTS: dict[str, dict[str, Any]] = {"conv2d": {"filter_layout": "oihw"}, "gemm": {"b_transpose": True}}


class Writer(ABC, Generic[_T]):
    """What a treatment means. A subclass only spells the operators: for our IR, or for the file that is saved."""

    def __init__(self) -> None:
        self._shared: dict[Hashable, _T] = {}
        self._grids: dict[Hashable, QuantizationParameters] = {}

    def treat(self, t: Treatment, op: str, given: Sequence[_T]) -> _T:
        inputs = dict(enumerate(given)) | {position: self.array(values) for position, values in t.constants.items()}
        inputs |= {position: self._rounded(inputs[position], grid) for position, grid in t.operands.items()}
        if t.passes_on is not None:
            y = inputs[t.passes_on]
        elif op == "gather":
            assert isinstance(t.weights, IntegerWeights)
            y = self.cast(self._smoothed(self.look_up(t.weights, inputs[1]), t), "float32", t.data_type)
        elif t.linear is not None:
            y = self._linear(inputs[0], *t.linear)
        elif t.mean_over:
            y = self.mean(inputs[0], t.mean_over)
        else:
            y = self._with_weights(t, op, inputs | {0: self._smoothed(inputs[0], t)})
        return y if t.result is None else self._rounded(y, t.result)

    def is_same(self, new: _T, old: _T) -> None:
        """Says that a value has another name now."""
        if (grid := self._grids.get(self.identity(old))) is not None:
            self._grids[self.identity(new)] = grid

    def _with_weights(self, t: Treatment, op: str, inputs: dict[int, _T]) -> _T:
        bias = None
        if isinstance(t.bias, IntegerWeights):
            bias = self.dequantized(*t.bias, axis=0)
        elif t.bias is not None:
            bias = self.array(t.bias.astype(t.data_type))
        if isinstance(t.weights, IntegerWeights) and len(t.weights.integers.shape) == 3:
            y = self.packed_matmul(inputs[0], t.weights)
        else:
            inputs |= {} if t.weights is None else {1: self._weights(t, op)}
            if bias is not None and op != "matmul":
                inputs[2], bias = bias, None
            y = self.again(inputs, t.weights is not None)
        return y if bias is None else self.binary("add", y, bias)

    def _weights(self, t: Treatment, op: str) -> _T:
        def laid_out(rows: Weight) -> Weight:
            return transpose_of(rows) if op == "matmul" else self.filter(rows, t) if op == "conv2d" else rows

        assert t.weights is not None
        if isinstance(t.weights, Weight):
            return self.cast(self.constant(laid_out(t.weights)), t.weights.data_type, t.data_type)
        integers, scales = t.weights
        if t.is_tied and op == "matmul":
            floats = self.transposed(self.dequantized(integers, scales, axis=0))
        else:
            floats = self.dequantized(laid_out(integers), scales, axis=int(op == "matmul"))
        return self.cast(floats, "float32", t.data_type)

    def _smoothed(self, x: _T, t: Treatment) -> _T:
        def smooth() -> _T:
            shifted = x if t.shift is None else self.binary("sub", x, self.array(t.shift))
            return shifted if t.factors is None else self.binary("mul", shifted, self.array(t.factors))

        return self._once((self.identity(x), id(t.shift), id(t.factors)), smooth)

    def _linear(self, x: _T, alpha: float, beta: float) -> _T:
        def number(value: float) -> _T:
            grid = QuantizationParameters.spanning(min(value, 0), max(value, 0))
            return self._rounded(self.array(np.array(value, np.float32)), grid)

        before_clipping = QuantizationParameters.spanning(min(-beta, 0), max(1 - beta, 0))
        return self.binary("add", self._rounded(self.binary("mul", x, number(alpha)), before_clipping), number(beta))

    def _rounded(self, x: _T, grid: QuantizationParameters) -> _T:
        if self._grids.get(self.identity(x)) == grid:
            return x
        y = self._once((self.identity(x), grid), lambda: self.round_to(x, grid))
        self._grids[self.identity(y)] = grid
        return y

    def _once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def array(self, values: Array) -> _T:
        return self.constant(Weight.copying(values, values.dtype.name))

    def filter(self, rows: Weight, t: Treatment) -> Weight:
        return rows

    @abstractmethod
    def again(self, inputs: Mapping[int, _T], has_new_weights: bool) -> _T:
        """The node itself on these inputs. A gemm's new weights are transposed."""

    @abstractmethod
    def identity(self, x: _T) -> Hashable: ...
    @abstractmethod
    def constant(self, weight: Weight) -> _T: ...
    @abstractmethod
    def binary(self, op: str, left: _T, right: _T) -> _T: ...
    @abstractmethod
    def cast(self, x: _T, own: str, wanted: str) -> _T: ...
    @abstractmethod
    def transposed(self, matrix: _T) -> _T: ...
    @abstractmethod
    def mean(self, x: _T, axes: Sequence[int]) -> _T: ...
    @abstractmethod
    def round_to(self, x: _T, grid: QuantizationParameters) -> _T: ...
    @abstractmethod
    def dequantized(self, integers: Weight, scales: Weight, axis: int) -> _T: ...
    @abstractmethod
    def look_up(self, table: IntegerWeights, indices: _T) -> _T: ...
    @abstractmethod
    def packed_matmul(self, x: _T, weights: IntegerWeights) -> _T: ...


def apply_recipe(graph: Graph, recipe: Recipe, gates: Value | None = None) -> Graph:
    """The result also has those of the watched values that this graph makes, and `gates` for an input."""
    counts = Counter(map(Key.of, graph.nodes))
    for key in (key for key in (*recipe.treatments, *recipe.gated) if counts[key] > 1):
        raise NotSupportedError(f"{key.label!r} was calibrated as one {key.op}, and is several at these shapes")
    w = _NodeWriter(recipe, gates)
    rewritten = w.b.rewrite(graph, w.visit)
    inputs = {**graph.inputs, **({} if gates is None else {GATES: gates})}
    return without_dead_nodes(Graph(inputs, rewritten.nodes, {**rewritten.outputs, **w.watched}))


class _NodeWriter(Writer[MLOperand]):
    _node: Node

    def __init__(self, recipe: Recipe, gates: Value | None) -> None:
        super().__init__()
        self._parts, self._recipe, self._gates = GraphWriter(), recipe, gates
        self.b = self._parts.b
        self.watched: dict[str, Value] = {}
        self._names = {place: name for name, place in recipe.watched.items()}
        self._gate_of = {key: index for index, key in enumerate(recipe.gated)}

    def visit(self, node: Node) -> Sequence[Value]:
        key, b, self._node = Key.of(node), self.b, node

        def treated(t: Treatment) -> MLOperand:
            return self.treat(t, node.op, [b.operand(value) for value in node.inputs])

        t = self._recipe.treatments.get(key)
        results = b.keep(node) if t is None else [treated(t)._value]
        if key in self._gate_of and self._gates is not None:
            y, gate = b.operand(results[0]), b.slice(b.operand(self._gates), [self._gate_of[key]], [1])
            b.origin = replace(node.origin, precision=self._recipe.gated_precisions.get(key.label))
            results = [(y + (treated(self._recipe.gated[key]) - y) * b.cast(b.reshape(gate, ()), y.data_type))._value]
        for position, value in [*enumerate(node.inputs), (None, results[0])] if self._names else ():
            if (name := self._names.get(Place(key, position))) is not None:
                self.watched[name] = b.identity(b.operand(value))._value
        return results

    def again(self, inputs: Mapping[int, MLOperand], has_new_weights: bool) -> MLOperand:
        node = self._node
        if node.op == "concat":
            return self.b.concat(list(inputs.values()), node.options["axis"])
        roles = (*node.roles, "c" if node.op == "gemm" else "bias")
        layouts = _NEW_WEIGHTS if has_new_weights else {}
        operands = {roles[position]: x for position, x in inputs.items()}
        return self.b.call(node.op, **{**node.options, **layouts.get(node.op, {}), **operands})[0]

    def identity(self, x: MLOperand) -> Hashable:
        return x._value

    def constant(self, weight: Weight) -> MLOperand:
        return self._parts.constant(weight)

    def binary(self, op: str, left: MLOperand, right: MLOperand) -> MLOperand:
        return self.b.call(op, a=left, b=right)[0]

    def cast(self, x: MLOperand, own: str, wanted: str) -> MLOperand:
        return self._parts.cast(x, wanted)

    def transposed(self, matrix: MLOperand) -> MLOperand:
        return self.b.transpose(matrix)

    def mean(self, x: MLOperand, axes: Sequence[int]) -> MLOperand:
        return self.b.reduce_mean(x, axes=axes, keep_dimensions=True)

    def round_to(self, x: MLOperand, grid: QuantizationParameters) -> MLOperand:
        b, own, shape = self.b, self.b.origin, (1,) * len(x.shape)
        parameters = (
            b.constant(np.full(shape, grid.scale, np.float32)),
            b.constant(np.full(shape, grid.zero_point, "B")),
        )
        # They are operators of their own, which an integer NPU may leave to the CPU at the model's ends.
        for op in ("quantize_linear", "dequantize_linear"):
            b.origin = Origin(op, own.label + ROUNDED, "exact", imported=True)
            x = getattr(b, op)(x, *parameters)
        b.origin = own
        return x

    def dequantized(self, integers: Weight, scales: Weight, axis: int) -> MLOperand:
        shape = tuple(size if index == axis else 1 for index, size in enumerate(integers.shape))
        return self._parts.dequantized(integers, scales.reshaped(shape))

    def look_up(self, table: IntegerWeights, indices: MLOperand) -> MLOperand:
        # Only the lookup is credited to the model's operator, whose placement then shows the type of the table.
        start, own = len(self.b.nodes), self.b.origin
        self.b.origin = Origin("dequantize_linear", f"{own.label}/dequantized", imported=True)
        rows = self._parts.look_up(table, indices)
        first, *others = self.b.nodes[start:]
        self.b.discard_from(start)
        for node in (replace(first, origin=own), *others):
            self.b.keep(node)
        return rows

    def packed_matmul(self, x: MLOperand, weights: IntegerWeights) -> MLOperand:
        return self.b._matmul_packed(
            x, self.constant(weights.integers), self.constant(weights.scales), 4, INT8_ACTIVATIONS
        )
