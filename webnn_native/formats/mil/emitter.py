"""Adds MIL operators to the program under construction, as the lowerings ask for them."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...ir import dims
from ...ir.data_types import FLOATS, NIBBLES, STORAGE, Array
from ...ir.dims import Dim, Shape
from ...ir.graph import Graph, Value
from ..sizes import computed
from .compressed import Compressed
from .features import held_shape, held_type
from .library import coremltools

Var: TypeAlias = Any  # A variable of MIL.
Constant: TypeAlias = Array | Compressed

_MIL_NAMES = {"float32": "fp32", "float16": "fp16"}
_HALF = np.finfo(np.float16)


def mil_type(data_type: str) -> Any:
    return coremltools().converters.mil.mil.types.string_to_builtin(_MIL_NAMES.get(data_type, data_type))


class Emitter:
    """Holds each value in the type that it was made in, and converts it only when another is asked for.

    So a mask stays bool from one operator to the next, and bytes stay bytes between `quantize` and `dequantize`.
    Everything else computes on integers as int32.
    """

    def __init__(self, graph: Graph, conversions: dict[Hashable, tuple[Array, Array]]) -> None:
        """The functions of one program share their `conversions` of constants, so that each is in memory once."""
        self._conversions = conversions
        self.in_float16 = False  # Whether the node being lowered computes float32 in float16.
        self.grows = False  # Whether its result is large, and larger than its operands.
        self.transposed_from: dict[Value, Value] = {}  # Each transposed matrix of weights, and its source.
        self._builder = coremltools().converters.mil.Builder
        self._forms: dict[Value, dict[Any, Var]] = {}
        self._readers = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])
        self._constants: dict[Value, Constant] = {}  # Those that lowerings have made.
        self._deferred: dict[Value, Callable[[], Var]] = {}
        self._shapes: dict[Var, Shape] = {}  # MIL's own have a new symbol wherever it loses track of a dimension.
        self._axes: dict[Dim, tuple[Var, int]] = {}
        self._sizes: dict[Hashable, Var] = {}
        self.name_after("")

    def name_after(self, stem: str) -> None:
        self._names = (f"{stem}_{count}" for count in itertools.count())

    def op(self, op: str, /, **inputs: Any) -> Var:
        """A `Value` among the inputs is passed in its plain form."""
        given = {role: self.plain(x) if isinstance(x, Value) else x for role, x in inputs.items()}
        # The builder computes and keeps the result of an operator on constants, unless it cannot see their values.
        data = [x for role, x in given.items() if self.grows and role in ("x", "y", "a", "b", "cond")]
        hidden = {var: var._sym_val for var in data if hasattr(var, "_sym_val")}
        try:
            for var in hidden:
                var._sym_val = None
            return getattr(self._builder, op)(**given, name=next(self._names))
        finally:
            for var, value in hidden.items():
                var._sym_val = value

    def bind(self, value: Value, result: Var | Constant) -> None:
        if isinstance(result, np.ndarray | Compressed):
            self._constants[value] = result
        else:
            self._forms[value] = {result.dtype: self.reshape(result, held_shape(value))}

    def bind_input(self, value: Value, var: Var) -> None:
        self.bind(value, var)
        for axis, dim in enumerate(held_shape(value)):
            self._axes.setdefault(dim, (var, axis))

    def defer(self, value: Value, make: Callable[[], Var]) -> None:
        """Bind it only if something reads it."""
        self._deferred[value] = make

    def value(self, result: Var | Constant, shape: Sequence[Dim], data_type: str) -> Value:
        """A value that stands for what a lowering has made."""
        self.bind(made := Value(tuple(shape), data_type), result)
        return made

    def as_made(self, value: Value) -> Var:
        return next(iter(self._forms[value].values()))

    def is_constant(self, value: Value) -> bool:
        return value.weight is not None or value in self._constants

    def elements(self, constant: Value) -> Array:
        held = self._held(constant)
        return (held.floats() if isinstance(held, Compressed) else held).reshape(constant.sizes)

    def transposed(self, constant: Value, permutation: Sequence[int]) -> Constant:
        held = self._held(constant)
        return held.transposed(permutation) if isinstance(held, Compressed) else held.transpose(permutation)

    def has_one_reader(self, value: Value) -> bool:
        return self._readers[value] == 1

    def type_of(self, value: Value) -> str:
        return "float16" if self.in_float16 and value.data_type == "float32" else held_type(value.data_type)

    def plain(self, value: Value) -> Var:
        return self.held_as(value, self.type_of(value))

    def held_as(self, value: Value, data_type: str) -> Var:
        """`data_type` holds every element, or is bool, or is a float type for a float."""
        if value in self._deferred:
            self.bind(value, self._deferred.pop(value)())
        forms, wanted = self._forms.setdefault(value, {}), mil_type(data_type)
        if wanted not in forms:
            if isinstance(held := self._constants.get(value), Compressed):
                forms[wanted] = self._decompressed(held, data_type)
            elif self.is_constant(value):
                forms[wanted] = self._constant(self.elements(value).reshape(dims.numbers(held_shape(value))), data_type)
            elif data_type == "bool":
                forms[wanted] = self.op("not_equal", x=value, y=0)
            else:
                forms[wanted] = self.cast(self.as_made(value), data_type)
            self._shapes[forms[wanted]] = held_shape(value)
        return forms[wanted]

    def is_boolean(self, value: Value) -> bool:
        return next(iter(self._forms.get(value, ())), None) is mil_type("bool")

    def number(self, number: float | Array, like: Value) -> Any:
        """A parameter, in the type that `like` is computed in."""
        return _converted(np.asarray(number, STORAGE[held_type(like.data_type)]), self.type_of(like))[()]

    def cast(self, x: Var, data_type: str) -> Var:
        return x if x.dtype is mil_type(data_type) else self.op("cast", x=x, dtype=_MIL_NAMES.get(data_type, data_type))

    def reshape(self, x: Var | Value, shape: Sequence[Dim], always: bool = False) -> Var:
        """A lowering's own result is taken to have its dynamic dimensions right if it has them in the right places."""
        x, shape = self.plain(x) if isinstance(x, Value) else x, tuple(shape)
        if always or self._shapes.get(x, shape) != shape or _with_gaps(x.shape) != _with_gaps(shape):
            gaps = _with_gaps(shape)  # The Neural Engine has no reshape to a shape that is computed.
            x = self.op("reshape", x=x, shape=self.sizes(shape) if gaps.count(-1) > 1 else gaps)
        self._shapes[x] = shape
        return x

    def sizes(self, values: Sequence[Dim]) -> Var | list[int]:
        """An int32 vector of numbers that may depend on dynamic dimensions."""
        if all(isinstance(value, int) for value in values):
            return list(dims.numbers(values))
        if (key := tuple(values)) not in self._sizes:
            if len(key) > 1:
                self._sizes[key] = self.op("concat", values=[self.sizes([value]) for value in key], axis=0)
            elif key[0] in self._axes:
                source, axis = self._axes[key[0]]
                self._sizes[key] = self.cut(self.op("shape", x=source), 0, axis, axis + 1)
            else:
                self._sizes[key] = computed(
                    key[0], lambda n: [n], self._size_named, lambda op, x, y: self.op(op, x=x, y=y)
                )
        return self._sizes[key]

    def cut(self, x: Var, axis: int, start: int, end: int | None, stride: int = 1) -> Var:
        """As a slice in Python."""
        axis %= x.rank
        if (start, stride) == (0, 1) and end in (None, x.shape[axis]):
            return x
        begins, ends, strides = [0] * x.rank, [0] * x.rank, [1] * x.rank
        begins[axis], ends[axis], strides[axis] = start, end or 0, min(stride, 2**30)
        to_end = [index != axis or end is None for index in range(x.rank)]
        return self.op("slice_by_index", x=x, begin=begins, end=ends, stride=strides, end_mask=to_end)

    def _size_named(self, name: str) -> Var:
        if dims.named(name) not in self._axes:
            raise dims.NeedsNumber(f"no input of rank 5 or less has the dimension {name!r}")
        return self.sizes([dims.named(name)])

    def _held(self, constant: Value) -> Constant:
        return self._constants[constant] if constant.weight is None else constant.weight.array()

    def _decompressed(self, weight: Compressed, data_type: str) -> Var:
        scales = _converted(weight.scales, data_type)
        if weight.axis is not None:
            scale, zero_point = (x.reshape(-1 if x.size > 1 else ())[()] for x in (scales, weight.zero_points))
            inputs = {"quantized_data": weight.integers, "scale": scale, "zero_point": zero_point, "axis": weight.axis}
            return self.op("constexpr_affine_dequantize", **inputs)
        # coremltools packs an array into 4 bits if its NumPy type carries that mark.
        types, stored = coremltools().converters.mil.mil.types, weight.integers.dtype
        if weight.data_type in NIBBLES:
            stored = types.nptype_from_builtin(mil_type(weight.data_type))
        offset = weight.zero_points.astype(stored) if weight.zero_points.any() else None
        return self.op(
            "constexpr_blockwise_shift_scale", data=weight.integers.astype(stored), scale=scales, offset=offset
        )

    def _constant(self, array: Array, data_type: str) -> Var:
        # Bytes go to the weight file as they are. int32 cannot go there, and a float would be four times the size.
        if array.itemsize == 1 and array.size > 1 and data_type != "bool":
            return self.cast(self.op("const", val=array), data_type)
        return self.op("const", val=self._converted_once(array, data_type))

    def _converted_once(self, array: Array, data_type: str) -> Array:
        key = array.ctypes.data, array.shape, array.strides, array.dtype, data_type
        if key not in self._conversions:  # The source is kept too, so that no other gets its address.
            self._conversions[key] = array, _converted(array, data_type)
        return self._conversions[key][1]


def _with_gaps(shape: Sequence[Any]) -> list[int]:
    """-1 for each dynamic dimension, be it ours or MIL's."""
    return [int(size) if isinstance(size, int | np.integer) else -1 for size in shape]


def _converted(array: Array, data_type: str) -> Array:
    if data_type == "float16" and array.dtype == np.float32:
        # A mask of -3e38 must not become infinite, or 0 times it is NaN. Nor may a lone epsilon become 0.
        least = _HALF.smallest_subnormal if array.size == 1 else 0
        limited = np.copysign(np.abs(array).clip(least, _HALF.max), array)
        array = np.where(np.isfinite(array) & (array != 0), limited, array)
    elif data_type not in (*FLOATS, "bool") and not np.can_cast(array.dtype, data_type):
        raise TypeError(f"a constant of {array.dtype} was not narrowed")  # coremltools would change it silently.
    return array.astype(data_type, copy=False)
