"""Operators whose result has a size that depends on data, as ONNX programs for the host."""

import numpy as np

from ....ir import dims
from ....ir.data_types import FLOATS
from ....ir.dims import Dim
from ....ir.graph import Value
from ....ops import MLOperand
from ..flatbuffer import Damaged
from ..node import Described, HostProgram, TfliteNode, runs_on_host
from ..tensors import Unsupported, held_type

_FAR = 2**62  # Past the end of any axis.


def _vector(n: TfliteNode, index: int) -> MLOperand:
    return n.b.cast(n.b.reshape(n.stored(index), [dims.number(dims.product(n.shape(index)))]), "int64")


def _data(n: TfliteNode, index: int = 0) -> Value:
    return n.value(index) if 0 in n.shape(index) else n.x(index)._value


def _program(
    n: TfliteNode, nodes: str, x: Value, known: list[Dim | None], **others: MLOperand | np.ndarray | np.generic
) -> HostProgram:
    """`nodes` makes `y` of `x` and the `others`. Where a size is not `known`, the file's is a guess that runs check."""
    tensor = n.outputs[0]
    if len(tensor.shape) == len(known):
        declared = [None if free else size or None for size, free in zip(tensor.shape, tensor.dynamic)]
        known = [theirs if ours is None else ours for ours, theirs in zip(known, declared)]
    inputs = {name: found._value for name, found in others.items() if isinstance(found, MLOperand)}
    constants = {name: found for name, found in others.items() if not isinstance(found, MLOperand)}
    return HostProgram(nodes, {"x": x, **inputs}, constants, {"y": Described(tuple(known), x.data_type)})


def _unknown(vector: MLOperand) -> list[Dim | None]:
    return [None] * dims.number(vector.shape[0])


@runs_on_host("RESHAPE")
def _reshape(n: TfliteNode) -> HostProgram:
    given = n.has(1) and len(n.shape(1)) == 1
    shape = _vector(n, 1) if given else n.b.constant(np.array(n.option("new_shape", ()), np.int64))
    return _program(n, "y = Reshape<allowzero=1>(x, shape)", _data(n), _unknown(shape), shape=shape)


@runs_on_host("BROADCAST_TO", "FILL")
def _expand(n: TfliteNode) -> HostProgram:
    x, shape = (_data(n, 1), _vector(n, 0)) if n.code == "FILL" else (_data(n), _vector(n, 1))
    return _program(n, "y = Expand(x, shape)", x, _unknown(shape), shape=shape)


@runs_on_host("TILE")
def _tile(n: TfliteNode) -> HostProgram:
    return _program(n, "y = Tile(x, repeats)", _data(n), [None] * len(n.shape()), repeats=_vector(n, 1))


@runs_on_host("PAD", "PADV2")
def _pad(n: TfliteNode) -> HostProgram:
    b, x = n.b, _data(n)
    widths = b.reshape(b.transpose(b.reshape(_vector(n, 1), [x.rank, 2])), [2 * x.rank])
    filler = b.reshape(n.x(2), []) if n.has(2) else np.zeros((), x.data_type)
    return _program(n, "y = Pad(x, widths, filler)", x, [None] * x.rank, widths=widths, filler=filler)


@runs_on_host("RANGE")
def _range(n: TfliteNode) -> HostProgram:
    start, limit, step = (n.b.reshape(n.stored(index), []) for index in range(3))
    if start.data_type != "float32":
        return _program(n, "y = Range(x, limit, step)", start._value, [None], limit=limit, step=step)
    # As at import, the steps are counted and added up in float32.
    nodes = """span = Sub(limit, x) ratio = Div(span, step) whole = Ceil(ratio) count = Cast<to=7>(whole)
        places = Range(zero, count, one) later = Cast<to=9>(places) terms = Where(later, step, x)
        y = CumSum(terms, zero)"""
    return _program(n, nodes, start._value, [None], limit=limit, step=step, zero=np.int64(0), one=np.int64(1))


@runs_on_host("SLICE")
def _slice(n: TfliteNode) -> HostProgram:
    x, starts, sizes = _data(n), _vector(n, 1), _vector(n, 2)
    # ONNX's Slice stops at the end of an axis, where LiteRT fails. So does a Gather of the last element taken.
    nodes = """whole = Shape(x) to_end = Less(sizes, zero) sum = Add(starts, sizes) ends = Where(to_end, whole, sum)
        early = Less(starts, zero) late = Greater(ends, whole) outside = Or(early, late) faults = Cast<to=7>(outside)
        zeros = Gather(zero, faults) checked = Add(starts, zeros) y = Slice(x, checked, ends)"""
    weight = n.value(2).weight
    fixed = [-1] * x.rank if weight is None else weight.array().reshape(-1).tolist()
    if not x.rank == len(fixed) == starts.shape[0]:
        raise Damaged(f"its starts and sizes do not suit the shape {list(x.shape)}")
    known = [size if size >= 0 else None for size in fixed]
    return _program(n, nodes, x, known, starts=starts, sizes=sizes, zero=np.zeros(1, np.int64))


@runs_on_host("STRIDED_SLICE")
def _strided_slice(n: TfliteNode) -> HostProgram:
    x, strides = _data(n), np.array(n.integers(3), np.int64)
    if n.option("ellipsis_mask") or n.option("new_axis_mask") or n.option("offset"):
        raise Unsupported("with an ellipsis, a new axis or an offset, and positions that depend on data")
    if len(strides) > x.rank or not strides.all():
        raise Damaged(f"its strides {strides.tolist()} do not suit the shape {list(x.shape)}")
    from_first, to_last, shrinks = (
        (n.option(f"{mask}_mask") >> np.arange(len(strides)) & 1).astype(bool)
        for mask in ("begin", "end", "shrink_axis")
    )
    strides[shrinks] = 1
    nodes = """starts = Where(from_first, first, begins) given = Where(to_last, last, ends)
        next = Add(starts, one) is_final = Equal(starts, minus_one) after = Where(is_final, last, next)
        stops = Where(shrinks, after, given) cut = Slice(x, starts, stops, axes, strides)"""
    nodes += " y = Squeeze(cut, shrunk)" if shrinks.any() else " y = Identity(cut)"
    is_whole = from_first & to_last & (abs(strides) == 1)
    known = [size if axis >= len(strides) or is_whole[axis] else None for axis, size in enumerate(x.shape)]
    return _program(
        n,
        nodes,
        x,
        [size for axis, size in enumerate(known) if not shrinks[axis : axis + 1].any()],
        begins=_vector(n, 1),
        ends=_vector(n, 2),
        strides=strides,
        axes=np.arange(len(strides)),
        first=np.where(strides > 0, 0, _FAR),
        last=np.where(strides > 0, _FAR, -_FAR),
        from_first=from_first,
        to_last=to_last,
        shrinks=shrinks,
        shrunk=np.flatnonzero(shrinks),
        one=np.int64(1),
        minus_one=np.int64(-1),
    )


@runs_on_host("WHERE")
def _where(n: TfliteNode) -> HostProgram:
    """The coordinates of the elements that are not 0."""
    x = n.stored()
    is_set = n.b.not_equal(x, n.b.constant(0, x.data_type))
    found = Described((None, len(x.shape)), "int64")
    return HostProgram("columns = NonZero(x) y = Transpose(columns)", {"x": is_set._value}, {}, {"y": found})


@runs_on_host("UNIQUE")
def _unique(n: TfliteNode) -> HostProgram:
    """The values in the order of their first appearance, and the place of each element among them."""
    x = n.stored()._value
    if x.rank != 1 or len(n.outputs) != 2:
        raise Damaged(f"it takes a vector, and has two outputs; got {list(x.shape)}")
    # ONNX Runtime has no kernel for most integer types.
    wide, index_type = n.b.cast(n.stored(), "float32" if x.data_type in FLOATS else "int64"), n.outputs[1].type
    nodes = "found, first, places = Unique<sorted=0>(wide) y = Gather(x, first) index = CastLike(places, like)"
    outputs = {"y": Described((None,), x.data_type), "index": Described(x.shape, held_type(index_type))}
    return HostProgram(nodes, {"x": x, "wide": wide._value}, {"like": np.zeros(1, held_type(index_type))}, outputs)


@runs_on_host("TOPK_V2")
def _top_k(n: TfliteNode) -> HostProgram:
    x, shape = _data(n), (*n.shape()[:-1], None)
    nodes = "y, places = TopK(x, k) index = Cast<to=6>(places)"
    outputs = {"y": Described(shape, x.data_type), "index": Described(shape, "int32")}
    return HostProgram(nodes, {"x": x, "k": _vector(n, 1)._value}, {}, outputs)
