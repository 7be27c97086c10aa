"""Operators that read or replace a box of a tensor."""

from typing import NamedTuple

from ....ir import dims
from ....ir.dims import Dim
from ....ops import MLOperand
from ....ops.movement import with_size
from ..flatbuffer import Damaged
from ..node import Result, TfliteNode, lowers


class _Span(NamedTuple):
    """What is taken from one axis, counted from its low end. A negative stride reverses it."""

    start: Dim
    size: Dim
    stride: int = 1


@lowers("SLICE")
def _slice(n: TfliteNode) -> Result:
    starts, sizes = n.dims(1), n.dims(2)
    if not len(starts) == len(sizes) == len(n.shape()):
        raise Damaged(f"its starts {starts} and sizes {sizes} do not suit the shape {list(n.shape())}")
    sizes = [whole - start if size == -1 else size for whole, start, size in zip(n.shape(), starts, sizes)]
    return n.empty(sizes) if 0 in sizes else n.b.slice(n.x(), starts, sizes)


@lowers("STRIDED_SLICE")
def _strided_slice(n: TfliteNode) -> Result:
    """NumPy's indexing. Each mask has a bit for each entry, which makes it `:`, `...`, None or a lone index."""
    begins, ends, strides, shape = n.dims(1), n.dims(2), n.integers(3), n.shape()
    if not len(begins) == len(ends) == len(strides) or 0 in strides:
        raise Damaged(f"it goes from {begins} to {ends} by {strides}")

    def marked(mask: str, entry: int) -> bool:
        return bool(n.option(f"{mask}_mask") >> entry & 1)

    spans: list[_Span] = []
    result: list[Dim] = []

    def take(span: _Span) -> None:
        spans.append(span)
        result.append(dims.ceil_divide(span.size, abs(span.stride)))

    for entry, (begin, end, stride) in enumerate(zip(begins, ends, strides)):
        if marked("ellipsis", entry):
            following = sum(not marked("new_axis", later) for later in range(entry + 1, len(begins)))
            for size in shape[len(spans) : len(shape) - following]:
                take(_Span(0, size))
        elif marked("new_axis", entry):
            result.append(1)
        elif len(spans) == len(shape):
            raise Damaged(f"it has more entries than the shape {list(shape)}")
        elif marked("shrink_axis", entry):
            spans.append(_Span(0 if marked("begin", entry) else _from_start(begin, shape[len(spans)]), 1))
        else:
            end = _from_start(begin, shape[len(spans)]) + end if n.option("offset") else end
            bounds = None if marked("begin", entry) else begin, None if marked("end", entry) else end
            take(_span(*bounds, stride, shape[len(spans)]))
    for size in shape[len(spans) :]:
        take(_Span(0, size))
    if 0 in result:
        return n.empty(result)
    x = n.x()
    if any(span[:2] != (0, size) or abs(span.stride) > 1 for span, size in zip(spans, shape)):
        x = n.b.slice(x, [s.start for s in spans], [s.size for s in spans], strides=[abs(s.stride) for s in spans])
    if backward := [axis for axis, span in enumerate(spans) if span.stride < 0]:
        x = n.b.reverse(x, axes=backward)
    return x if x.shape == tuple(result) else n.b.reshape(x, result)


def _from_start(index: Dim, size: Dim) -> Dim:
    return index + size if dims.exceeds(0, index) else index


def _span(begin: Dim | None, end: Dim | None, stride: int, size: Dim) -> _Span:
    if stride > 0 and not all(isinstance(part, int | None) for part in (begin, end, size)):
        # The slice checks at each run that this lies within the axis. If not, the model is built for that shape.
        start = 0 if begin is None else _from_start(begin, size)
        return _Span(start, (size if end is None else _from_start(end, size)) - start, stride)
    first, last = (None if bound is None else dims.number(bound) for bound in (begin, end))
    taken = range(dims.number(size))[first:last:stride]
    return _Span(min(taken[0], taken[-1]), abs(taken[-1] - taken[0]) + 1, stride) if taken else _Span(0, 0)


@lowers("DYNAMIC_UPDATE_SLICE")
def _update_slice(n: TfliteNode) -> MLOperand:
    """How language models write to their KV cache. The starts may be data, and are moved so that the update fits."""
    b, x, update, starts = n.b, n.x(0), n.x(1), n.b.cast(n.stored(2), "int32")
    rank = len(x.shape)
    if len(update.shape) != rank or starts.shape != (rank,):
        raise Damaged(f"its update {list(update.shape)} does not suit the shape {list(x.shape)}")
    inside = b.constant(1, "uint8")
    for axis, (whole, part) in enumerate(zip(x.shape, update.shape)):
        if whole == part:
            continue
        start = b.clamp(b.slice(starts, [axis], [1]), min_value=0, max_value=dims.number(whole - part))
        offsets = b.cast(b._arange(whole), "int32") - start
        nearest = b.clamp(offsets, min_value=0, max_value=dims.number(part) - 1)
        update = b.gather(update, nearest, axis=axis)
        inside = b.logical_and(inside, b.reshape(b.equal(offsets, nearest), with_size((1,) * rank, axis, whole)))
    return b.where(inside, update, x)
