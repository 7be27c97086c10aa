"""One TFLite operator as its lowering sees it, and the table of lowerings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ...ir import dims
from ...ir.data_types import FLOATS, STORAGE, Array
from ...ir.dims import Dim, Shape
from ...ir.graph import Value
from ...ir.weights import Weight
from ...ops import MLOperand
from ...ops.ir_builder import IRBuilder
from .evaluation import Evaluator
from .file import Operator
from .flatbuffer import Damaged
from .quantization import dequantize, symmetric_scales
from .tensors import StoredTensor, Unsupported, held_type
from .variables import Key

# LiteRT's kernels for these ignore quantisation parameters.
_ON_INTEGERS = frozenset({"FLOOR_DIV", "FLOOR_MOD", "NEG", "ONE_HOT", "SCATTER_ND"})
# Those for these take an input's to be the result's. Old converters did not always make them so.
_NEVER_RESCALE = frozenset({
    "AVERAGE_POOL_2D", "BROADCAST_TO", "DEPTH_TO_SPACE", "DYNAMIC_UPDATE_SLICE", "EMBEDDING_LOOKUP", "GATHER",
    "GATHER_ND", "MAXIMUM", "MAX_POOL_2D", "MINIMUM", "PAD", "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR",
    "REVERSE_SEQUENCE", "REVERSE_V2", "SELECT", "SELECT_V2", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUEEZE",
    "STRIDED_SLICE", "TILE", "TOPK_V2", "TRANSPOSE",
})  # fmt: skip


class TfliteNode:
    def __init__(
        self,
        b: IRBuilder,
        operator: Operator,
        inputs: Sequence[Value | None],
        tensors: Sequence[StoredTensor],
        evaluator: Evaluator,
        variables: dict[Key, Value],
    ) -> None:
        self.variables, self.made_by = variables, evaluator.made_by
        self.b, self.code = b, operator.code
        self.count = len(inputs)
        self.outputs = [tensors[index] for index in operator.outputs]
        self._operator, self._inputs, self._tensors, self._evaluator = operator, inputs, tensors, evaluator

    @property
    def result_type(self) -> str:
        return held_type(self.outputs[0].type)

    def option(self, name: str, default: Any = 0) -> Any:
        return self._operator.options.get(name, default)

    def has(self, index: int) -> bool:
        return index < self.count and self._inputs[index] is not None

    def value(self, index: int) -> Value:
        if index >= self.count or (value := self._inputs[index]) is None:
            raise Damaged(f"it lacks its input {index}")
        return value

    def shape(self, index: int = 0) -> Shape:
        return self.value(index).shape

    def stored(self, index: int = 0) -> MLOperand:
        """An input as it is stored, which may be quantised integers."""
        if 0 in self.shape(index):
            raise Unsupported("on an empty tensor")
        self.b._call("constant", "").check_shape(self.shape(index), "an input")
        return self.b.operand(self.value(index))

    def x(self, index: int = 0) -> MLOperand:
        """An input as the numbers that it stands for."""
        return self.real(self.stored(index), index)

    def real(self, x: MLOperand, index: int = 0) -> MLOperand:
        """`x` has elements of that input. They stay integers if the result is such integers, and is not quantised."""
        tensor, result = self.tensor(index), self.outputs[0]
        if not tensor.is_quantized or (result.type == tensor.type and not result.is_quantized):
            return x
        if result.type == tensor.type and self.code in _ON_INTEGERS:
            return x
        is_kept = result.type == tensor.type and self.code in _NEVER_RESCALE and result.scales.size == 1
        return dequantize(self.b, x, result if is_kept else tensor, self._tensors)

    def like(self, index: int, x: MLOperand) -> MLOperand:
        """A weight in the type of the activations `x`, since it may be stored in float16."""
        weight = self.x(index)
        converts = weight.data_type != x.data_type and weight.data_type in FLOATS
        return self.b.cast(weight, x.data_type) if converts else weight

    def dynamic_range_scales(self) -> Array | None:
        """Those of input 1, if it is quantised weights between float activations."""
        is_float = self.tensor(0).type == self.outputs[0].type == "float32"
        return symmetric_scales(self.tensor(1), self._tensors) if is_float else None

    def tensor(self, index: int) -> StoredTensor:
        self.value(index)
        return self._tensors[self._operator.inputs[index]]

    def values(self, index: int) -> Array:
        """An input that has to be known at import. It holds objects, if any element is a dynamic dimension."""
        return self._evaluator.values(self.value(index))

    def dims(self, index: int) -> list[Dim]:
        if "int" not in self.value(index).data_type:
            raise Damaged(f"its input {index} must hold integers")
        return self.values(index).reshape(-1).tolist()

    def integers(self, index: int) -> list[int]:
        return list(dims.numbers(self.dims(index)))

    def integer(self, index: int) -> int:
        if len(found := self.integers(index)) != 1:
            raise Damaged(f"its input {index} must be one number")
        return found[0]

    def number(self, index: int) -> int | float:
        """A scalar input, as the number that it stands for."""
        if (found := self._evaluator.values(self.x(index)._value)).size != 1:
            raise Damaged(f"its input {index} must be one number")
        return dims.number(found.item()) if found.dtype == object else found.item()

    def axis(self, axis: int, rank: int | None = None) -> int:
        """Counted from the start, of the first input unless `rank` is given."""
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise Damaged(f"it has the axis {axis}, at rank {rank}")
        return axis % rank

    def vector(self, sizes: Sequence[Dim]) -> MLOperand | Value:
        """Sizes as a result."""
        if not sizes:
            return self.empty([0])
        named = any(dims.names_in(size) for size in sizes)
        return self.b.cast(self.b._dimensions(sizes) if named else self.b.constant(np.array(sizes)), self.result_type)

    def empty(self, shape: Sequence[Dim]) -> Value:
        """A result with no elements, which an operand cannot be."""
        self.b._call("constant", "").check_shape(tuple(size for size in shape if size != 0))
        if any(dims.names_in(size) for size in shape):
            return Value(tuple(shape), self.result_type)
        return Value.of(Weight.copying(np.zeros(dims.numbers(shape), STORAGE[self.result_type]), self.result_type))


Result: TypeAlias = MLOperand | Value
Lowering: TypeAlias = Callable[[TfliteNode], Result | Sequence[Result]]
_Lowering = TypeVar("_Lowering", bound=Lowering)

# A lowering computes on real numbers. The translator then applies the fused activation, and quantises the result.
LOWERINGS: dict[str, Lowering] = {}


def lowers(*codes: str) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        LOWERINGS.update(dict.fromkeys(codes, lowering))
        return lowering

    return register


class Described(NamedTuple):
    """A value that a step will make. A size that depends on data is None."""

    shape: tuple[Dim | None, ...]
    data_type: str


class HostProgram(NamedTuple):
    nodes: str  # In ONNX's textual syntax.
    inputs: Mapping[str, Value]
    constants: Mapping[str, Array | np.generic]
    outputs: Mapping[str, Described]


_HostLowering: TypeAlias = Callable[[TfliteNode], HostProgram]

# For an operator that has no lowering, or whose lowering needs a value that depends on data.
ON_HOST: dict[str, _HostLowering] = {}


def runs_on_host(*codes: str) -> Callable[[_HostLowering], _HostLowering]:
    def register(lowering: _HostLowering) -> _HostLowering:
        ON_HOST.update(dict.fromkeys(codes, lowering))
        return lowering

    return register
