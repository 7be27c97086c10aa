"""Shape arithmetic: nodes whose inputs are small and known are worked out at import, with NumPy.

That covers what WebNN cannot: float64, empty tensors, and expressions over dynamic dimensions. An evaluator returns
None to leave its node to the graph.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from ...ir import data_types, dims
from ...ir.conditions import Condition
from ...ir.data_types import Array
from ...ir.dims import Dim
from ..arithmetic import counted_up
from ..source import inner_type
from . import geometry
from .node import OnnxNode
from .tensors import MAX_EVALUATED_ELEMENTS, Tensor, element_type, type_name

_Evaluator = Callable[..., Any]
PREDICATES = frozenset(
    {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "Xor", "IsNaN", "IsInf"}
)


def evaluate(n: OnnxNode) -> Tensor | None:
    if n.op not in EVALUATORS:
        return None
    arrays = []
    for tensor in filter(None, n.inputs):
        # A large tensor of a type that WebNN lacks has its one chance here, of being cast or moved.
        foreign = inner_type(tensor.type) not in data_types.ALL and n.op in (
            "Cast",
            "CastLike",
            "Identity",
            "Reshape",
            "Transpose",
        )
        if (
            not (foreign or _small(tensor.shape))
            or (values := tensor.values()) is None
            or tensor.type in (*data_types.NIBBLES, "string")
        ):
            return None
        arrays.append(values)
    with np.errstate(all="ignore"):
        result = EVALUATORS[n.op](n, *arrays)
    if result is None or isinstance(result, Tensor):
        return result
    return Tensor.known(result, "bool" if n.op in PREDICATES else n.tensor(1 if n.op == "Where" else 0).type)


def _small(shape: Any) -> bool:
    return all(isinstance(size, int) for size in shape) and math.prod(shape) <= MAX_EVALUATED_ELEMENTS


def _symbolic(*arrays: Array) -> bool:
    return any(array.dtype == object for array in arrays)


def _as_dimensions(*arrays: Array) -> list[Array] | None:
    """Exporters do some shape arithmetic in floats. It is followed for as long as the numbers are whole."""
    floats = [array for array in arrays if array.dtype.kind == "f"]
    if not all(np.all((array == np.rint(array)) & (np.abs(array) < 2**24)) for array in floats):
        return None
    return [array.astype(np.int64) if array.dtype.kind == "f" else array for array in arrays]


def _elementwise(numeric: _Evaluator, symbolic: _Evaluator | None = None) -> _Evaluator:
    """`symbolic` takes the node and one dimension from each input. It returns None for what depends on names."""

    def evaluator(n: OnnxNode, *arrays: Array) -> Array | None:
        if not _small(np.broadcast_shapes(*(array.shape for array in arrays))):
            return None
        if not _symbolic(*arrays):
            return numeric(*arrays)
        if symbolic is None or (whole := _as_dimensions(*arrays)) is None:
            return None
        items = np.asarray(np.frompyfunc(functools.partial(symbolic, n), len(arrays), 1)(*whole), object)
        return None if any(item is None for item in items.flat) else items

    return evaluator


def _at_most(a: Dim, b: Dim) -> bool | None:
    return Condition(a, "<=", b).decide()


def _extreme(largest: bool) -> _Evaluator:
    def pick(n: OnnxNode, *candidates: Dim) -> Dim | None:
        wins = (a for a in candidates if all(_at_most(b, a) if largest else _at_most(a, b) for b in candidates))
        if (winner := next(wins, None)) is not None or len(candidates) != 2:
            return winner
        # As in `max(size, 0)` and `min(size, 512)`, where the number is a bound that sizes seldom reach.
        bound, size = candidates if isinstance(candidates[0], int) else candidates[::-1]
        if isinstance(bound, int) and (bound <= 1 if largest else bound >= geometry.LIKELY_A_LIMIT):
            return size if (n.assume_at_most(bound, size) if largest else n.assume_at_most(size, bound)) else None
        return None

    return _elementwise(lambda *arrays: functools.reduce(np.maximum if largest else np.minimum, arrays), pick)


def _equal(n: OnnxNode, a: Dim, b: Dim) -> bool | None:
    """PyTorch compares each size of an `expand` with -1."""
    if (verdict := Condition(a, "==", b).decide()) is not None:
        return verdict
    number, size = (a, b) if isinstance(a, int) else (b, a)
    return False if isinstance(number, int) and number < 0 and n.assume_at_most(0, size) else None


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _positive(n: OnnxNode, a: Dim, b: Dim) -> bool:
    """Whether these are integers for which truncating and flooring agree."""
    return n.tensor(0).type.startswith("int") and n.assume_at_most(0, a) and n.assume_at_most(1, b)


def _mod(n: OnnxNode, a: Array, b: Array) -> Array | None:
    numeric = np.fmod if n.attribute("fmod", 0) else np.mod
    return _elementwise(numeric, lambda n, a, b: a % b if _positive(n, a, b) else None)(n, a, b)


def _cast(x: Array, type: str) -> Tensor | None:
    if _symbolic(x):
        return Tensor.known(x, type) if type in ("int32", "int64", "float32") else None
    if type in data_types.NIBBLES or type == "string" or type.startswith(("float8", "float4")):
        return None
    return Tensor.known(x.astype(helper.tensor_dtype_to_np_dtype(element_type(type))), type)


def _slice(n: OnnxNode, x: Array, *_: Array) -> Array | None:
    for axis, (first, length, step) in enumerate(geometry.slice_cuts(n)):
        if not (isinstance(first, int) and isinstance(length, int)):
            return None
        x = x.take(first + step * np.arange(length), axis)
    return x


def _gather(n: OnnxNode, x: Array, indices: Array) -> Array | None:
    axis = n.axis(0)
    if _symbolic(indices) or not _small(x.shape[:axis] + indices.shape + x.shape[axis + 1 :]):
        return None
    return np.asarray(x.take(indices, axis), x.dtype)


def _expand(n: OnnxNode, x: Array, _: Array) -> Array | None:
    shape = geometry.expanded_shape(n)
    return np.broadcast_to(x, dims.numbers(shape)) if _small(shape) else None


def _constant_of_shape(n: OnnxNode, _: Array) -> Tensor | None:
    shape, fill = n.dims(0), n.attribute("value", Tensor.known(np.zeros(1, np.float32), "float32"))
    if not _small(shape) or min(dims.numbers(shape), default=0) < 0:
        return None
    return Tensor.known(np.full(dims.numbers(shape), fill.values().reshape(())), fill.type)


def _range(n: OnnxNode, start: Array, _: Array, delta: Array) -> Array | None:
    length = geometry.range_length(n)
    if not _small([length]) or _symbolic(start):
        return None
    if start.dtype == np.float32:
        return counted_up(start, delta, dims.number(length))
    return np.asarray(start.item() + np.arange(dims.number(length)).astype(start.dtype) * delta.item(), start.dtype)


def _concat(n: OnnxNode, *parts: Array) -> Array | None:
    joined = _as_dimensions(*parts) if _symbolic(*parts) else parts
    if joined is None or sum(part.size for part in parts) > MAX_EVALUATED_ELEMENTS:
        return None
    return np.concatenate(joined, n.axis())


def _reduce(function: np.ufunc) -> _Evaluator:
    def evaluator(n: OnnxNode, x: Array, *_: Array) -> Array | None:
        axes = tuple(n.axes(n.integers(1, "axes", []))) or (() if n.attribute("noop_with_empty_axes", 0) else None)
        if function.identity is None and (_symbolic(x) or not x.size):
            return None
        return np.asarray(function.reduce(x, axes, keepdims=bool(n.attribute("keepdims", 1))), x.dtype)

    return evaluator


def _reshape(n: OnnxNode, x: Array, *_: Array) -> Array | None:
    shape = geometry.new_shape(n)
    return None if any(isinstance(size, dims.Expression) for size in shape) else x.reshape(dims.numbers(shape))


EVALUATORS: dict[str, _Evaluator] = {
    "Abs": _elementwise(np.abs, lambda n, a: a if dims.never_negative(a) else None),
    "Add": _elementwise(np.add, lambda n, a, b: a + b),
    "And": _elementwise(np.logical_and),
    "Cast": lambda n, x: _cast(x, type_name(n.attribute("to"))),
    "CastLike": lambda n, x, _: _cast(x, n.tensor(1).type),
    "Ceil": _elementwise(np.ceil, lambda n, a: a),
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Cos": _elementwise(np.cos),
    "Div": _elementwise(_divide, lambda n, a, b: a // b if _positive(n, a, b) else None),
    "Equal": _elementwise(np.equal, _equal),
    "Exp": _elementwise(np.exp),
    "Expand": _expand,
    "Floor": _elementwise(np.floor, lambda n, a: a),
    "Gather": _gather,
    "Greater": _elementwise(np.greater, lambda n, a, b: _at_most(b + 1, a)),
    "GreaterOrEqual": _elementwise(np.greater_equal, lambda n, a, b: _at_most(b, a)),
    "Identity": lambda n, x: x,
    "Less": _elementwise(np.less, lambda n, a, b: _at_most(a + 1, b)),
    "LessOrEqual": _elementwise(np.less_equal, lambda n, a, b: _at_most(a, b)),
    "Log": _elementwise(np.log),
    "Max": _extreme(largest=True),
    "Min": _extreme(largest=False),
    "Mod": _mod,
    "Mul": _elementwise(np.multiply, lambda n, a, b: a * b),
    "Neg": _elementwise(np.negative, lambda n, a: -a),
    "Not": _elementwise(np.logical_not),
    "Or": _elementwise(np.logical_or),
    "Pow": _elementwise(lambda a, b: np.float_power(a, b).astype(a.dtype)),
    "Range": _range,
    "Reciprocal": _elementwise(np.reciprocal),
    "ReduceMax": _reduce(np.maximum),
    "ReduceMin": _reduce(np.minimum),
    "ReduceProd": _reduce(np.multiply),
    "ReduceSum": _reduce(np.add),
    "Round": _elementwise(np.rint),
    "Sin": _elementwise(np.sin),
    "Slice": _slice,
    "Sqrt": _elementwise(np.sqrt),
    "Sub": _elementwise(np.subtract, lambda n, a, b: a - b),
    "Transpose": lambda n, x: x.transpose(n.attribute("perm", None)),
    "Where": _elementwise(np.where, lambda n, condition, a, b: a if condition else b),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
}
