"""How a family of kernels lists its members."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Kernel(NamedTuple):
    function: Callable[..., Any]
    # Arithmetic is done in float64 and rounded once at the end. What only moves or compares values needs no copy.
    in_float64: bool


class KernelTable(dict[str, Kernel]):
    def computing(self, **functions: Callable[..., Any]) -> None:
        self.update({op: Kernel(function, True) for op, function in functions.items()})

    def exact(self, **functions: Callable[..., Any]) -> None:
        self.update({op: Kernel(function, False) for op, function in functions.items()})
