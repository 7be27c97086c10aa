"""Each operator as Core AI's operations.

A lowering takes the emitter and then the arguments of the operator's method. The table says which nodes it is given.
"""

import itertools
from collections.abc import Sequence

from ...ir import dims
from ...ir.data_types import FLOATS, INTEGER_RANGE
from ...ir.dims import Dim
from ...ir.graph import Value
from . import composites, images, integers, low_precision
from .barriers import unmerged
from .emitter import Emitter, Lowering, type_of, unsigned
from .library import Tensor, ai

Sizes = Sequence[int]
_PADDING_MODES = {"constant": "constant", "edge": "replicate", "reflection": "reflect"}


def _direct(name: str) -> Lowering:
    return lambda e, **operands: getattr(ai, name)(*(e[value] for value in operands.values()))


def _arithmetic(name: str, merged_with: Sequence[str]) -> Lowering:
    def lower(e: Emitter, a: Value, b: Value) -> Tensor:
        x, y = (e[own] if other.weight is None else unmerged(e[own], merged_with) for own, other in ((a, b), (b, a)))
        return getattr(ai, name)(x, y)

    return lower


def _logic(name: str) -> Lowering:
    return lambda e, **operands: getattr(ai, name)(*map(e.boolean, operands.values()))


def _floor(e: Emitter, x: Tensor, data_type: str) -> Tensor:
    return ai.broadcasting_floor_divide(x, e.constant(1, data_type))


def _turned_over(e: Emitter, x: Tensor, data_type: str) -> Tensor:
    """The same values in the opposite order of size. Negating an integer could overflow."""
    if data_type in FLOATS:
        return ai.broadcasting_mul(x, e.constant(-1, data_type))
    return ai.broadcasting_sub(e.constant(sum(INTEGER_RANGE[data_type]), data_type), x)


def _ceil(e: Emitter, input: Value) -> Tensor:
    data_type = input.data_type
    return _turned_over(e, _floor(e, _turned_over(e, e[input], data_type), data_type), data_type)


def _reduce(name: str) -> Lowering:
    def lower(e: Emitter, input: Value, axes: Sizes, keep_dimensions: bool) -> Tensor:
        y = getattr(ai, name)(e[input], sorted(axes))
        return y if keep_dimensions else ai.shrink_dims(y, sorted(axes))

    return lower


def _find(largest: bool) -> Lowering:
    def lower(e: Emitter, input: Value, axis: int, keep_dimensions: bool, output_data_type: str) -> Tensor:
        x = e[input] if largest else _turned_over(e, e[input], input.data_type)
        positions = ai.cast(ai.argmax(x, axis), getattr(ai, output_data_type))
        return positions if keep_dimensions else ai.shrink_dims(positions, [axis])

    return lower


def _top_k(e: Emitter, input: Value, k: Dim, axis: int, largest: bool) -> list[Tensor]:
    positions = e.part(ai.cast(ai.argsort(e[input], axis, largest, True), ai.int32), input.shape, axis, 0, k)
    return [ai.gather_along_axis(e[input], positions, axis), ai.cast(positions, ai.int64)]


def _gemm(
    e: Emitter,
    a: Value,
    b: Value,
    alpha: float,
    beta: float,
    a_transpose: bool,
    b_transpose: bool,
    c: Value | None = None,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else ai.broadcasting_mul(x, e.constant(factor, a.data_type))

    factors = [
        ai.transpose(e[x], unsigned(1, 0)) if turns else e[x] for x, turns in ((a, a_transpose), (b, b_transpose))
    ]
    product = scaled(ai.broadcasting_batch_matmul(*factors), alpha)
    return product if c is None else ai.broadcasting_add(product, scaled(e[c], beta))


def _pad(e: Emitter, input: Value, beginning_padding: Sizes, ending_padding: Sizes, mode: str, value: float) -> Tensor:
    widths = unsigned(*itertools.chain(*zip(beginning_padding, ending_padding)))
    return ai.pad(e[input], widths, e.constant(value, input.data_type), _PADDING_MODES[mode])


def _slice(e: Emitter, input: Value, starts: Sequence[Dim], sizes: Sequence[Dim], strides: Sizes) -> Tensor:
    ends = [start + size for start, size in zip(starts, sizes)]
    steps = [min(stride, 2**30) for stride in strides]
    return e.slice(e[input], starts, ends, steps, list(map(dims.ceil_divide, sizes, strides)))


def _update_slice(e: Emitter, input: Value, update: Value, start: Value, axis: int) -> Tensor:
    starts = ai.broadcasting_mul(e[start], e.sizes([int(index == axis) for index in range(input.rank)]))
    return ai.slice_update(
        e[input], starts, ai.add(starts, e.sizes(update.shape)), e.sizes([1] * input.rank), e[update]
    )


def _split(e: Emitter, input: Value, splits: Sequence[Dim], axis: int) -> list[Tensor]:
    ends = itertools.pairwise(itertools.accumulate(splits, initial=0))
    return [e.part(e[input], input.shape, axis, start, end) for start, end in ends]


def _gather(e: Emitter, input: Value, indices: Value, axis: int) -> Tensor:
    before, after = input.shape[:axis], input.shape[axis + 1 :]
    if axis == 0:
        return ai.gather_nd(e[input], e.reshape(e[indices], [*indices.shape, 1]))
    count = dims.product(indices.shape)
    line = e.reshape(e[indices], [*[1] * axis, count, *[1] * len(after)])
    found = ai.gather_along_axis(e[input], e.broadcast(line, [*before, count, *after]), axis)
    return e.reshape(found, [*before, *indices.shape, *after])


def _scatter_nd(e: Emitter, input: Value, indices: Value, updates: Value) -> Tensor:
    """Indices that are not a matrix stop the process."""
    count, depth = dims.product(indices.shape[:-1]), dims.number(indices.shape[-1])
    slices = e.reshape(e[updates], [count, *input.shape[depth:]])
    return ai.scatter_nd(e[input], e.reshape(e[indices], [count, depth]), slices)


def _arange(e: Emitter, count: Dim) -> Tensor:
    return ai.cast(ai.range_(0, e.reshape(e.sizes([count]), []), 1), ai.int64)


_DIRECT = {
    **{op: op for op in ("cos", "erf", "exp", "gelu", "log", "relu", "sigmoid", "sin", "sqrt", "tan", "tanh")},
    **{op: f"broadcasting_{op}" for op in ("equal", "greater", "not_equal", "pow")},
    "abs": "abs_",
    "gather_nd": "gather_nd",
    "matmul": "broadcasting_batch_matmul",
    "max": "broadcasting_maximum",
    "min": "broadcasting_minimum",
    "round_even": "round_",
}

LOWERINGS: dict[str, Lowering] = {
    **{op: _direct(name) for op, name in _DIRECT.items()},
    **{op: _reduce(op) for op in ("reduce_max", "reduce_mean", "reduce_min", "reduce_product", "reduce_sum")},
    **{op: _arithmetic(f"broadcasting_{op}", ("add", "sub")) for op in ("add", "sub")},
    **{op: _arithmetic(f"broadcasting_{name}", ("divide", "mul")) for op, name in (("div", "divide"), ("mul", "mul"))},
    **composites.LOWERINGS,
    **images.LOWERINGS,
    **integers.LOWERINGS,
    **low_precision.LOWERINGS,
    "_arange": _arange,
    "_dimensions": lambda e, values: ai.cast(e.sizes(values), ai.int64),
    "_gelu_tanh": lambda e, input: ai.gelu(e[input], approximate="tanh"),
    "_top_k": _top_k,
    "_update_slice": _update_slice,
    "arg_max": _find(largest=True),
    "arg_min": _find(largest=False),
    "ceil": _ceil,
    "concat": lambda e, inputs, axis: ai.concat(axis, [e[value] for value in inputs]),
    "expand": lambda e, input, new_shape: e.broadcast(e[input], new_shape),
    "floor": lambda e, input: _floor(e, e[input], input.data_type),
    "gather": _gather,
    "gather_elements": lambda e, input, indices, axis: ai.gather_along_axis(e[input], e[indices], axis),
    "gemm": _gemm,
    "identity": lambda e, input: e[input],
    "lesser": lambda e, a, b: ai.broadcasting_greater(e[b], e[a]),
    "logical_and": _logic("broadcasting_and"),
    "logical_not": _logic("not_"),
    "logical_or": _logic("broadcasting_or"),
    "logical_xor": _logic("broadcasting_xor"),
    "pad": _pad,
    "reshape": lambda e, input, new_shape: e.reshape(e[input], new_shape),
    "reverse": lambda e, input, axes: ai.reverse(e[input], sorted(axes)),
    "scatter_elements": lambda e, input, indices, updates, axis: ai.scatter_along_axis(
        type_of(input), e[input], e[indices], e[updates], axis
    ),
    "scatter_nd": _scatter_nd,
    "slice": _slice,
    "softmax": lambda e, input, axis: ai.softmax(e[input], axis),
    "split": _split,
    "tile": lambda e, input, repetitions: ai.tile(e[input], unsigned(*repetitions)),
    "transpose": lambda e, input, permutation: ai.transpose(e[input], unsigned(*permutation)),
    "where": lambda e, condition, true_value, false_value: ai.broadcasting_where(
        e.boolean(condition), e[true_value], e[false_value]
    ),
}
