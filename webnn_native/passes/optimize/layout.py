"""Moves images to channels-last. The transposes that this takes are pushed through the graph until they cancel."""

from collections.abc import Sequence
from typing import Any

from ...ir import windows
from ...ir.data_types import NIBBLES
from ...ir.graph import Graph, Node, Value
from ...ops import MLOperand
from ..legalize.ranks import ELEMENTWISE
from ..rewriter import Rewriter
from .movement import cancel_movement

_TO_LAST = windows.permutation("nchw", "nhwc")
_TO_FIRST = windows.permutation("nhwc", "nchw")
_ITEM_FOR_EACH_AXIS = ("beginning_padding", "ending_padding", "starts", "sizes", "strides")
_BROADCASTING = ELEMENTWISE | {"quantize_linear", "dequantize_linear"}


def channels_last(graph: Graph) -> Graph:
    mover = _Mover()
    for node in graph.nodes:
        mover.visit(node)
    outputs = {name: mover.as_written(value) for name, value in graph.outputs.items()}
    return cancel_movement(mover.finish(outputs, graph.inputs))


class _Mover(Rewriter):
    """Holds each value as it was written, or channels-last, or both. The other form is made when it is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[Value, MLOperand] = {}
        self._last: dict[Value, MLOperand] = {}
        self._producers: dict[Value, Node] = {}

    def as_written(self, value: Value) -> MLOperand:
        if value not in self._written and value in self._last:
            self._written[value] = self._permuted(self._last[value], _TO_FIRST)
        return self._written.get(value) or self.operand(value)

    def visit(self, node: Node) -> None:
        self.origin = node.origin
        self._producers.update(dict.fromkeys(node.outputs, node))
        source = node.inputs[0] if node.inputs else None
        if node.op == "transpose" and source in self._last and source not in self._written:
            order = [_TO_FIRST[axis] for axis in node.options["permutation"]]
            self._written[node.outputs[0]] = self._permuted(self._last[source], order)
        elif node.op == "transpose" and node.options["permutation"] == _TO_FIRST:
            self._last[node.outputs[0]] = self.as_written(node.inputs[0])
        elif (arguments := self._arguments_channels_last(node)) is None:
            self.accept(node.with_inputs(tuple(self.as_written(value)._value for value in node.inputs)))
        elif node.op.startswith("reduce_") and not node.options["keep_dimensions"]:
            kept = [axis for axis in _TO_LAST if axis not in node.options["axes"]]
            (reduced,) = self.call(node.op, **arguments)
            self._written[node.outputs[0]] = self._permuted(reduced, [kept.index(axis) for axis in sorted(kept)])
        else:
            self._last.update(zip(node.outputs, self.call(node.op, **arguments)))

    def _arguments_channels_last(self, node: Node) -> dict[str, Any] | None:
        """The node's arguments for images that are channels-last, or None if it is to stay as it is."""
        op, options = node.op, node.options
        layout_option = "input_layout" if "input_layout" in options else "layout"
        if options.get(layout_option) == "nchw" or (op == "resample2d" and sorted(options["axes"]) == [2, 3]):
            image = node.inputs[0]
            arguments = node.arguments(lambda value: self._as_last(value) if value is image else self.as_written(value))
            if op == "resample2d":
                return arguments | {"axes": [_TO_FIRST[axis] for axis in options["axes"]]}
            if "filter" in arguments:
                kernel = self._filter(node.input("filter"), windows.permutation(options["filter_layout"], "ohwi"))
                arguments |= {"filter": kernel, "filter_layout": "ohwi"}
            return arguments | {layout_option: "nhwc"}
        if not any(value in self._last and value not in self._written for value in node.inputs):
            return None
        if (
            op in _BROADCASTING
            and node.rank == 4
            and not any(value.data_type in NIBBLES for value in (*node.inputs, *node.outputs))
        ):
            return node.arguments(self._as_last)
        if op in ("concat", "cumulative_sum", "softmax", "split"):
            return node.arguments(self._as_last) | {"axis": _TO_FIRST[options["axis"]]}
        if op == "batch_normalization":
            return node.arguments(lambda v: self._as_last(v) if v.rank == 4 else self.as_written(v)) | {
                "axis": _TO_FIRST[options["axis"]]
            }
        if op in ("pad", "slice"):
            moved = {
                name: [options[name][axis] for axis in _TO_LAST] for name in _ITEM_FOR_EACH_AXIS if name in options
            }
            return node.arguments(self._as_last) | moved
        if op.startswith("reduce_") or op == "reverse":
            return node.arguments(self._as_last) | {"axes": sorted(_TO_FIRST[axis] for axis in options["axes"])}
        return None

    def _as_last(self, value: Value) -> MLOperand:
        if value in self._last:
            return self._last[value]
        x = self.as_written(value)
        if value.rank < 4:
            return (
                x
                if value.rank == 0
                else self._permuted(self.reshape(x, (1,) * (4 - value.rank) + value.shape), _TO_LAST)
            )
        self._written[value], self._last[value] = x, self._quantized_as_last(value) or self._permuted(x, _TO_LAST)
        return self._last[value]

    def _quantized_as_last(self, value: Value) -> MLOperand | None:
        """An image is transposed before it is quantised, so that nothing comes between that and its convolution."""
        second = self._producers.get(value)
        first = second and second.op == "dequantize_linear" and self._producers.get(second.inputs[0])
        if not second or not first or first.op != "quantize_linear":
            return None
        user, x = self.origin, self._permuted(self.as_written(first.inputs[0]), _TO_LAST)
        for node in (first, second):
            self.origin = node.origin
            parameters = (self._permuted(self.as_written(operand), _TO_LAST) for operand in node.inputs[1:])
            (x,) = self.call(node.op, **dict(zip(node.roles, (x, *parameters))))
        self.origin = user
        return x

    def _filter(self, value: Value, order: tuple[int, ...]) -> MLOperand:
        """A quantised filter is transposed before it is dequantised, so that the two stay next to their convolution."""
        made = self._producers.get(value)
        if made is None or made.op != "dequantize_linear" or made.data_type in NIBBLES:
            return self._permuted(self.as_written(value), order)
        operands = [self._permuted(self.as_written(operand), order) for operand in made.inputs]
        convolution, self.origin = self.origin, made.origin
        result = self.dequantize_linear(*operands)
        self.origin = convolution
        return result

    def _permuted(self, x: MLOperand, order: Sequence[int]) -> MLOperand:
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved != sorted(moved):
            return self.transpose(x, permutation=order)
        shape = tuple(x.shape[axis] for axis in order)
        return x if shape == x.shape else self.reshape(x, shape)
