"""Folds rearrangements of large weights without doing them yet, for a backend that writes its weights to a file.

Each is computed when its bytes are asked for and is not kept, so only one of them is in memory at a time.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import xxhash

from ... import kernels
from ...ir.data_types import FLOATS, Array
from ...ir.graph import Graph, Node, Value
from ...ir.weights import Weight
from ..rewriter import Rewriter

_REARRANGING = frozenset({"concat", "reshape", "reverse", "slice", "split", "transpose"})
_STRIP = 64
_MAX_CHAIN = 8  # Reading the result runs the whole chain again, by recursion.


class Derived(Weight):
    """A weight that is computed from `sources` each time it is read. Equal text in `how` means an equal computation."""

    __slots__ = ("depth", "how", "sources")

    def __init__(
        self, compute: Callable[..., Array], how: str, sources: Sequence[Weight], shape: tuple[int, ...], data_type: str
    ) -> None:
        def load() -> Array:
            return _contiguous(compute(*(source.array() for source in sources))).reshape(-1).view(np.uint8)

        super().__init__(load, shape, data_type)
        self.how, self.sources = how, sources
        self.depth = 1 + max(map(_depth, sources), default=0)

    def reshaped(self, shape: tuple[int, ...]) -> Weight:
        return Derived(lambda array: array, "reshaped", [self], shape, self.data_type)

    def identity(self) -> Hashable:
        return self  # The address of its bytes would not do: the next one may be computed in the same memory.


def content_key(weight: Weight) -> str:
    """Equal for weights that hold the same values, and found without computing a derived one."""
    if isinstance(weight, Derived):
        return repr((weight.how, weight.shape, weight.data_type, [content_key(source) for source in weight.sources]))
    return f"{weight.data_type}{weight.shape}{xxhash.xxh3_128_hexdigest(weight.stored_bytes().data)}"


def fold_when_read(graph: Graph) -> Graph:
    return Rewriter().rewrite(graph, deferred_results)


def deferred_results(node: Node) -> list[Value] | None:
    """Constants for the outputs of a node that only rearranges constants."""
    rearranges = node.op in _REARRANGING or (
        node.op == "cast" and node.data_type in FLOATS and node.outputs[0].data_type in FLOATS
    )
    if not rearranges or any(value.weight is None or _depth(value.weight) >= _MAX_CHAIN for value in node.inputs):
        return None
    return [Value.of(_deferred(node, index)) for index in range(len(node.outputs))]


def _depth(weight: Weight) -> int:
    return weight.depth if isinstance(weight, Derived) else 0


def _deferred(node: Node, index: int) -> Derived:
    result, sources = node.outputs[index], [value.weight for value in node.inputs if value.weight is not None]
    how = repr((node.op, node.options, index))
    return Derived(lambda *arrays: kernels.evaluate(node, arrays)[index], how, sources, result.sizes, result.data_type)


def _contiguous(array: Array) -> Array:
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.ascontiguousarray(array)
    # A transposed matrix is copied in strips, which stay in the processor's cache.
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _STRIP):
        copy[:, start : start + _STRIP] = array[:, start : start + _STRIP]
    return copy
