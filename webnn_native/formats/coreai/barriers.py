"""Keeps Core AI's compiler from merging two steps where that changes the answer.

It makes `x` of `x / 2 * 2`, even for integers, of `x + 1e9 - 1e9`, and of a float that is cast to an integer and back.
It does not see through the maximum of a value and itself.
"""

from collections.abc import Sequence
from typing import Any

from .library import Tensor, ai

_RESHAPING = ("expand_dims", "reshape", "shrink_dims")
_MOVING = ("broadcast_to", "reshape", "transpose")


def unmerged(x: Tensor, operations: Sequence[str]) -> Tensor:
    """For an operand of arithmetic with a constant, if it is the result of one of these with another constant."""
    maker = _maker(x._to_mlir())
    merges = _kind(maker) in operations and any(_kind(_maker(operand)) == "constant" for operand in maker.operands)
    return ai.broadcasting_maximum(x, x) if merges else x


def after_cast(x: Tensor) -> Tensor:
    """For the operand of a cast. One from bool loses nothing."""
    maker = _maker(x._to_mlir())
    merges = _kind(maker) == "cast" and ai.Value._from_mlir(maker.operands[0]).type.dtype != ai.bool_
    return ai.broadcasting_maximum(x, x) if merges else x


def is_moved_past_arithmetic(reshaped: Tensor) -> bool:
    """Whether its type shows only ones in front of its source's. Then the compiler reshapes the sum or product instead.

    That is wrong if the other operand broadcasts it, or if the dynamic sizes, which types do not tell apart, differ.
    """
    shape, value = _sizes(reshaped), reshaped._to_mlir()
    while -1 in shape and _kind(value.owner) in _RESHAPING:
        value = value.owner.operands[0]
        source = _sizes(ai.Value._from_mlir(value))
        added = len(shape) - len(source)
        if shape == [1] * added + source and (added or shape.count(-1) > 1):
            return True
    return False


def _sizes(x: Tensor) -> list[int]:
    return [max(size, -1) for size in x.type.shape]


def _maker(value: Any) -> Any:
    while _kind(value.owner) in _MOVING:
        value = value.owner.operands[0]
    return value.owner


def _kind(maker: Any) -> str:
    """An input's maker is a block, which has no name."""
    return getattr(maker, "name", "").rpartition(".")[2].removeprefix("broadcasting_")
