"""Collects ONNX nodes and tensors as the lowerings ask for them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...ir import dims
from ...ir.data_types import NIBBLES, STORAGE
from ...ir.dims import Dim
from ...ir.graph import Value
from ...ir.weights import Weight
from ...passes.optimize.precision.halving import halved
from ..inlining import goes_inline

# TensorProto.DataType. Naming them here keeps the table importable without the onnx package's start-up time.
ELEMENT_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "bool": 9,
    "float16": 10, "uint32": 12, "uint64": 13, "uint4": 21, "int4": 22,
}  # fmt: skip


class Boolean(NamedTuple):
    """A result that ONNX gives as bool where WebNN has uint8. It is cast only if something needs the uint8."""

    name: str


class OnnxNode(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    label: str


class Initializer(NamedTuple):
    weight: Weight
    inline: bool


class SizeInput(NamedTuple):
    sizes: tuple[Dim, ...]
    data_type: str


# A value, the name of a tensor, a list of integers that shape inference reads, or None for an input left out.
Operand: TypeAlias = Value | str | Sequence[Dim] | None


class Emitter:
    def __init__(
        self, prefix: str, dimension_sources: Mapping[str, tuple[str, int]] | None, halves_weights: bool = False
    ) -> None:
        """Without `dimension_sources`, each list of sizes that has a name in it becomes one of the `size_inputs`."""
        self.size_inputs: dict[str, SizeInput] = {}
        self.nodes: list[OnnxNode] = []
        self.initializers: dict[str, Initializer] = {}
        self.label = ""
        self._prefix = prefix
        self._dimension_sources = dimension_sources
        self._count = 0
        self._halves_weights = halves_weights
        self._shared: dict[Hashable, list[str]] = {}
        self._names: dict[Value, str] = {}
        self._booleans: dict[Value, str] = {}
        self._integer_lists: dict[tuple[Dim, ...], str] = {}

    def bind(self, value: Value, tensor: str | Boolean) -> None:
        if isinstance(tensor, Boolean):
            self._booleans[value] = tensor.name
        else:
            self._names[value] = tensor

    def name(self, operand: Operand) -> str:
        """The tensor that holds `operand`. A 4-bit value is held in a whole byte."""
        if operand is None or isinstance(operand, str):
            return operand or ""
        if not isinstance(operand, Value):
            return self._integers(tuple(operand))
        if operand not in self._names:
            if operand.weight is None:
                self._names[operand] = self.cast(self._booleans[operand], "uint8")
            elif self._halves_weights and (half := halved(operand.weight)):
                self._names[operand] = self.cast(self.stored(half), "float32")
            else:
                stored = self.stored(operand.weight)
                self._names[operand] = self.cast(stored, operand.data_type) if operand.data_type in NIBBLES else stored
        return self._names[operand]

    def once(self, key: Hashable, make: Callable[[], list[str]]) -> list[str]:
        """For tensors that several lowerings need, and the runtime might not merge."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def boolean(self, value: Value) -> str:
        if value not in self._booleans:
            self._booleans[value] = self.op("Cast", value, to=ELEMENT_TYPES["bool"])
        return self._booleans[value]

    def stored(self, weight: Weight, *, shapes_depend_on_it: bool = False) -> str:
        """An initializer, with 4-bit values still packed."""
        name = self._new_name()
        self.initializers[name] = Initializer(weight, goes_inline(weight, shapes_depend_on_it=shapes_depend_on_it))
        return name

    def filled(self, shape: Sequence[Dim], number: float, data_type: str) -> str:
        if not all(isinstance(dim, int) for dim in shape):
            return self.op("Expand", self.filled([], number, data_type), shape)
        return self.stored(Weight.borrowing(np.full(dims.numbers(shape), number, STORAGE[data_type]), data_type))

    def cast(self, operand: Operand, data_type: str) -> str:
        return self.op("Cast", operand, to=ELEMENT_TYPES[STORAGE[data_type].name])

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.op_with_outputs(op, 1, *inputs, **attributes)[0]

    def op_with_outputs(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        names = [self.name(operand) for operand in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self._new_name() for _ in range(count)]
        self.nodes.append(OnnxNode(op, names, outputs, attributes, self.label))
        return outputs

    def size_in_int32(self, size: Dim) -> str:
        """A vector of one. A fed size gets no `Cast`, which would move it to the device."""
        if isinstance(size, int):
            return self.once(("int32", size), lambda: [self.filled([1], size, "int32")])[0]
        if self._dimension_sources is None:
            return self.once(("int32", size), lambda: [self._fed((size,), "int32")])[0]
        return self.cast([size], "int32")

    def _fed(self, sizes: tuple[Dim, ...], data_type: str) -> str:
        name = self._new_name()
        self.size_inputs[name] = SizeInput(sizes, data_type)
        return name

    def _integers(self, values: tuple[Dim, ...]) -> str:
        if values in self._integer_lists:
            return self._integer_lists[values]
        if all(isinstance(value, int) for value in values):
            name = self.stored(Weight.borrowing(np.array(values, np.int64), "int64"), shapes_depend_on_it=True)
        elif self._dimension_sources is None:
            name = self._fed(values, "int64")
        elif len(values) > 1:
            name = self.op("Concat", *([value] for value in values), axis=0)
        elif (source := self._dimension_sources.get(str(values[0]))) is not None and values[0] == str(values[0]):
            name = self.op("Shape", source[0], start=source[1], end=source[1] + 1)
        else:
            name = dims.fold(
                values[0], lambda n: _Size(self, self.name([n])), lambda n: _Size(self, self.name([dims.named(n)]))
            ).name
        self._integer_lists[values] = name
        return name

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"


class _Size:
    """A one-element tensor, whose arithmetic becomes nodes."""

    def __init__(self, emitter: Emitter, name: str) -> None:
        self._emitter, self.name = emitter, name

    def _apply(self, op: str, other: _Size) -> _Size:
        return _Size(self._emitter, self._emitter.op(op, self.name, other.name))

    def __add__(self, other: _Size) -> _Size:
        return self._apply("Add", other)

    def __mul__(self, other: _Size) -> _Size:
        return self._apply("Mul", other)

    def __floordiv__(self, other: _Size) -> _Size:
        # Div truncates and Mod floors, so taking the remainder away first gives the floor.
        return self._apply("Sub", self._apply("Mod", other))._apply("Div", other)


Sizes = Sequence[int]
Lowering = Callable[..., str | Boolean | list[str]]


def direct(op: str) -> Lowering:
    """For an operator whose operands come in ONNX's order, and whose options have the names of its attributes."""

    def lower(e: Emitter, **arguments: Any) -> str:
        operands = [argument for argument in arguments.values() if isinstance(argument, Value)]
        return e.op(op, *operands, **{name: value for name, value in arguments.items() if not isinstance(value, Value)})

    return lower


def onnx_pads(padding: Sizes) -> list[int]:
    top, bottom, left, right = padding
    return [top, left, bottom, right]
