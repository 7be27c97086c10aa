"""The handle on a value that builder methods take and return."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from numpy.typing import ArrayLike

from ..ir import arrays
from ..ir.dims import Shape
from ..ir.graph import Value

if TYPE_CHECKING:
    from . import Builder
    from .base import BuilderBase


class MLOperand:
    """An input, a constant or an operator's result, in the graph of the builder that made it.

    `+`, `-`, `*`, `/`, `@` and unary `-` call `add`, `sub`, `mul`, `div`, `matmul` and `neg`. A number or an
    array on either side becomes a constant of the operand's type.
    """

    __slots__ = ("_builder", "_value")
    __array_ufunc__ = None  # Makes `array + operand` reach __radd__, instead of adding to each element in turn.

    def __init__(self, builder: BuilderBase, value: Value) -> None:
        self._builder = cast("Builder", builder)
        self._value = value

    @property
    def shape(self) -> Shape:
        """The size of each axis. One that depends on dynamic dimensions is an expression that takes arithmetic."""
        return self._value.shape

    @property
    def data_type(self) -> str:
        """The type of the elements, such as `"float32"`."""
        return self._value.data_type

    def __repr__(self) -> str:
        return f"<MLOperand {self.data_type} {list(self.shape)}>"

    def _beside(self, other: MLOperand | ArrayLike) -> MLOperand:
        if isinstance(other, MLOperand):
            return other
        if isinstance(other, float) and other.is_integer() and self.data_type.startswith(("int", "uint")):
            other = int(other)
        # Converted as an array is, since casting a scalar would turn `integers * 0.5` into `integers * 0`.
        what = f"the number or array beside {self!r}"
        return self._builder.constant(
            arrays.convert(arrays.as_array(other, what), self.data_type, what), self.data_type
        )

    def __add__(self, other: MLOperand | ArrayLike) -> MLOperand:
        return self._builder.add(self, self._beside(other))

    def __radd__(self, other: ArrayLike) -> MLOperand:
        return self._builder.add(self._beside(other), self)

    def __sub__(self, other: MLOperand | ArrayLike) -> MLOperand:
        return self._builder.sub(self, self._beside(other))

    def __rsub__(self, other: ArrayLike) -> MLOperand:
        return self._builder.sub(self._beside(other), self)

    def __mul__(self, other: MLOperand | ArrayLike) -> MLOperand:
        return self._builder.mul(self, self._beside(other))

    def __rmul__(self, other: ArrayLike) -> MLOperand:
        return self._builder.mul(self._beside(other), self)

    def __truediv__(self, other: MLOperand | ArrayLike) -> MLOperand:
        return self._builder.div(self, self._beside(other))

    def __rtruediv__(self, other: ArrayLike) -> MLOperand:
        return self._builder.div(self._beside(other), self)

    def __matmul__(self, other: MLOperand | ArrayLike) -> MLOperand:
        return self._builder.matmul(self, self._beside(other))

    def __rmatmul__(self, other: ArrayLike) -> MLOperand:
        return self._builder.matmul(self._beside(other), self)

    def __neg__(self) -> MLOperand:
        return self._builder.neg(self)
