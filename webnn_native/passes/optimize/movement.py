"""Collapses runs of reshapes and transposes, so that data is moved once at most, or not at all."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ...ir.dims import Shape
from ...ir.graph import Graph, Node, Value
from ...ops import MLOperand
from ..rewriter import Rewriter
from .dead_code import prune

_ACTIVATIONS = frozenset({"_gelu_tanh", "_swish", "elu", "gelu", "hard_swish", "leaky_relu", "relu", "sigmoid", "tanh"})


class _View(NamedTuple):
    """A value's elements are those of `base`, with the axes that are longer than 1 taken in `order`."""

    base: Value
    order: tuple[int, ...]

    @property
    def moves(self) -> bool:
        return list(self.order) != sorted(self.order)

    @property
    def sizes(self) -> Shape:
        return tuple(self.base.shape[axis] for axis in self.order)


def cancel_movement(graph: Graph) -> Graph:
    b = Rewriter()
    views: dict[Value, _View] = {}
    same: dict[Value, Value] = {}
    outputs = set(graph.outputs.values())
    readers = Counter([*outputs, *(value for node in graph.nodes for value in node.inputs)])
    for original in graph.nodes:
        node = original.with_inputs(tuple(same.get(value, value) for value in original.inputs))
        result, before = node.outputs[0], views.get(node.inputs[0]) if node.inputs else None
        if node.op in ("reshape", "transpose"):
            view = views[result] = _extended(node, before)
        elif node.op in _ACTIVATIONS and before and before.moves and readers[original.inputs[0]] == 1:
            # It goes ahead of the movement, which may then cancel against what follows.
            early = Value(before.base.shape, result.data_type)
            b.keep(replace(node, inputs=(before.base,), outputs=(early,)))
            view = views[result] = before._replace(base=early)
        else:
            b.keep(node)
            continue
        if not view.moves and view.base.shape == result.shape and result not in outputs:
            same[result] = view.base
        elif view.base is node.inputs[0] and view.moves == (node.op == "transpose"):
            b.keep(node)
        else:
            b.origin = node.origin
            _make(b, view, result.shape)
            b.redirect_last(node.outputs)
    return prune(b.finish(graph.outputs, graph.inputs))


def _long_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def _extended(node: Node, before: _View | None) -> _View:
    source = node.inputs[0]
    axes = _long_axes(source.shape)
    fresh = _View(source, axes)
    if node.op == "reshape":
        only_ones_change = tuple(size for size in node.outputs[0].shape if size != 1) == fresh.sizes
        return before if before and (not before.moves or (only_ones_change and before.sizes == fresh.sizes)) else fresh
    ranks = [axes.index(axis) for axis in node.options["permutation"] if axis in axes]
    moves = ranks != sorted(ranks)
    if before is None or (moves and before.sizes != fresh.sizes):
        before = fresh
    return _View(before.base, tuple(before.order[rank] for rank in ranks)) if moves else before


def _make(b: Rewriter, view: _View, shape: Shape) -> MLOperand:
    x = b.operand(view.base)
    if view.moves:
        ones, long = (axis for axis, size in enumerate(x.shape) if size == 1), iter(view.order)
        if len(shape) == len(x.shape):
            return b.transpose(x, permutation=[next(ones if size == 1 else long) for size in shape])
        x = b.transpose(x, permutation=[*ones, *long])
    return b.reshape(x, shape)
