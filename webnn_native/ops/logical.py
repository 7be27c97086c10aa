"""Comparisons, logic and selection. Truth is uint8: 0 is false, and any other value is true."""

from ..ir.data_types import FLOATS, Types
from .base import BuilderBase
from .operand import MLOperand


class LogicalOps(BuilderBase):
    def equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a == b` and 0 elsewhere, broadcast, as uint8."""
        return self._binary("equal", a, b, label, result_type="uint8")

    def not_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a != b` and 0 elsewhere, broadcast, as uint8."""
        return self._binary("not_equal", a, b, label, result_type="uint8")

    def greater(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a > b` and 0 elsewhere, broadcast, as uint8."""
        return self._binary("greater", a, b, label, result_type="uint8")

    def greater_or_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a >= b` and 0 elsewhere, broadcast, as uint8."""
        return self._binary("greater_or_equal", a, b, label, result_type="uint8")

    def lesser(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a < b` and 0 elsewhere, broadcast, as uint8."""
        return self._binary("lesser", a, b, label, result_type="uint8")

    def lesser_or_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a <= b` and 0 elsewhere, broadcast, as uint8."""
        return self._binary("lesser_or_equal", a, b, label, result_type="uint8")

    def logical_and(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where both `a` and `b` are non-zero and 0 elsewhere, broadcast. All are uint8."""
        return self._binary("logical_and", a, b, label, ("uint8",))

    def logical_or(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where either `a` or `b` is non-zero and 0 elsewhere, broadcast. All are uint8."""
        return self._binary("logical_or", a, b, label, ("uint8",))

    def logical_xor(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where exactly one of `a` and `b` is non-zero and 0 elsewhere, broadcast. All are uint8."""
        return self._binary("logical_xor", a, b, label, ("uint8",))

    def logical_not(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a` is 0, and 0 elsewhere. Both are uint8."""
        return self._test("logical_not", a, label, ("uint8",))

    def is_nan(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a` is NaN and 0 elsewhere, as uint8."""
        return self._test("is_nan", a, label, FLOATS)

    def is_infinite(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """1 where `a` is infinite, of either sign, and 0 elsewhere, as uint8."""
        return self._test("is_infinite", a, label, FLOATS)

    def where(
        self, condition: MLOperand, true_value: MLOperand, false_value: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """`true_value` where the uint8 `condition` is non-zero and `false_value` elsewhere, all broadcast."""
        call = self._call("where", label)
        mask = call.operand("condition", condition, ("uint8",))
        yes = call.operand("true_value", true_value)
        no = call.operand("false_value", false_value, (yes.data_type,))
        return call.result(call.broadcast(mask.shape, call.broadcast(yes.shape, no.shape)), yes.data_type)

    def _test(self, op: str, a: MLOperand, label: str, types: Types) -> MLOperand:
        call = self._call(op, label)
        return call.result(call.operand("a", a, types).shape, "uint8")
