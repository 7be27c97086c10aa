"""Sequences whose items are known at import, as PyTorch writes `split` and `unbind`. Any other is the host's."""

from collections.abc import Sequence

import numpy as np

from ....ir import dims
from ..node import LOWERINGS, Invalid, OnnxNode, Result, Unsupported, as_operand
from ..tensors import Tensor

MAX_ITEMS = 4096


def _sequence(items: Sequence[Tensor]) -> Tensor:
    return Tensor("sequence", (), stands_for=tuple(items))


def _items(n: OnnxNode) -> list[Tensor]:
    if (items := n.tensor(0).stands_for) is None:
        raise Unsupported
    return list(items)


def _position(n: OnnxNode, index: int, count: int, default: int) -> int:
    """`default` is also the last position that there is."""
    if not n.has(index):
        return default
    position = n.tensor(index).numbers()
    if position is None or not -count <= position.item() <= default:
        raise Unsupported
    return position.item() + count if position.item() < 0 else position.item()


def _at(n: OnnxNode) -> Tensor:
    items = _items(n)
    return items[_position(n, 1, len(items), len(items) - 1)]


def _insert(n: OnnxNode) -> Tensor:
    items = _items(n)
    items.insert(_position(n, 2, len(items), len(items)), n.tensor(1))
    return _sequence(items)


def _erase(n: OnnxNode) -> Tensor:
    if not (items := _items(n)):
        raise Unsupported
    del items[_position(n, 1, len(items), len(items) - 1)]
    return _sequence(items)


def _split(n: OnnxNode) -> Tensor:
    if n.tensor(0).is_opaque:
        raise Unsupported
    axis, given = n.axis(0), n.tensor(1).values() if n.has(1) else np.array(1)
    size = n.shape()[axis]
    if given is None or (given.ndim == 0 and not (isinstance(size, int) and given.dtype != object)):
        raise Unsupported
    if given.ndim == 0 and given.item() < 1:
        raise Invalid(f"split must be 1 or more; got {given.item()}")
    if (given.size if given.ndim else dims.number(size) // given.item()) > MAX_ITEMS:
        raise Unsupported
    sizes = given.tolist() if given.ndim else [min(given.item(), size - s) for s in range(0, size, given.item())]
    if 0 in sizes:
        raise Unsupported
    parts = n.b.split(n[0], sizes, axis=axis)
    if not (n.has(1) or n.attribute("keepdims", 1)):
        parts = [n.b.reshape(part, n.shape()[:axis] + n.shape()[axis + 1 :]) for part in parts]
    return _sequence([Tensor(n.tensor(0).type, part.shape, operand=part, decided_by=None) for part in parts])


def _concat(n: OnnxNode) -> Result:
    if not (items := _items(n)) or any(item.is_opaque for item in items):
        raise Unsupported
    parts, stacks = [as_operand(n.b, item) for item in items], n.attribute("new_axis", 0)
    axis = n.axis(rank=len(parts[0].shape) + stacks)
    if stacks:
        parts = [n.b.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    joined = n.b.concat(parts, axis)
    return Tensor(items[0].type, joined.shape, operand=joined)


OPERATORS = {
    "ConcatFromSequence": _concat,
    "SequenceAt": _at,
    "SequenceConstruct": lambda n: _sequence([n.tensor(index) for index in range(len(n.inputs))]),
    "SequenceEmpty": lambda n: _sequence([]),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda n: Tensor.known(np.array(len(_items(n)), np.int64), "int64"),
    "SplitToSequence": _split,
}
LOWERINGS.update(OPERATORS)
