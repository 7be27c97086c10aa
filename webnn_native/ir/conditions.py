"""What a graph with dynamic dimensions needs to be true of them, checked at each run."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from . import dims
from .dims import Dim


class Condition(NamedTuple):
    left: Dim
    relation: Literal["==", "<=", "to be 1 or"]
    right: Dim

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            left, right = dims.evaluate(self.left, sizes), dims.evaluate(self.right, sizes)
        except ZeroDivisionError:
            return False
        return (
            left <= right if self.relation == "<=" else left == right or (self.relation == "to be 1 or" and left == 1)
        )

    def decide(self) -> bool | None:
        """Whether it holds whatever the names stand for, or None if that depends on them."""
        if self.relation == "<=":
            return (
                True
                if dims.never_negative(self.right - self.left)
                else False
                if dims.exceeds(self.left, self.right)
                else None
            )
        if self.left == self.right or (self.relation == "to be 1 or" and self.left == 1):
            return True
        may_be_one = self.relation == "to be 1 or" and not isinstance(self.left, int)
        return False if dims.differ(self.left, self.right) and not may_be_one else None

    def names(self) -> set[str]:
        return dims.names_in(self.left) | dims.names_in(self.right)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"
