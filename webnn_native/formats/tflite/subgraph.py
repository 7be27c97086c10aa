"""A legal graph as a list of TFLite operators."""

from collections import Counter
from typing import NamedTuple

from ...ir import dims
from ...ir.data_types import STORAGE
from ...ir.graph import Graph
from ...passes.optimize.precision.halving import halved
from .emitter import Emitter, Operator, Tensor, like
from .lowerings import lower_node

# The kernel starts its sum from the bias, which rounds differently. Below this size that buys nothing.
_LEAST_MERGED_ELEMENTS = 64
_VIEWING = ("BITCAST", "RESHAPE")
_IN_PLACE = ("ADD", "DIV", "MUL", "SUB")


class Subgraph(NamedTuple):
    graph: Graph
    inputs: dict[str, Tensor]
    operators: list[Operator]
    outputs: dict[str, Tensor]

    def fed_sizes(self) -> list[Tensor]:
        """The inputs that follow the graph's own, if it has dynamic dimensions."""
        read = dict.fromkeys(tensor for operator in self.operators for tensor in operator.inputs)
        return [tensor for tensor in read if tensor and tensor.formulas]


def emit(graph: Graph) -> Subgraph:
    e = Emitter()
    inputs = {name: Tensor(value.shape, STORAGE[value.data_type].name) for name, value in graph.inputs.items()}
    for name, value in graph.inputs.items():
        e.bind(value, inputs[name])
    for node in graph.nodes:
        for value, tensor in zip(node.outputs, lower_node(e, node), strict=True):
            e.bind(value, tensor)
    outputs: dict[str, Tensor] = {}
    taken = set(inputs.values())
    for name, value in graph.outputs.items():
        tensor = e.cast(e.plain(value), value.data_type)
        outputs[name] = e.reshape(tensor, tensor.shape) if tensor in taken or tensor.weight is not None else tensor
        taken.add(outputs[name])
    operators = _live(_merged(_live(e.operators, outputs), outputs), outputs)
    return Subgraph(graph, inputs, _without_overwriting(operators, outputs), outputs)


def with_halved_weights(subgraph: Subgraph) -> Subgraph:
    """Weights in float16, each behind a DEQUANTIZE, which is how TFLite's converter stores them."""
    operators, widened = [], {}
    for operator in subgraph.operators:
        for tensor in operator.inputs:
            if tensor and tensor.weight and tensor not in widened and (half := halved(tensor.weight)):
                widened[tensor] = like(tensor)
                operators.append(Operator("DEQUANTIZE", [Tensor(tensor.shape, "float16", half)], [widened[tensor]], {}))
        operators.append(
            operator._replace(inputs=[tensor and widened.get(tensor, tensor) for tensor in operator.inputs])
        )
    return subgraph._replace(operators=operators)


def _live(operators: list[Operator], outputs: dict[str, Tensor]) -> list[Operator]:
    needed: set[Tensor | None] = set(outputs.values())
    live = []
    for operator in reversed(operators):
        if not needed.isdisjoint(operator.outputs):
            live.append(operator)
            needed.update(operator.inputs)
    return live[::-1]


def _readers(operators: list[Operator], outputs: dict[str, Tensor]) -> Counter[Tensor | None]:
    return Counter([*(tensor for operator in operators for tensor in operator.inputs), *outputs.values()])


def _without_overwriting(operators: list[Operator], outputs: dict[str, Tensor]) -> list[Operator]:
    """Copies a view of integers before arithmetic on it, if what it views has other readers.

    TFLite's own arithmetic writes over an operand that nothing else reads. Its planner looks at the view and at the
    first tensor in that memory, and misses the readers of those between. Floats are safe: XNNPACK computes them.
    """
    readers, safe = _readers(operators, outputs), []
    views: set[Tensor | None] = set()
    for operator in operators:
        inputs = list(operator.inputs)
        if operator.code in _VIEWING and (readers[inputs[0]] > 1 or inputs[0] in views):
            views.update(operator.outputs)
        for index, tensor in enumerate(inputs) if operator.code in _IN_PLACE else ():
            if tensor and tensor in views and tensor.type in ("int32", "int64"):
                inputs[index] = copy = like(tensor)
                safe.append(Operator("CAST", [tensor], [copy], {}, operator.origin))
        safe.append(operator._replace(inputs=inputs))
    return safe


def _merged(operators: list[Operator], outputs: dict[str, Tensor]) -> list[Operator]:
    """Lets a matmul add its own bias, and read its second operand transposed."""
    makers: dict[Tensor | None, Operator] = {tensor: operator for operator in operators for tensor in operator.outputs}
    readers = _readers(operators, outputs)

    def merged(operator: Operator) -> Operator:
        if operator.outputs[0].type != "float32":
            return operator
        if operator.code == "ADD" and not dims.exceeds(_LEAST_MERGED_ELEMENTS, dims.product(operator.outputs[0].shape)):
            for product, bias in (operator.inputs, operator.inputs[::-1]):
                made = makers.get(product)
                bare = made and made.code == "FULLY_CONNECTED" and made.inputs[2] is None and readers[product] == 1
                if made and bare and bias and bias.weight and bias.shape == made.outputs[0].shape[-1:]:
                    return made._replace(inputs=[*made.inputs[:2], bias], outputs=operator.outputs)
        if operator.code == "BATCH_MATMUL" and (made := makers.get(operator.inputs[1])) and made.code == "TRANSPOSE":
            source, order = made.inputs
            assert source and order and order.weight
            rank = len(source.shape)
            if order.weight.array().tolist() == [*range(rank - 2), rank - 1, rank - 2]:
                return operator._replace(inputs=[operator.inputs[0], source], options={"adjY": True})
        return operator

    return [merged(operator) for operator in operators]
