"""Arithmetic that both formats have and WebNN lacks, with the digits that their own runtimes give."""

import numpy as np

from ..ir.data_types import FLOATS, Array
from ..ops import Builder, MLOperand

_QUOTIENT_BITS = 121  # Of one long division. A float32 has to hold its quotient.


def counted_up(start: Array | np.generic, step: Array | np.generic, count: int) -> Array:
    """A range. The runtimes add up its steps one by one, so a float32 one drifts."""
    terms = np.full(count, step.item(), start.dtype)
    terms[:1] = start.item()
    return np.cumsum(terms, dtype=start.dtype, out=terms)


def remainder(b: Builder, x: MLOperand, divisor: MLOperand) -> MLOperand:
    """C's `%` and `fmod`: it has the sign of `x`."""
    if x.data_type not in FLOATS:
        return x - x / divisor * divisor
    if x.data_type == "float16":
        return b.cast(_fmod(b, b.cast(x, "float32"), b.cast(divisor, "float32")), "float16")
    return _fmod(b, x, divisor)


def floor_remainder(b: Builder, x: MLOperand, divisor: MLOperand) -> MLOperand:
    """Python's `%`: it has the sign of the divisor."""
    rest = remainder(b, x, divisor)
    return b.where(_is_opposed(b, rest, divisor), rest + divisor, rest)


def floor_quotient(b: Builder, x: MLOperand, divisor: MLOperand) -> MLOperand:
    """The floor of the exact quotient. A float division may round up to a whole number: 1 / 0.1 does."""
    rest = remainder(b, x, divisor)
    is_opposed, quotient = b.cast(_is_opposed(b, rest, divisor), x.data_type), x / divisor
    if x.data_type not in FLOATS:
        return quotient - is_opposed
    floor = b.floor(quotient)
    # Beside a whole quotient, the floored remainder is next to 0 if that is right, and next to the divisor if not.
    is_under = b.greater(rest / divisor + is_opposed, b.constant(0.5, x.data_type))
    is_whole = b.logical_and(b.equal(floor, quotient), b.lesser(b.abs(quotient), b.constant(2**23, x.data_type)))
    rounded_up = b.logical_and(b.logical_and(is_whole, is_under), b.logical_not(b.is_infinite(divisor)))
    return floor - b.cast(rounded_up, x.data_type)


def _is_opposed(b: Builder, rest: MLOperand, divisor: MLOperand) -> MLOperand:
    zero = b.constant(0, rest.data_type)
    return b.logical_and(b.not_equal(rest, zero), b.logical_xor(b.lesser(rest, zero), b.lesser(divisor, zero)))


def _fmod(b: Builder, x: MLOperand, divisor: MLOperand) -> MLOperand:
    rest, size = b.abs(x), b.abs(divisor)
    # Next to the largest float, a product in the division could overflow.
    scale = b.where(b.greater(rest, b.constant(2.0**110)), b.constant(2.0**-16), b.constant(1.0))
    reduced = _long_division(b, rest * scale, size * scale * 2.0**_QUOTIENT_BITS)
    return b.sign(x) * _long_division(b, reduced, size * scale) / scale


def _long_division(b: Builder, x: MLOperand, divisor: MLOperand) -> MLOperand:
    """The remainder of positive numbers, 11 bits of the quotient at a time.

    The divisor is cut into two halves of 12 bits, so that every product, and with it the remainder, is exact.
    """
    spread = divisor * 4097
    high = spread - (spread - divisor)
    low, rest = divisor - high, x
    for shift in range(_QUOTIENT_BITS - 11, -1, -11):
        digits = b.floor(rest * 2.0**-shift / divisor) * 2.0**shift
        rest = rest - digits * high - digits * low
    return b.where(b.lesser(x, divisor), x, b.where(b.lesser(rest, b.constant(0.0)), rest + divisor, rest))
