"""Sizes that depend on dynamic dimensions, as a format's own operators work them out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..ir import dims
from ..ir.dims import Dim


def computed(
    dim: Dim, number: Callable[[int], Any], name: Callable[[str], Any], apply: Callable[[str, Any, Any], Any]
) -> Any:
    """Each callback makes a tensor. `apply` is given "add", "mul" or "floor_div", and two of them."""
    return dims.fold(dim, lambda n: _Size(number(n), apply), lambda text: _Size(name(text), apply)).tensor


def from_the_end(place: Dim, length: Dim) -> Dim:
    """A position in a slice, counted from the end where that makes it a constant."""
    back = place - length
    return back if not isinstance(place, int) and isinstance(back, int) and back < 0 else place


@dataclass(frozen=True)
class _Size:
    tensor: Any
    apply: Callable[[str, Any, Any], Any]

    def __add__(self, other: _Size) -> _Size:
        return self._with("add", other)

    def __mul__(self, other: _Size) -> _Size:
        return self._with("mul", other)

    def __floordiv__(self, other: _Size) -> _Size:
        return self._with("floor_div", other)

    def _with(self, op: str, other: _Size) -> _Size:
        return _Size(self.apply(op, self.tensor, other.tensor), self.apply)
