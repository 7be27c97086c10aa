"""Decompositions of arithmetic, logic and activations."""

import functools
import math
from collections.abc import Sequence

from ....ir.data_types import FLOATS, INTEGER_RANGE, value_range
from ....ir.graph import Value
from ....ops import Builder, MLOperand
from ...rewriter import Rewriter
from .registry import decomposes


def scalar(b: Builder, number: float, like: MLOperand) -> MLOperand:
    return b.constant(number, like.data_type)


@decomposes("identity")
def _identity(b: Rewriter, input: MLOperand) -> MLOperand:
    return input


@decomposes("neg")
def _neg(b: Rewriter, input: MLOperand) -> MLOperand:
    return input * -1


@decomposes("abs")
def _abs(b: Rewriter, input: MLOperand) -> MLOperand:
    return b.max(input, -input)


@decomposes("sign")
def _sign(b: Rewriter, input: MLOperand) -> MLOperand:
    zero = scalar(b, 0, input)
    return b.cast(b.greater(input, zero), input.data_type) - b.cast(b.lesser(input, zero), input.data_type)


@decomposes("reciprocal")
def _reciprocal(b: Rewriter, input: MLOperand) -> MLOperand:
    return 1 / input


@decomposes("tan")
def _tan(b: Rewriter, input: MLOperand) -> MLOperand:
    return b.sin(input) / b.cos(input)


@decomposes("max", "min")
def _select_extreme(b: Rewriter, op: str, /, **pair: MLOperand) -> MLOperand:
    first, second = pair.values()
    return b.where((b.lesser if op == "max" else b.greater)(first, second), second, first)


@decomposes("clamp")
def _clamp(b: Rewriter, input: MLOperand, min_value: float, max_value: float) -> MLOperand:
    lowest, highest = value_range(input.data_type)
    raised = input if min_value == lowest else b.max(input, scalar(b, min_value, input))
    return raised if max_value == highest else b.min(raised, scalar(b, max_value, input))


@decomposes("pow")
def _integer_pow(b: Rewriter, /, **pair: MLOperand) -> MLOperand | None:
    """Square and multiply, which is exact where a runtime's own power goes through a float."""
    base, exponent = pair.values()
    if base.data_type in FLOATS:
        return None
    zero, one = scalar(b, 0, base), scalar(b, 1, base)
    lowest, highest = INTEGER_RANGE[base.data_type]
    if (weight := exponent._value.weight) is not None:
        lowest, highest = int(weight.array().min()), int(weight.array().max())
    negative = b.lesser(exponent, zero)
    # Of a negative exponent only the parity counts, because the result is 0 unless the base is 1 or -1.
    bits = b.where(negative, exponent / 2 * 2 - exponent, exponent) if lowest < 0 else exponent
    result, square = one, base
    for _ in range(max(highest, 1).bit_length()):
        rest = bits / 2
        result = result * b.where(b.equal(rest * 2, bits), one, square)
        bits, square = rest, square * square
    if lowest >= 0:
        return result
    return b.where(b.logical_and(negative, b.not_equal(b.abs(base), one)), zero, result)


@decomposes("not_equal")
def _not_equal(b: Rewriter, /, **pair: MLOperand) -> MLOperand:
    return b.logical_not(b.equal(*pair.values()))


@decomposes("greater_or_equal", "lesser_or_equal")
def _or_equal(b: Rewriter, op: str, /, **pair: MLOperand) -> MLOperand:
    # Negating the opposite comparison would be true for NaN.
    return b.logical_or(b.call(op.removesuffix("_or_equal"), **pair)[0], b.equal(*pair.values()))


@decomposes("logical_not")
def _logical_not(b: Rewriter, a: MLOperand) -> MLOperand:
    return b.equal(a, scalar(b, 0, a))


@decomposes("logical_xor")
def _logical_xor(b: Rewriter, /, **pair: MLOperand) -> MLOperand:
    return b.not_equal(*map(b.logical_not, pair.values()))


@decomposes("is_nan")
def _is_nan(b: Rewriter, a: MLOperand) -> MLOperand:
    return b.not_equal(a, a)


@decomposes("is_infinite")
def _is_infinite(b: Rewriter, a: MLOperand) -> MLOperand:
    return b.equal(b.abs(a), scalar(b, math.inf, a))


@decomposes("relu")
def _relu(b: Rewriter, input: MLOperand) -> MLOperand:
    return b.max(input, scalar(b, 0, input))


@decomposes("prelu")
def _prelu(b: Rewriter, input: MLOperand, slope: MLOperand) -> MLOperand:
    return b.where(b.lesser(input, scalar(b, 0, input)), input * slope, input)


@decomposes("leaky_relu")
def _leaky_relu(b: Rewriter, input: MLOperand, alpha: float) -> MLOperand:
    return b.prelu(input, scalar(b, alpha, input))


@decomposes("linear")
def _linear(b: Rewriter, input: MLOperand, alpha: float, beta: float) -> MLOperand:
    scaled = input if alpha == 1 else input * alpha
    return scaled if beta == 0 else scaled + beta


@decomposes("elu")
def _elu(b: Rewriter, input: MLOperand, alpha: float) -> MLOperand:
    # exp(x) - 1 cancels near 0. It equals 2 * t / (1 - t), which does not.
    t = b.tanh(b.clamp(input, max_value=0) * 0.5)
    return b.relu(input) + t / (1 - t) * (2 * alpha)


@decomposes("gelu")
def _gelu(b: Rewriter, input: MLOperand) -> MLOperand:
    return input * 0.5 * (b.erf(input * math.sqrt(0.5)) + 1)


@decomposes("hard_sigmoid")
def _hard_sigmoid(b: Rewriter, input: MLOperand, alpha: float, beta: float) -> MLOperand:
    return b.clamp(b.linear(input, alpha=alpha, beta=beta), min_value=0, max_value=1)


@decomposes("hard_swish")
def _hard_swish(b: Rewriter, input: MLOperand) -> MLOperand:
    return input * (b.clamp(input + 3, min_value=0, max_value=6) / 6)


@decomposes("sigmoid")
def _sigmoid(b: Rewriter, input: MLOperand) -> MLOperand:
    return b.reciprocal(b.exp(-input) + 1)


# A least-squares fit of (2 * atanh(s) / s - 2) / s ** 2 in powers of s * s, on 0 to 1 / 3.
_LOG_FIT = (0.666736262, 0.396322673, 0.340060305)


def log_near_one(s: MLOperand) -> MLOperand:
    """`log(x)` for x from 0.5 to 2, from `s = (x - 1) / (x + 1)`. Its error is relative, however small s is."""
    return _polynomial(s * s, (2, *_LOG_FIT)) * s


def _polynomial(x: MLOperand, coefficients: Sequence[float]) -> MLOperand:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@decomposes("softplus")
def _softplus(b: Rewriter, input: MLOperand) -> MLOperand:
    # The exponent is kept at or below 0, so that it cannot overflow. 1 + small is never formed, as it would be 1.
    small = b.exp(-b.abs(input))
    return b.relu(input) + log_near_one(small / (small + 2))


@decomposes("softsign")
def _softsign(b: Rewriter, input: MLOperand) -> MLOperand:
    return input / (b.abs(input) + 1)


@decomposes("_swish")
def _swish(b: Rewriter, input: MLOperand) -> MLOperand:
    return input * b.sigmoid(input)


def simple_exponent(base: Value, exponent: Value) -> float | None:
    """The exponent, if it is one constant that a few products or a square root can stand in for."""
    if exponent.weight is None or any(size != 1 for size in exponent.shape) or exponent.rank > base.rank:
        return None
    power = float(exponent.weight.array().item())
    return power if power in (-1, 0.5, 1, 2, 3, 4) else None


@decomposes("pow")
def _simple_pow(b: Rewriter, /, **pair: MLOperand) -> MLOperand | None:
    x, exponent = pair.values()
    power = simple_exponent(x._value, exponent._value)
    if power is None or x.data_type not in FLOATS:
        return None
    return 1 / x if power == -1 else b.sqrt(x) if power == 0.5 else functools.reduce(b.mul, [x] * int(power))


# A weighted least-squares fit of atanh(erf(x)) / x in powers of x * x, on 0 to 4. Beyond that erf is 1 in float32.
_ERF_FIT = (1.12837927, 0.102769054, -0.000191824872, -0.00061979178, 8.76408427e-05, -5.6692072e-06, 1.41904902e-07)


@decomposes("erf")
def _erf(b: Rewriter, input: MLOperand) -> MLOperand:
    x = b.clamp(input, min_value=-4, max_value=4)
    return b.tanh(_polynomial(x * x, _ERF_FIT) * x)
