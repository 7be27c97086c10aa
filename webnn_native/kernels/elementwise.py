"""Kernels that treat each position by itself."""

import math
from collections.abc import Callable

import numpy as np

from ..ir.data_types import INTEGER_RANGE, NIBBLES, Array
from .table import KernelTable


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, x.flat), np.float64, x.size).reshape(x.shape)


def _cast(input: Array, data_type: str) -> Array:
    return np.clip(input, *INTEGER_RANGE[data_type]) if data_type in NIBBLES else input.astype(data_type)


def _div(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    # Taking away C's remainder first makes the floor division truncate. NumPy gives 0 for a zero divisor.
    return (a - np.fmod(a, b)) // b


def _pow(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a**b
    # Only 1 and -1 have a negative power that is not a fraction, and for them only the exponent's parity matters.
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(np.abs(a) == 1, a ** (b % 2), 0))


def _blocks(parameter: Array, shape: tuple[int, ...]) -> Array:
    for axis, size in enumerate(shape):
        if parameter.shape[axis] > 1:
            parameter = np.repeat(parameter, size // parameter.shape[axis], axis)
    return parameter


def _quantize_linear(input: Array, scale: Array, zero_point: Array, data_type: str) -> Array:
    # The quotient is a float32, as on every runtime. One in float64 would break some ties the other way.
    quotient = input.astype(np.float32) / _blocks(scale, input.shape).astype(np.float32)
    steps = np.rint(quotient).astype(np.float64) + _blocks(zero_point, input.shape)
    return np.clip(steps, *INTEGER_RANGE[data_type])


def _dequantize_linear(input: Array, scale: Array, zero_point: Array) -> Array:
    return (input.astype(np.float64) - _blocks(zero_point, input.shape)) * _blocks(scale, input.shape)


KERNELS = KernelTable()
KERNELS.exact(
    abs=lambda input: np.abs(input),
    add=lambda a, b: a + b,
    cast=_cast,
    ceil=lambda input: np.ceil(input),
    clamp=lambda input, min_value, max_value: np.clip(input, min_value, max_value),
    div=_div,
    equal=lambda a, b: a == b,
    floor=lambda input: np.floor(input),
    greater=lambda a, b: a > b,
    greater_or_equal=lambda a, b: a >= b,
    identity=lambda input: input,
    is_infinite=lambda a: np.isinf(a),
    is_nan=lambda a: np.isnan(a),
    lesser=lambda a, b: a < b,
    lesser_or_equal=lambda a, b: a <= b,
    logical_and=lambda a, b: np.logical_and(a, b),
    logical_not=lambda a: np.logical_not(a),
    logical_or=lambda a, b: np.logical_or(a, b),
    logical_xor=lambda a, b: np.logical_xor(a, b),
    max=lambda a, b: np.maximum(a, b),
    min=lambda a, b: np.minimum(a, b),
    mul=lambda a, b: a * b,
    neg=lambda input: -input,
    not_equal=lambda a, b: a != b,
    prelu=lambda input, slope: np.where(input < 0, slope * input, input),
    quantize_linear=_quantize_linear,
    relu=lambda input: np.maximum(input, 0),
    round_even=lambda input: np.rint(input),
    sign=lambda input: np.sign(input),
    sub=lambda a, b: a - b,
    where=lambda condition, true_value, false_value: np.where(condition, true_value, false_value),
)
KERNELS.computing(
    cos=lambda input: np.cos(input),
    dequantize_linear=_dequantize_linear,
    elu=lambda input, alpha: np.where(input < 0, alpha * np.expm1(input), input),
    erf=lambda input: _each(math.erf, input),
    exp=lambda input: np.exp(input),
    gelu=lambda input: input * (1 + _each(math.erf, input / math.sqrt(2))) / 2,
    hard_sigmoid=lambda input, alpha, beta: np.clip(alpha * input + beta, 0, 1),
    hard_swish=lambda input: input * np.clip(input + 3, 0, 6) / 6,
    leaky_relu=lambda input, alpha: np.where(input < 0, alpha * input, input),
    linear=lambda input, alpha, beta: alpha * input + beta,
    log=lambda input: np.log(input),
    pow=_pow,
    reciprocal=lambda input: 1 / input,
    sigmoid=lambda input: 1 / (1 + np.exp(-input)),
    sin=lambda input: np.sin(input),
    softplus=lambda input: np.logaddexp(0, input),
    softsign=lambda input: input / (1 + np.abs(input)),
    sqrt=lambda input: np.sqrt(input),
    tan=lambda input: np.tan(input),
    tanh=lambda input: np.tanh(input),
)
