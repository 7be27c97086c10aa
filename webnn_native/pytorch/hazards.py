"""Finds what AOTAutograd would not reproduce. A graph that has any of it runs eagerly as a whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph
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
        result = op(*args, **kwargs)
        if not isinstance(op, torch._ops.OpOverload):
            return result
        if draws_random_numbers(op, args, kwargs):
            self._draws += 1
            self._is_rewritten_wrongly |= op.overloadpacket not in _RANDOM_AS_WRITTEN
        self._has_stride_tricks |= op.overloadpacket in _STRIDE_TRICKS
        if op._schema.is_mutable:
            self._writes = True
            self._is_rewritten_wrongly |= any(map(self._comes_from_overlap, tree_leaves(kwargs.get("out", args[:1]))))
        elif op.is_view and self._comes_from_overlap(args[0]):
            self._views_of_overlap |= {id(view): view for view in tree_leaves(result)}
        return result

    def _comes_from_overlap(self, value: Any) -> bool:
        return id(value) in self._views_of_overlap or _overlaps_itself(value)


def _overlaps_itself(value: Any) -> bool:
    """As the result of `expand` does."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    span = 1
    for stride, size in sorted(zip(map(example_size, value.stride()), map(example_size, value.shape))):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False
