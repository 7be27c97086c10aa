"""Arithmetic, comparisons, activations and conversions."""

import functools
import math

import numpy as np

from ....ir.data_types import BYTES, FLOATS, INTEGER_RANGE, STORAGE
from ....ops import MLOperand
from ...arithmetic import floor_quotient, floor_remainder
from ..flatbuffer import Damaged
from ..node import TfliteNode, lowers
from ..quantization import saturates_within
from ..tensors import Unsupported
from .lookup_tables import is_looked_up, looked_up

_UNARY = {
    "ABS": "abs", "CEIL": "ceil", "COS": "cos", "ELU": "elu", "FLOOR": "floor",
    "HARD_SWISH": "hard_swish", "LOGICAL_NOT": "logical_not", "LOGISTIC": "sigmoid", "NEG": "neg",
    "RELU": "relu", "ROUND": "round_even", "SIGN": "sign", "SIN": "sin", "SQRT": "sqrt", "TANH": "tanh",
}  # fmt: skip
_BINARY = {
    "ADD": "add", "DIV": "div", "EQUAL": "equal", "GREATER": "greater", "GREATER_EQUAL": "greater_or_equal",
    "LESS": "lesser", "LESS_EQUAL": "lesser_or_equal", "LOGICAL_AND": "logical_and", "LOGICAL_OR": "logical_or",
    "MAXIMUM": "max", "MINIMUM": "min", "MUL": "mul", "NOT_EQUAL": "not_equal", "POW": "pow", "PRELU": "prelu",
    "SUB": "sub",
}  # fmt: skip
_RANGES = {"RELU": (0, math.inf), "RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1)}
ACTIVATIONS = dict(enumerate(("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH")))


def activate(n: TfliteNode, x: MLOperand) -> MLOperand:
    """Applies the operator's fused activation."""
    name = ACTIVATIONS.get(n.option("activation"))
    if name is None:
        raise Unsupported(f"with the fused activation {n.option('activation')}")
    if name == "TANH":  # LiteRT's other kernels can only clamp, and leave it out.
        return n.b.tanh(x) if n.code.endswith(("FULLY_CONNECTED", "LSTM")) else x
    # Left out where it changes nothing, the operator keeps its integer kernel.
    if name == "NONE" or saturates_within(n.outputs[0], *_RANGES[name]):
        return x
    return n.b.relu(x) if name == "RELU" else n.b.clamp(x, min_value=_RANGES[name][0], max_value=_RANGES[name][1])


@lowers(*_UNARY)
def _unary(n: TfliteNode) -> MLOperand:
    return getattr(n.b, _UNARY[n.code])(n.x())


@lowers(*_BINARY)
def _binary(n: TfliteNode) -> MLOperand:
    return getattr(n.b, _BINARY[n.code])(n.x(0), n.x(1))


@lowers("RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")
def _bounded(n: TfliteNode) -> MLOperand:
    return n.b.clamp(n.x(), min_value=_RANGES[n.code][0], max_value=_RANGES[n.code][1])


@lowers("ADD_N")
def _add_n(n: TfliteNode) -> MLOperand:
    return functools.reduce(n.b.add, map(n.x, range(1, n.count)), n.x())


@lowers("EXP")
def _exp(n: TfliteNode) -> MLOperand:
    return looked_up(n) if is_looked_up(n) else n.b.exp(n.x())


@lowers("LOG")
def _log(n: TfliteNode) -> MLOperand:
    """That of a quantised number below zero is the least result."""
    if is_looked_up(n):
        return looked_up(n)
    return n.b.log(n.b.relu(n.x()) if n.outputs[0].is_quantized else n.x())


@lowers("GELU")
def _gelu(n: TfliteNode) -> MLOperand:
    if is_looked_up(n):
        return looked_up(n)
    return n.b._gelu_tanh(n.x()) if n.option("approximate") else n.b.gelu(n.x())


@lowers("LEAKY_RELU")
def _leaky_relu(n: TfliteNode) -> MLOperand:
    return n.b.leaky_relu(n.x(), alpha=n.option("alpha"))


@lowers("RSQRT")
def _rsqrt(n: TfliteNode) -> MLOperand:
    return looked_up(n) if is_looked_up(n) else n.b.reciprocal(n.b.sqrt(n.x()))


@lowers("SQUARE", "SQUARED_DIFFERENCE")
def _square(n: TfliteNode) -> MLOperand:
    x = n.x() if n.code == "SQUARE" else n.x(0) - n.x(1)
    return x * x


@lowers("FLOOR_DIV", "FLOOR_MOD")
def _floor_division(n: TfliteNode) -> MLOperand:
    return (floor_quotient if n.code == "FLOOR_DIV" else floor_remainder)(n.b, n.x(0), n.x(1))


@lowers("SELECT", "SELECT_V2")
def _select(n: TfliteNode) -> MLOperand:
    condition, x = n.stored(0), n.x(1)
    if n.code == "SELECT" and len(condition.shape) == 1 and len(x.shape) > 1:  # It then chooses whole rows.
        condition = n.b.reshape(condition, condition.shape + (1,) * (len(x.shape) - 1))
    return n.b.where(condition, x, n.x(2))


@lowers("CAST")
def _cast(n: TfliteNode) -> MLOperand:
    """It takes quantised integers as they are. A float that is out of range saturates, and NaN is the greatest."""
    b, x, type = n.b, n.stored(), n.result_type
    if n.outputs[0].type == "bool":
        return b.not_equal(x, b.constant(0, x.data_type))
    if x.data_type not in FLOATS or type not in (*BYTES, "int32", "uint32"):
        return b.cast(x, type)
    x, (lowest, highest) = b.cast(x, "float32"), INTEGER_RANGE[type]
    inside = b.clamp(x, min_value=lowest, max_value=float(np.nextafter(np.float32(highest + 1), np.float32(0))))
    return b.where(b.lesser(x, b.constant(highest + 1.0)), b.cast(inside, type), b.constant(highest, type))


@lowers("BITCAST")
def _bitcast(n: TfliteNode) -> MLOperand:
    source, target = n.tensor(0).type, n.outputs[0].type
    if source.removeprefix("u") != target.removeprefix("u"):
        raise Unsupported(f"from {source} to {target}")
    return n.b.cast(n.stored(), n.result_type)


@lowers("DENSIFY")
def _densify(n: TfliteNode) -> MLOperand:
    return n.stored()  # A sparse weight is expanded when it is read.


@lowers("DEQUANTIZE", "QUANTIZE")
def _requantize(n: TfliteNode) -> MLOperand:
    x = n.x()
    return x if x.data_type == "float32" else n.b.cast(x, "float32")


@lowers("FAKE_QUANT")
def _fake_quant(n: TfliteNode) -> MLOperand:
    """Rounds to the levels between `min` and `max`, which move so that 0 is one of them."""
    low, high, bits = n.option("min"), n.option("max"), n.option("num_bits")
    if not (2 <= bits <= 16 and 1e-30 < high - low < 1e30):
        raise Damaged(f"it has {bits} bits from {low} to {high}")
    levels = 2**bits - 1
    step = np.float32(high - low) / levels
    zero = min(max(math.floor(0.5 - low / step), 0), levels)
    x = n.b.clamp(n.x(), min_value=-zero * step, max_value=(levels - zero) * step)
    return (n.b.floor((x + zero * step) / step + 0.5) - zero) * step


@lowers("ZEROS_LIKE")
def _zeros_like(n: TfliteNode) -> MLOperand:
    return n.b.expand(n.b.constant(np.zeros((), STORAGE[n.result_type])), n.shape())
