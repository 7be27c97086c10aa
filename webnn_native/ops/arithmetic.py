"""Element-wise arithmetic, and casts."""

import math

from ..ir.data_types import ALL, FLOATS, SIGNED, DataTypeLike
from .base import BuilderBase
from .operand import MLOperand


class ArithmeticOps(BuilderBase):
    def add(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """`a + b`, broadcast. Integers wrap around."""
        return self._binary("add", a, b, label)

    def sub(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """`a - b`, broadcast. Integers wrap around."""
        return self._binary("sub", a, b, label)

    def mul(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """`a * b`, broadcast. Integers wrap around."""
        return self._binary("mul", a, b, label)

    def div(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """`a / b`, broadcast. An integer quotient is truncated toward zero, and is 0 where `b` is 0."""
        return self._binary("div", a, b, label)

    def max(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """The greater of `a` and `b` at each position, broadcast."""
        return self._binary("max", a, b, label)

    def min(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """The lesser of `a` and `b` at each position, broadcast."""
        return self._binary("min", a, b, label)

    def pow(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """`a ** b`, broadcast. Integers wrap around, and a negative power of one is truncated toward zero."""
        return self._binary("pow", a, b, label)

    def abs(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The magnitude of each element."""
        return self._unary("abs", input, label, SIGNED)

    def ceil(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Each element rounded up."""
        return self._unary("ceil", input, label, FLOATS)

    def cos(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The cosine of each element, taken as radians."""
        return self._unary("cos", input, label, FLOATS)

    def erf(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The Gauss error function of each element."""
        return self._unary("erf", input, label, FLOATS)

    def exp(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """e to the power of each element."""
        return self._unary("exp", input, label, FLOATS)

    def floor(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Each element rounded down."""
        return self._unary("floor", input, label, FLOATS)

    def identity(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The same values. It lets an input or a constant be an output of the graph."""
        return self._unary("identity", input, label)

    def log(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The natural logarithm of each element."""
        return self._unary("log", input, label, FLOATS)

    def neg(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Each element with its sign changed."""
        return self._unary("neg", input, label, SIGNED)

    def reciprocal(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`1 / x` for each element."""
        return self._unary("reciprocal", input, label, FLOATS)

    def round_even(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Each element rounded to the nearest whole number, a half to the even one."""
        return self._unary("round_even", input, label, FLOATS)

    def sign(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """-1, 0 or 1, as each element is negative, zero or positive."""
        return self._unary("sign", input, label, SIGNED)

    def sin(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The sine of each element, taken as radians."""
        return self._unary("sin", input, label, FLOATS)

    def sqrt(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The square root of each element."""
        return self._unary("sqrt", input, label, FLOATS)

    def tan(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The tangent of each element, taken as radians."""
        return self._unary("tan", input, label, FLOATS)

    def cast(self, input: MLOperand, data_type: DataTypeLike, *, label: str = "") -> MLOperand:
        """Convert to another type.

        A float becomes an integer by truncation, and the result is unspecified if that is out of range. An integer
        that does not fit another integer type keeps its low bits, except that a 4-bit type saturates.
        """
        call = self._call("cast", label)
        x = call.operand("input", input, ALL)
        return call.result(x.shape, call.keep("data_type", call.check_data_type(data_type, ALL)))

    def clamp(
        self, input: MLOperand, *, min_value: float | None = None, max_value: float | None = None, label: str = ""
    ) -> MLOperand:
        """Limit each element to a range. A bound that is left out, or is a float's NaN, does not limit."""
        call = self._call("clamp", label)
        x = call.operand("input", input)
        bounds = []
        for name, bound, unlimited in (("min_value", min_value, -math.inf), ("max_value", max_value, math.inf)):
            cast = call.number(name, unlimited if bound is None else bound, x)
            bounds.append(call.keep(name, unlimited) if math.isnan(cast) else cast)
        if bounds[0] > bounds[1]:
            call.fail(f"min_value {min_value} is greater than max_value {max_value}")
        return call.result_like(x)
