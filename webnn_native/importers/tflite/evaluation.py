"""Works out, at import, the values that decide shapes, axes and the ends of loops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ... import kernels
from ...ir import dims
from ...ir.data_types import STORAGE, Array
from ...ir.graph import Node, Value
from ...ops.ir_builder import IRBuilder
from ..source import MAX_DECIDING_ELEMENTS, NeedsValues
from .tensors import MAX_DENSE_BYTES, Unsupported

_MAX_COMPUTED_ELEMENTS = 1 << 16

# The arithmetic that converters do on shapes, for arrays of dynamic dimensions.
_ON_NAMES: dict[str, Callable[..., Any]] = {
    "_dimensions": lambda values: np.array(values, object),
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "cast": lambda input, data_type: input,
    "concat": lambda inputs, axis: np.concatenate(inputs, axis),
    "gather": lambda input, indices, axis: np.take(input, np.reshape(dims.numbers(indices.flat), indices.shape), axis),
    "reduce_product": lambda input, axes, keep_dimensions: np.prod(input, axes, keepdims=keep_dimensions),
    "reshape": lambda input, new_shape: input.reshape(new_shape),
    "slice": lambda input, starts, sizes, strides: input[
        tuple(slice(start, start + size, stride) for start, size, stride in zip(starts, sizes, strides))
    ],
    "split": lambda input, splits, axis: np.split(input, np.cumsum(splits)[:-1], axis),
    "where": lambda condition, true_value, false_value: np.where(condition != 0, true_value, false_value),
}


class DependsOnData(Unsupported):
    def __init__(self, what: str = "with a shape, an option or a condition that depends on data") -> None:
        super().__init__(what)


class Evaluator:
    """Runs only the nodes that an asked value depends on, and each once."""

    def __init__(self, b: IRBuilder, inputs: Mapping[str, Value]) -> None:
        self._b = b
        self._names = {value: name for name, value in inputs.items()}
        self._makers: dict[Value, int] = {}
        self._indexed = 0
        self._known: dict[Value, Array] = {}

    def values(self, value: Value) -> Array:
        """An array of objects, if any element is a dynamic dimension."""
        nodes, leaves = self._unknown_behind(value)
        counts = [dims.product(v.shape) for v in (*leaves, *(v for node in nodes for v in node.outputs))]
        limit = MAX_DECIDING_ELEMENTS if leaves else _MAX_COMPUTED_ELEMENTS
        if any(count > limit for count in counts if isinstance(count, int)) or not leaves <= self._names.keys():
            raise DependsOnData
        if not all(isinstance(count, int) for count in counts):
            raise dims.NeedsNumber("it needs values that follow from a tensor of a dynamic size")
        if leaves:
            raise NeedsValues(frozenset(self._names[leaf] for leaf in leaves))
        return self._computed(nodes, value)

    def constant(self, value: Value) -> Array:
        """A value that follows from weights alone, and may be as large as one."""
        nodes = self._unknown_behind(value)[0]
        if any(made.nbytes > MAX_DENSE_BYTES for node in nodes for made in node.outputs):
            raise Unsupported(f"of over {MAX_DENSE_BYTES >> 30} GiB")
        return np.require(self._computed(nodes, value), requirements="C")

    def leaves(self, value: Value) -> set[Value]:
        """The inputs, and the results of steps, that it follows from."""
        return self._unknown_behind(value)[1]

    def rewind(self, count: int) -> None:
        """The builder has given up all but its first `count` nodes."""
        self._indexed = min(self._indexed, count)

    def made_by(self, value: Value, op: str) -> Node | None:
        """The node that makes the value, if it is such an operator."""
        nodes = self._index()
        return nodes[index] if (index := self._makers.get(value)) is not None and nodes[index].op == op else None

    def _index(self) -> Sequence[Node]:
        nodes = self._b.nodes
        for index in range(self._indexed, len(nodes)):
            self._makers.update(dict.fromkeys(nodes[index].outputs, index))
        self._indexed = len(nodes)
        return nodes

    def _computed(self, nodes: list[Node], value: Value) -> Array:
        for node in nodes:
            self._known.update(zip(node.outputs, _run(node, [self._read(v) for v in node.inputs])))
        return self._read(value)

    def _read(self, value: Value) -> Array:
        return self._known[value] if value.weight is None else value.weight.array()

    def _unknown_behind(self, value: Value) -> tuple[list[Node], set[Value]]:
        """The nodes still to run, in order, and the model's inputs that they read."""
        nodes = self._index()
        pending, found, leaves = [value], set(), set()
        while pending:
            value = pending.pop()
            if value.weight is not None or value in self._known:
                continue
            if (maker := self._makers.get(value)) is None:
                leaves.add(value)
            elif maker not in found:
                found.add(maker)
                pending += nodes[maker].inputs
        return [nodes[index] for index in sorted(found)], leaves


def _run(node: Node, inputs: list[Array]) -> list[Array]:
    if node.op != "_dimensions" and all(array.dtype != object for array in inputs) and not node.dimension_names():
        return kernels.evaluate(node, inputs)
    if node.op not in _ON_NAMES or node.outputs[0].data_type not in ("int32", "int64"):
        raise dims.NeedsNumber("it works on shapes in a way that cannot be followed")
    made = _ON_NAMES[node.op](**node.arguments({v: a.astype(object) for v, a in zip(node.inputs, inputs)}.__getitem__))
    results = [np.array(result, object) for result in (made if isinstance(made, list) else [made])]
    return [
        array.astype(STORAGE[value.data_type]) if all(isinstance(item, int) for item in array.flat) else array
        for array, value in zip(results, node.outputs)
    ]
