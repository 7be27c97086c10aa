"""Makes the operations of one Core AI function as the lowerings ask for them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...ir import dims
from ...ir.data_types import FLOATS, NIBBLES, STORAGE, Array
from ...ir.dims import Dim
from ...ir.graph import Node, Value
from ...ir.weights import Weight
from ...passes.analysis import ranges
from ..sizes import computed
from .barriers import is_moved_past_arithmetic
from .library import Tensor, ai, dialect, mlir

Lowering: TypeAlias = Callable[..., Tensor | list[Tensor]]
Attributes: TypeAlias = Mapping[str, bool | int | float | tuple[int, ...]]

# Core AI's compiler folds and matches only the constants that it has copied. Larger ones are lent to it.
_COPIED_BYTES = 1024


def tensor_type(shape: Sequence[Dim], data_type: str) -> Any:
    return ai.TensorType([dim if isinstance(dim, int) else -1 for dim in shape], getattr(ai, data_type))


def type_of(value: Value) -> Any:
    """A 4-bit value that is not a weight takes a whole byte."""
    return tensor_type(value.shape, STORAGE[value.data_type].name)


def _type_like(x: Tensor, shape: Sequence[Dim]) -> Any:
    return ai.TensorType([dim if isinstance(dim, int) else -1 for dim in shape], x.type.dtype)._to_mlir()


def unsigned(*numbers: int) -> Array:
    return np.array(numbers, np.uint32)


class Emitter:
    """For a new function of `arguments` in `module`. Its body is made inside `with emitter.function.block`."""

    def __init__(self, name: str, arguments: Mapping[str, Value], module: Any, **attributes: Any) -> None:
        self._module = module
        types = [type_of(value)._to_mlir() for value in arguments.values()]
        start = mlir.InsertionPoint.at_block_begin(module._body)
        self.function = dialect.GraphOp(name, types, [], list(arguments), ip=start, **attributes)
        self.arguments = [ai.Value._from_mlir(argument) for argument in self.function.arguments]
        self._tensors: dict[Value, Tensor] = dict(zip(arguments.values(), self.arguments))
        self._booleans: dict[Value, Tensor] = {}
        self._ranges: dict[Value, ranges.Range] = {}
        self._shared: dict[Hashable, Any] = {}
        self._composites: dict[Hashable, Any] = {}
        self._axes: dict[Dim, tuple[Tensor, int]] = {}
        for value, argument in zip(arguments.values(), self.arguments):
            for axis, dim in enumerate(value.shape):
                self._axes.setdefault(dim, (argument, axis))

    def emit(self, node: Node, lowering: Lowering) -> None:
        made = lowering(self, **node.arguments(lambda value: value))
        for value, tensor in zip(node.outputs, made if isinstance(made, list) else [made], strict=True):
            if tensor.type.dtype == ai.bool_:
                self._booleans[value] = self.shaped(tensor, value.shape)
            else:
                self._tensors[value] = self.shaped(tensor, value.shape)
        if all(value.data_type not in FLOATS for value in node.outputs):
            self._ranges.update(zip(node.outputs, ranges.of_results(node, self.range_of)))

    def finish(self, results: Mapping[str, Tensor]) -> None:
        self.function.outputs_spec = [(name, tensor._to_mlir()) for name, tensor in results.items()]

    def __getitem__(self, value: Value) -> Tensor:
        if value not in self._tensors:
            if value.weight is None:
                self._tensors[value] = ai.cast(self._booleans[value], ai.uint8)
            elif value.data_type in NIBBLES:
                self._tensors[value] = ai.cast(self.stored(value.weight), type_of(value))
            else:
                self._tensors[value] = self.stored(value.weight)
        return self._tensors[value]

    def boolean(self, value: Value) -> Tensor:
        if value not in self._booleans:
            self._booleans[value] = ai.broadcasting_not_equal(self[value], self.constant(0, value.data_type))
        return self._booleans[value]

    def value(self, tensor: Tensor, shape: Sequence[Dim], data_type: str) -> Value:
        """A value that stands for a tensor which a lowering has made."""
        made = Value(tuple(shape), data_type)
        self._tensors[made] = self.shaped(tensor, shape)
        return made

    def range_of(self, value: Value) -> ranges.Range:
        if value.weight is not None:
            return ranges.of_constant(value)
        return self._ranges.get(value) or ranges.of_type(value.data_type)

    def constant(self, values: Any, data_type: str) -> Tensor:
        return ai.Value._from_mlir(dialect.constant(np.array(values, STORAGE[data_type])))

    def stored(self, weight: Weight, shape: Sequence[int] | None = None, data_type: str | None = None) -> Tensor:
        """A weight in its own memory, with 4-bit values packed. Its bytes may be read as another tensor."""
        sizes, data_type = tuple(weight.shape if shape is None else shape), data_type or weight.data_type

        def make() -> Tensor:
            if weight.nbytes <= _COPIED_BYTES and data_type == weight.data_type not in NIBBLES:
                return self.constant(weight.array().reshape(sizes), data_type)
            kind = tensor_type(sizes, data_type)._to_mlir()
            # Core AI reads a small asset into memory that is aligned to 16 bytes, and aborts if it asks for more.
            data = mlir.DenseResourceElementsAttr.get_from_buffer(weight.stored_bytes(), "weight", kind, alignment=16)
            return ai.Value._from_mlir(dialect.ConstantOp(data).result)

        return self.once((weight, sizes, data_type), make)

    def sizes(self, values: Sequence[Dim]) -> Tensor:
        """An int32 vector of numbers that may depend on dynamic dimensions."""
        values = tuple(values)
        if all(isinstance(value, int) for value in values):
            return self.constant(values, "int32")
        if len(values) > 1:
            return self.once(values, lambda: ai.concat(0, [self.sizes([value]) for value in values]))
        if values[0] in self._axes:
            return self._size_of(values[0])
        return self.once(values, lambda: self._computed(values[0]))

    def shaped(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Gives `x` the type of that shape, of which Core AI may have inferred less, or more."""
        wanted = [dim if isinstance(dim, int) else -1 for dim in shape]
        if wanted == [max(size, -1) for size in x.type.shape]:
            return x
        return self.reshape(x, shape)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        kind = _type_like(x, shape)
        y = ai.Value._from_mlir(dialect.ReshapeOp(x._to_mlir(), self.sizes(shape)._to_mlir(), results=[kind]).result)
        # A broadcast to its own shape keeps the reshape where it is.
        return ai.broadcast_to(y, ai.cast(self.sizes(shape), ai.uint32)) if is_moved_past_arithmetic(y) else y

    def broadcast(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        return self.shaped(ai.broadcast_to(x, ai.cast(self.sizes(shape), ai.uint32)), shape)

    def part(self, x: Tensor, shape: Sequence[Dim], axis: int, start: Dim, end: Dim, stride: int = 1) -> Tensor:
        """A slice along one axis of `x`, which has `shape`."""
        starts, ends, strides = list[Dim]([0] * len(shape)), list[Dim]([2**31 - 1] * len(shape)), [1] * len(shape)
        starts[axis], ends[axis], strides[axis] = start, end, stride
        result = [*shape[:axis], dims.ceil_divide(end - start, stride), *shape[axis + 1 :]]
        return self.slice(x, starts, ends, strides, result)

    def slice(
        self, x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], strides: Sequence[int], shape: Sequence[Dim]
    ) -> Tensor:
        """Left to infer the result's `shape`, Core AI's compiler may take a reshape of it for one of `x`."""
        operands = (tensor._to_mlir() for tensor in (x, *map(self.sizes, (starts, ends, strides))))
        return ai.Value._from_mlir(dialect.SliceOp(*operands, results=[_type_like(x, shape)]).result)

    def composite(self, name: str, attributes: Attributes, body: Callable[..., Tensor], **operands: Value) -> Tensor:
        """A call of an operator for which Apple's compiler has a kernel of its own. `body` says what it computes."""
        key = (name, tuple(attributes.items()), tuple((role, v.shape, v.data_type) for role, v in operands.items()))
        if key not in self._composites:
            arguments = {role: Value(value.shape, value.data_type) for role, value in operands.items()}
            inner = Emitter(
                f"{name}_{len(self._composites)}",
                arguments,
                self._module,
                private=True,
                no_inline=True,
                composite_decl=_declaration(name, list(operands), attributes),
            )
            with inner.function.block:
                inner.finish({"output": body(inner, **arguments)})
            self._composites[key] = inner.function
        (result,) = self._composites[key](*(self[value]._to_mlir() for value in operands.values()))
        return ai.Value._from_mlir(result)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _computed(self, dim: Dim) -> Tensor:
        def applied(op: str, x: Tensor, y: Tensor) -> Tensor:
            return getattr(ai, "floor_divide" if op == "floor_div" else op)(x, y)

        return computed(dim, lambda n: self.sizes([n]), lambda name: self._size_of(dims.named(name)), applied)

    def _size_of(self, dim: Dim) -> Tensor:
        source, axis = self._axes[dim]
        return self.once(dim, lambda: ai.cast(ai.slice_(ai.get_shape(source), [axis], [axis + 1], [1]), ai.int32))


def _declaration(name: str, inputs: Sequence[str], attributes: Attributes) -> Any:
    def attribute(value: Any) -> Any:
        if isinstance(value, dict):
            return mlir.DictAttr.get({key: attribute(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return mlir.ArrayAttr.get([attribute(item) for item in value])
        if isinstance(value, bool):
            return mlir.BoolAttr.get(value)
        if isinstance(value, int):
            return mlir.IntegerAttr.get(mlir.IntegerType.get_signed(64), value)
        return mlir.FloatAttr.get_f32(value) if isinstance(value, float) else mlir.StringAttr.get(value)

    fields = {"input_names": inputs, "output_names": ["output"], "op_attrs": {**attributes, "version": 1}}
    return mlir.Attribute.parse(f'#coreai.composite_declaration<"{name}" = {attribute(fields)}>')
