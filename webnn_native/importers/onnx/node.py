"""One ONNX node as its lowering sees it, and the table of lowerings."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import helper

from ...ir import data_types, dims
from ...ir.conditions import Condition
from ...ir.data_types import Array
from ...ir.dims import Dim, Shape
from ...ir.graph import Origin, Value
from ...ops import MLOperand
from ...ops.ir_builder import IRBuilder
from ..builder import ImportBuilder
from ..source import NeedsValues, inner_type
from .tensors import NodeTensors, Tensor

_REQUIRED: Any = object()


class Unsupported(Exception):
    """A valid node that WebNN cannot express. The message completes "<operator> ..."."""


class TooLarge(Unsupported):
    """A node that is past one of our limits, which hold for the host too."""


class Invalid(Exception):
    """A node that breaks ONNX's own rules."""


class OnnxNode:
    def __init__(
        self, b: ImportBuilder, proto: onnx.NodeProto, inputs: Sequence[Tensor | None], opset: int, stored: NodeTensors
    ) -> None:
        self.b = b
        self.op = proto.op_type
        self.opset = opset
        self.inputs = inputs
        self.outputs = list(proto.output)
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._stored = stored
        self.unread = set(self._attributes)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name not in self._attributes:
            if default is _REQUIRED:
                raise Invalid(f"the attribute {name} is missing")
            return default
        self.unread.discard(name)
        value = helper.get_attribute_value(self._attributes[name])
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return read_stored(value, self._stored)
        if isinstance(value, list):
            return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, *choices: str) -> str:
        """A string attribute whose default is the first of `choices`."""
        value = self.attribute(name, choices[0])
        if value not in choices:
            raise Invalid(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        return value

    def refuse(self, **defaults: Any) -> None:
        """Refuse the node unless each of these attributes has its default."""
        for name, default in defaults.items():
            if (value := self.attribute(name, default)) != default:
                raise Unsupported(f"with {name}={value!r}")

    def refuse_inputs(self, **indices: int) -> None:
        for name, index in indices.items():
            if self.has(index):
                raise Unsupported(f"with the input {name}")

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])

    def tensor(self, index: int) -> Tensor:
        if index >= len(self.inputs) or (tensor := self.inputs[index]) is None:
            raise Invalid(f"input {index} is missing")
        return tensor

    def shape(self, index: int = 0) -> Shape:
        return self.tensor(index).shape

    def __getitem__(self, index: int) -> MLOperand:
        return as_operand(self.b, self.tensor(index))

    def optional(self, index: int) -> MLOperand | None:
        return self[index] if self.has(index) and not self.tensor(index).is_empty else None

    def operands(self) -> list[MLOperand]:
        return [self[index] for index in range(len(self.inputs))]

    def values(self, index: int) -> Array:
        """An input that has to be known now, though it may hold expressions over dynamic dimensions."""
        tensor = self.tensor(index)
        if (values := tensor.values()) is not None:
            return values
        if tensor.decided_by is None:
            raise Unsupported("with a shape or an option that depends on data")
        if tensor.decided_by:
            raise NeedsValues(tensor.decided_by)
        raise dims.NeedsNumber(f"its input {index} is worked out from shapes in a way that cannot be followed")

    def scalar(self, index: int) -> Any:
        """The one number that an input holds, or None if it is not known now."""
        if dims.differ(count := dims.product(self.shape(index)), 1):
            raise Invalid(f"input {index} must have one element; got {count}")
        values = self.tensor(index).numbers()
        return None if values is None else values.item()

    def numbers(self, index: int) -> Array:
        values = self.values(index)
        return np.array(dims.numbers(values.flat)).reshape(values.shape) if values.dtype == object else values

    def dims(self, index: int, attribute: str = "", default: Any = _REQUIRED) -> list[Dim]:
        """A list of integers, from an input or from the attribute that older opsets have in its place."""
        if not self.has(index):
            return self.attribute(attribute or f"or input {index}", default)
        if not self.tensor(index).type.startswith(("int", "uint")):
            raise Invalid(f"input {index} must hold integers; got {self.tensor(index).type}")
        return self.values(index).reshape(-1).tolist()

    def integers(self, index: int, attribute: str = "", default: Any = _REQUIRED) -> list[int]:
        values = self.dims(index, attribute, default)
        return values and list(dims.numbers(values))  # type: ignore[return-value]

    def axis(self, default: Any = _REQUIRED, rank: int | None = None) -> int:
        return self.axes([self.attribute("axis", default)], rank)[0]

    def axes(self, given: Sequence[int], rank: int | None = None) -> list[int]:
        """Axes counted from the start, of the first input unless `rank` is given."""
        rank = len(self.shape()) if rank is None else rank
        axes = [axis + rank if axis < 0 else axis for axis in given]
        if not all(0 <= axis < rank for axis in axes) or len(set(axes)) < len(axes):
            raise Invalid(f"axes must be distinct, and from {-rank} to {rank - 1}; got {list(given)}")
        return axes

    def assume_at_most(self, left: Dim, right: Dim) -> bool:
        """Whether `left <= right`. If that depends on names it is taken as true, and checked at each run."""
        condition = Condition(left, "<=", right)
        verdict = condition.decide()
        if verdict is None:
            self.b.require(condition, Origin(self.op, self.b.label))
        return verdict is not False

    def empty(self, shape: Sequence[Dim]) -> Tensor:
        return empty_tensor(self.tensor(0).type, tuple(shape))


def read_stored(proto: onnx.TensorProto | onnx.SparseTensorProto, stored: NodeTensors) -> Tensor:
    """A tensor in an attribute or a subgraph."""
    try:
        return stored.read(proto)
    except (ValueError, KeyError, TypeError) as error:  # What `onnx` raises for a damaged one.
        raise Invalid(f"it holds a tensor that cannot be read: {error}") from error


def empty_tensor(type: str, shape: Shape) -> Tensor:
    sizes = [dim for dim in shape if isinstance(dim, int)]
    storage = data_types.STORAGE.get(type, "object" if type == "string" else type)
    return Tensor(type, shape, np.zeros(sizes, storage) if len(sizes) == len(shape) else None)


def refuse_type(type: str) -> NoReturn:
    raise Unsupported(f"on {type}")


def as_operand(b: IRBuilder, tensor: Tensor) -> MLOperand:
    if tensor.operand is not None:
        return tensor.operand
    if tensor.weight is not None:
        b._call("constant", "").check_shape(tensor.shape, "a weight")
        return b.operand(Value.of(tensor.weight))
    if inner_type(tensor.type) not in data_types.ALL:
        refuse_type(tensor.type)
    if tensor.is_empty or tensor.array is None:
        raise Unsupported("on an empty tensor" if tensor.is_empty else f"on a tensor of rank {len(tensor.shape)}")
    if tensor.array.dtype == object:
        return b.cast(b.reshape(b._dimensions(tensor.array.reshape(-1).tolist()), tensor.shape), tensor.type)
    return b.constant(tensor.array, inner_type(tensor.type))


Result: TypeAlias = MLOperand | Tensor
Lowering: TypeAlias = Callable[[OnnxNode], Result | Sequence[Result | None]]
_Lowering = TypeVar("_Lowering", bound=Lowering)

# Keyed by the operator's name, after its domain and a dot if that is not the default one.
LOWERINGS: dict[str, Lowering] = {}


def lowers(*ops: str) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register
