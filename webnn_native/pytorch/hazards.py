"""Finds what AOTAutograd would not reproduce. A graph that has any of it runs eagerly as a whole."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .operators import aten, draws_random_numbers, example_size

# The others, such as dropout and `normal_`, are rewritten into operators that draw differently.
_RANDOM_AS_WRITTEN = {
    *(aten.multinomial, aten.rand, aten.rand_like, aten.randint, aten.randint_like),
    *(aten.randn, aten.randn_like, aten.randperm),
}
# A write is redone by inverting the views that lead to it, and these have no inverse.
_STRIDE_TRICKS = {aten.as_strided, aten.as_strided_, aten.unfold}


def cannot_be_traced(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """With dynamic shapes, AOTAutograd fails beyond recovery on a write to inputs that share memory, or to `.data`."""

    def is_written(node: Node) -> bool:
        value = node.meta.get("example_value")
        return isinstance(value, torch.Tensor) and not value.is_inference() and value._version > 0

    written = [index for index, node in enumerate(graph.graph.find_nodes(op="placeholder")) if is_written(node)]
    data = [node for node in graph.graph.nodes if getattr(node.target, "__name__", None) == "_get_data_attr"]
    return overlap(inputs, written) or any(map(is_written, data))


def changes_layouts(graph: Graph, traced: Graph, written: Collection[int], outputs: Sequence[Any]) -> bool:
    """A write becomes a new tensor, which may not have the strides or the offset of the one that was written to."""
    before, after = (found.output_node().args[0][::-1] for found in (graph, traced))  # Written inputs come first.
    for output, old, new in zip(outputs[::-1], before, after):
        kind = output.output_type.name
        if kind == "alias_of_input" and output.base_idx in written:
            return True
        is_computed = kind != "is_input" and isinstance(old, Node) and isinstance(new, Node)
        if is_computed and _strides(old.meta.get("example_value")) != _strides(new.meta.get("val")):
            return True
    return False


def _strides(value: Any) -> list[tuple[int, int]]:
    """With the size of each axis, but for those of one element."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return []
    axes = zip(map(example_size, value.stride()), map(example_size, value.shape))
    return [(stride, size) for stride, size in axes if size > 1]


def overlap(args: Sequence[Any], written: Collection[int]) -> bool:
    """By address, since two storages may wrap one NumPy array."""
    storages = {
        index: arg.untyped_storage()
        for index, arg in enumerate(args)
        if isinstance(arg, torch.Tensor) and arg.layout == torch.strided
    }
    spans = {index: (storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for index, storage in storages.items()}
    return any(
        index != other and start < spans[index][1] and spans[index][0] < end
        for index in spans.keys() & written
        for other, (start, end) in spans.items()
    )


class Hazards(TorchDispatchMode):  # type: ignore[misc]
    """Sees the operators of a graph as they were written, while AOTAutograd traces it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0
        self._views_of_overlap: dict[int, torch.Tensor] = {}
        self._writes = self._has_stride_tricks = self._is_rewritten_wrongly = False

    def start(self) -> "Hazards":
        self._draws = 0  # The graph is traced more than once.
        return self

    def survive(self, traced: Graph) -> bool:
        """Whether the traced graph does all that was seen. It lacks draws whose results are unused."""
        draws = sum(draws_random_numbers(node.target, node.args, node.kwargs) for node in traced.nodes)
        return (
            draws == self._draws and not self._is_rewritten_wrongly and not (self._writes and self._has_stride_tricks)
        )

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        strides_before = _strides(args[0]) if op is aten.as_strided_.default else None
        result = op(*args, **kwargs)
        if strides_before is not None and strides_before == _strides(result) and len(args) == 3 and not kwargs:
            return result  # Global pooling in channels-last does this, to axes of one element.
        if not isinstance(op, torch._ops.OpOverload):
            return result
        if draws_random_numbers(op, args, kwargs):
            self._draws += 1
            self._is_rewritten_wrongly |= op.overloadpacket not in _RANDOM_AS_WRITTEN
        self._has_stride_tricks |= op.overloadpacket in _STRIDE_TRICKS
        if op._schema.is_mutable:
            self._writes = True
            targets = tree_leaves(kwargs.get("out", args[:1]))
            # Writes to several tensors are redone as if at once, so one does not see another to the same memory.
            self._is_rewritten_wrongly |= len(targets) > 1 or any(map(self._comes_from_overlap, targets))
        elif op.is_view and self._comes_from_overlap(args[0]):
            self._views_of_overlap |= {id(view): view for view in tree_leaves(result)}
        return result

    def _comes_from_overlap(self, value: Any) -> bool:
        return id(value) in self._views_of_overlap or _overlaps_itself(value)


def _overlaps_itself(value: Any) -> bool:
    """As the result of `expand` does."""
    span = 1
    for stride, size in sorted(_strides(value)):
        if stride < span:
            return True
        span += stride * (size - 1)
    return False
