"""Activation functions."""

from ..ir.data_types import FLOATS, SIGNED
from .base import BuilderBase
from .operand import MLOperand


class ActivationOps(BuilderBase):
    def gelu(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`x * (1 + erf(x / sqrt(2))) / 2`: the exact form, not the tanh approximation."""
        return self._unary("gelu", input, label, FLOATS)

    def hard_swish(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`x * clamp(x + 3, 0, 6) / 6`."""
        return self._unary("hard_swish", input, label, FLOATS)

    def relu(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`max(x, 0)`."""
        return self._unary("relu", input, label, SIGNED)

    def sigmoid(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`1 / (1 + exp(-x))`."""
        return self._unary("sigmoid", input, label, FLOATS)

    def softplus(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`log(1 + exp(x))`."""
        return self._unary("softplus", input, label, FLOATS)

    def softsign(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """`x / (1 + abs(x))`."""
        return self._unary("softsign", input, label, FLOATS)

    def tanh(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The hyperbolic tangent of each element."""
        return self._unary("tanh", input, label, FLOATS)

    def elu(self, input: MLOperand, *, alpha: float = 1.0, label: str = "") -> MLOperand:
        """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
        return self._with_coefficients("elu", input, label, alpha=alpha)

    def hard_sigmoid(self, input: MLOperand, *, alpha: float = 0.2, beta: float = 0.5, label: str = "") -> MLOperand:
        """`clamp(alpha * x + beta, 0, 1)`."""
        return self._with_coefficients("hard_sigmoid", input, label, alpha=alpha, beta=beta)

    def leaky_relu(self, input: MLOperand, *, alpha: float = 0.01, label: str = "") -> MLOperand:
        """`x` where it is positive, and `alpha * x` elsewhere."""
        return self._with_coefficients("leaky_relu", input, label, alpha=alpha)

    def linear(self, input: MLOperand, *, alpha: float = 1.0, beta: float = 0.0, label: str = "") -> MLOperand:
        """`alpha * x + beta`."""
        return self._with_coefficients("linear", input, label, alpha=alpha, beta=beta)

    def prelu(self, input: MLOperand, slope: MLOperand, *, label: str = "") -> MLOperand:
        """`x` where it is positive, and `slope * x` elsewhere, broadcast."""
        call = self._call("prelu", label)
        x = call.operand("input", input, SIGNED)
        factor = call.operand("slope", slope, (x.data_type,))
        return call.result(call.broadcast(x.shape, factor.shape), x.data_type)

    def softmax(self, input: MLOperand, axis: int, *, label: str = "") -> MLOperand:
        """`exp(x)`, scaled to sum to 1 along `axis`."""
        call = self._call("softmax", label)
        x = call.operand("input", input, FLOATS, min_rank=1)
        call.axis(axis, x)
        return call.result_like(x)

    def _with_coefficients(self, op: str, input: MLOperand, label: str, **coefficients: float) -> MLOperand:
        call = self._call(op, label)
        x = call.operand("input", input, FLOATS)
        for name, coefficient in coefficients.items():
            call.finite(name, coefficient, x)
        return call.result_like(x)
