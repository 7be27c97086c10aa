"""Every element-wise operator on floats, over all that its type can hold, against float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..helpers import run

_FLUSHED = {"float32": 1e-35, "float16": 2e-6}  # A factor inside a function may be subnormal, and count as 0.
_erf, _erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


class Function(NamedTuple):
    exact: Callable
    write: Callable | None = None  # By default, the builder's method of that name.
    # Where a sum inside it cancels, the size of its terms. The error is then a few of their last bits.
    terms: Callable = np.zeros_like


def _power(exponent):
    return Function(lambda x: x**exponent, lambda b, x: b.pow(x, b.constant(exponent, x.data_type)))


def _within(limit):
    return lambda x: np.where(abs(x) < limit, abs(x), 0)


UNARY = {
    **{op: Function(getattr(np, op)) for op in ("abs", "ceil", "exp", "floor", "log", "reciprocal", "sign", "sqrt")},
    **{op: Function(getattr(np, op)) for op in ("cos", "sin", "tan", "tanh")},
    **{f"pow {exponent}": _power(exponent) for exponent in (-2, -1, -0.5, 0.5, 1.5, 2, 3, 4, 7)},
    "clamp": Function(lambda x: np.clip(x, -2, 6), lambda b, x: b.clamp(x, min_value=-2, max_value=6)),
    "elu": Function(lambda x: np.where(x < 0, np.expm1(x), x)),
    "erf": Function(_erf),
    "gelu": Function(lambda x: x / 2 * _erfc(-x / math.sqrt(2)), terms=_within(15)),
    "gelu by tanh": Function(
        lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        lambda b, x: x * 0.5 * (b.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1),
        _within(15),
    ),
    "hard_sigmoid": Function(lambda x: np.clip(0.2 * x + 0.5, 0, 1), terms=_within(3)),
    "hard_swish": Function(lambda x: x * np.clip(x + 3, 0, 6) / 6, terms=_within(4)),
    "leaky_relu": Function(lambda x: np.where(x < 0, 0.01 * x, x)),
    "linear": Function(lambda x: x / 4 + 3, lambda b, x: b.linear(x, alpha=0.25, beta=3)),
    "neg": Function(np.negative),
    "relu": Function(lambda x: np.maximum(x, 0)),
    "round_even": Function(np.rint),
    "sigmoid": Function(_sigmoid),
    "softplus": Function(lambda x: np.logaddexp(0, x)),
    "softsign": Function(lambda x: x / (1 + abs(x))),
    "swish": Function(lambda x: x * _sigmoid(x), lambda b, x: x * b.sigmoid(x)),
    "mish": Function(lambda x: x * np.tanh(np.logaddexp(0, x)), lambda b, x: x * b.tanh(b.softplus(x))),
}
BINARY = {
    "add": Function(np.add),
    "sub": Function(np.subtract),
    "mul": Function(np.multiply),
    "div": Function(np.divide),
    "max": Function(np.maximum),
    "min": Function(np.minimum),
    "pow": Function(np.power),
    "prelu": Function(lambda x, slope: np.where(x < 0, x * slope, x)),
    "equal": Function(np.equal),
    "not_equal": Function(np.not_equal),
    "greater": Function(np.greater),
    "greater_or_equal": Function(np.greater_equal),
    "lesser": Function(np.less),
    "lesser_or_equal": Function(np.less_equal),
}


def numbers(data_type, per_octave):
    """Finite and not subnormal, with more of them where activations bend and on both sides of 1."""
    info = np.finfo(data_type)
    spread = np.exp2(np.arange(info.minexp, info.maxexp, 1 / per_octave))
    steps = 2.0 ** -np.arange(1, info.nmant + 1, 8 / per_octave)
    sizes = np.concatenate(
        [spread, np.linspace(0, 110, 40 * per_octave)[1:], 1 + steps, 1 - steps, [info.max, 1, 2, 3]]
    )
    return np.concatenate([-sizes, [0], sizes]).astype(data_type)


def faults(context, name, data_type="float32", within=math.inf):
    """The operands, the result and the right answer, wherever those differ."""
    if name in UNARY:
        function, operands = UNARY[name], [numbers(data_type, 32)]
        operands = [x[abs(x) <= within] for x in operands]
    else:
        function = BINARY[name]
        operands = [x.ravel() for x in np.meshgrid(*[numbers(data_type, 1)] * 2)]
    result = run(context, function.write or (lambda b, *x: getattr(b, name)(*x)), *operands)
    wide, info = [x.astype(np.float64) for x in operands], np.finfo(data_type)
    with np.errstate(all="ignore"):
        exact = function.exact(*wide).astype(np.float64)
        rounded = exact.astype(data_type)
        bound = abs(exact) * max(2e-5, 2 * info.eps) + function.terms(wide[0]) * 4 * info.eps + _FLUSHED[data_type]
        right = (result == rounded) | (abs(result - exact) <= bound) & np.isfinite(rounded) | np.isnan(exact)
    return np.stack([*wide, result, exact], 1)[~right]
