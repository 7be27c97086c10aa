"""Makes OpenVINO's nodes as the lowerings ask for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...ir import dims
from ...ir.data_types import INTEGER_RANGE, NIBBLES, STORAGE, Array, value_range
from ...ir.dims import Dim
from ...ir.graph import Graph, Node, Value
from .library import import_runtime, tensor_over

# An output of one of OpenVINO's nodes.
Port: TypeAlias = Any
# A float is a float32 scalar, an int an int32 one, and a sequence an int32 vector that may hold dynamic dimensions.
Operand: TypeAlias = Port | Value | Array | float | Sequence[Dim]
Lowering: TypeAlias = Callable[..., Port | list[Port]]

ELEMENT_TYPES = {
    "float32": "f32", "float16": "f16", "int32": "i32", "uint32": "u32", "int64": "i64", "uint64": "u64",
    "int8": "i8", "uint8": "u8", "int4": "i4", "uint4": "u4",
}  # fmt: skip
MATMULS = ("conv2d", "conv_transpose2d", "gemm", "matmul", "_attention")
# Inside the model. The CPU plug-in computes the first two in these types whatever it is told.
_HELD_AS = {"float16": "float32", "int64": "int32", "int4": "int8", "uint4": "uint8"}


def held_type(data_type: str) -> str:
    return _HELD_AS.get(data_type, data_type)


@functools.cache
def _factory(opset: int) -> Any:
    return import_runtime().utils.node_factory.NodeFactory(f"opset{opset}").factory


class Emitter:
    def __init__(self, graph: Graph, *, rounds_float16: bool, integer_kernels: bool) -> None:
        self.rounds_float16, self.integer_kernels = rounds_float16, integer_kernels
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        self.varying = set(graph.inputs.values())  # What OpenVINO cannot fold.
        for node in graph.nodes:
            if node.dimension_names() or not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)
        self.lent: list[Array] = []  # Memory that the model reads, and does not hold.
        self._ov = import_runtime()
        self._ports: dict[Value, Port] = {}
        self._squeezed: dict[tuple[Port, tuple[int, ...]], Port] = {}
        self._shared: dict[Hashable, Port] = {}
        self._symbols = {name: self._ov.Symbol() for name in graph.dimension_names()}
        self._sources = dims.name_sources({name: value.shape for name, value in graph.inputs.items()})
        self.parameters = {name: self._parameter(value) for name, value in graph.inputs.items()}
        for name, value in graph.inputs.items():
            self.bind(value, self.convert(self.parameters[name].output(0), held_type(value.data_type)))

    def bind(self, value: Value, port: Port) -> None:
        self._ports[value] = port

    def maker(self, value: Value, *ops: str) -> Node | None:
        node = self._makers.get(value)
        return node if node is not None and node.op in ops else None

    def port(self, operand: Operand) -> Port:
        """A value comes in its held type."""
        if isinstance(operand, Value):
            if operand not in self._ports:
                self.bind(operand, self.stored(operand))
            port = self._ports[operand]
            if port.get_element_type() == self._ov.Type.boolean:  # OpenVINO drops a Convert here, and then fails.
                return self.op("Select", port, *(np.array(n, np.uint8) for n in (1, 0)))
            return self.convert(port, held_type(operand.data_type))
        if isinstance(operand, int | float):
            operand = np.array(operand, np.int32 if isinstance(operand, int) else np.float32)
        if isinstance(operand, np.ndarray):
            return self._ov.op.Constant(operand).output(0)
        return self._integers(tuple(operand)) if isinstance(operand, Sequence) else operand

    def stored(self, constant: Value, shape: Sequence[int] | None = None, data_type: str | None = None) -> Port:
        """A constant in its own memory and type, with 4-bit values packed. Its bytes may be read as another tensor."""
        weight, data_type = constant.weight, data_type or constant.data_type
        assert weight is not None
        sizes = list(weight.shape if shape is None else shape)
        data = self.once(weight, weight.stored_bytes)
        self.lent.append(data)
        tensor = tensor_over(data, self._ov.Shape(sizes), self._type(data_type))
        return self._ov.op.Constant(tensor, shared_memory=True).output(0)

    def boolean(self, value: Value) -> Port:
        port = self._ports.get(value)
        if port is not None and port.get_element_type() == self._ov.Type.boolean:
            return port
        return self.op("NotEqual", value, np.array(0, np.uint8))

    def convert(self, operand: Operand, data_type: str) -> Port:
        port = self.port(operand)
        if port.get_element_type() == self._type(data_type):
            return port
        return self.op("Convert", port, destination_type=ELEMENT_TYPES[data_type])

    def filled(self, number: float, data_type: str) -> Port:
        return self.port(np.array(number, STORAGE[held_type(data_type)]))

    def reshape(self, operand: Operand, shape: Sequence[Dim]) -> Port:
        return self.op("Reshape", operand, shape, special_zero=False)

    def unsqueeze(self, operand: Operand, axes: Sequence[int]) -> Port:
        port = self.op("Unsqueeze", operand, axes)
        self._squeezed[port, tuple(axes)] = self.port(operand)
        return port

    def squeeze(self, operand: Operand, axes: Sequence[int]) -> Port:
        """With dynamic dimensions OpenVINO keeps a pair that undo each other, and changes the layout around them."""
        port = self.port(operand)
        known = self._squeezed.get((port, tuple(axes)))
        return self.op("Squeeze", port, axes) if known is None else known

    def rounded_here(self, x: Operand) -> Port:
        """Changes no float, but stops a rewrite across it, such as of `(x - a) * b` into `x * b - a * b`."""
        return self.op("Maximum", -math.inf, x)

    def copied(self, x: Value) -> Value:
        """The same numbers, in memory of their own."""
        copy = Value(x.shape, x.data_type)
        self.bind(copy, self.op("Maximum", self.filled(value_range(held_type(x.data_type))[0], x.data_type), x))
        self.varying.add(copy)
        return copy

    def absolute(self, x: Operand) -> Port:
        """OpenVINO moves the Abs of a vector in front of the Concat that made it, even if that has other readers."""
        port = self.port(x)
        if port.get_partial_shape().rank.get_length() == 1:
            is_float = port.get_element_type().is_real()
            port = self.rounded_here(port) if is_float else self.op("Maximum", INTEGER_RANGE["int32"][0], port)
        return self.op("Abs", port)

    def divide(self, a: Value, b: Value) -> Port:
        """Of floats."""
        if a not in self.varying:
            return self.op("Divide", a, b)
        # Without the mark OpenVINO multiplies by the reciprocal, and `floor(123 / 41)` is 2. With it, a Divide with
        # a constant operand becomes a product if it is fused into the kernel before, so it must not be.
        node = self.node("Divide", a if b in self.varying else self.rounded_here(a), b)
        node.get_rt_info()["nonconvertable_divide_0"] = ""
        return node.output(0)

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> Port:
        return self.node(op, *inputs, **attributes).output(0)

    def node(self, op: str, *inputs: Operand, opset: int = 15, **attributes: Any) -> Any:
        listed = {name: list(value) if isinstance(value, tuple) else value for name, value in attributes.items()}
        return _factory(opset).create(op, [self.port(operand) for operand in inputs], listed)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _type(self, data_type: str) -> Any:
        return getattr(self._ov.Type, ELEMENT_TYPES[data_type])

    def _parameter(self, value: Value) -> Any:
        """Dimensions of one name share a symbol, by which OpenVINO knows that they are equal."""
        shape = [self._ov.Dimension(dim if isinstance(dim, int) else -1) for dim in value.shape]
        for dim, dimension in zip(value.shape, shape):
            if dim in self._symbols:
                dimension.set_symbol(self._symbols[str(dim)])
        stored_type = held_type(value.data_type) if value.data_type in NIBBLES else value.data_type
        return self._ov.op.Parameter(self._type(stored_type), self._ov.PartialShape(shape))

    def _integers(self, values: tuple[Dim, ...]) -> Port:
        if all(isinstance(value, int) for value in values):
            return self.port(np.array(values, np.int32))
        if len(values) > 1:
            return self.once(values, lambda: self.op("Concat", *([value] for value in values), axis=0))
        return self.once(
            values, lambda: dims.fold(values[0], lambda n: _Size(self, self.port([n])), self._size_named).port
        )

    def _size_named(self, name: str) -> _Size:
        source, axis = self._sources[name]

        def read() -> Port:
            return self.op(
                "Gather", self.op("ShapeOf", self.parameters[source].output(0), output_type="i32"), [axis], 0
            )

        return _Size(self, self.once(name, read))


class _Size:
    """A one-element tensor, whose arithmetic becomes nodes."""

    def __init__(self, emitter: Emitter, port: Port) -> None:
        self._e, self.port = emitter, port

    def __add__(self, other: _Size) -> _Size:
        return _Size(self._e, self._e.op("Add", self.port, other.port))

    def __mul__(self, other: _Size) -> _Size:
        return _Size(self._e, self._e.op("Multiply", self.port, other.port))

    def __floordiv__(self, other: _Size) -> _Size:
        return _Size(self._e, refined_quotient(self._e, self.port, other.port, floors=True))


def refined_quotient(e: Emitter, a: Operand, b: Operand, *, floors: bool) -> Port:
    """The CPU divides integers in float32. Dividing what is left over too makes that exact for divisors below 2**23."""
    estimate = e.op("Divide", a, b, m_pythondiv=floors)
    rest = e.op("Subtract", a, e.op("Multiply", estimate, b))
    return e.op("Add", estimate, e.op("Divide", rest, b, m_pythondiv=floors))


def direct(op: str, **attributes: Any) -> Lowering:
    """For an operator whose operands come in OpenVINO's order, and whose options have the names of its attributes."""

    def lower(e: Emitter, **arguments: Any) -> Port:
        operands = [argument for argument in arguments.values() if isinstance(argument, Value)]
        options = {name: value for name, value in arguments.items() if not isinstance(value, Value)}
        return e.op(op, *operands, **options, **attributes)

    return lower
