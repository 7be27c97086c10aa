"""Arithmetic, logic, casts and activations."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ....ir import data_types
from ....ir.data_types import FLOATS
from ....ir.dims import Dim
from ....ops import Builder, MLOperand
from ....passes.legalize.decompositions.elementwise import scalar
from ...arithmetic import floor_remainder, remainder
from ...source import inner_type
from ..node import LOWERINGS, OnnxNode, Unsupported, as_operand, empty_tensor, lowers, refuse_type
from ..shape_arithmetic import PREDICATES
from ..tensors import Tensor, type_name

_SAME_OPERANDS = {
    "Add": "add", "And": "logical_and", "Ceil": "ceil", "Cos": "cos", "Div": "div", "Equal": "equal", "Erf": "erf",
    "Exp": "exp", "Floor": "floor", "Greater": "greater", "GreaterOrEqual": "greater_or_equal",
    "HardSwish": "hard_swish", "IsNaN": "is_nan", "Less": "lesser", "LessOrEqual": "lesser_or_equal", "Log": "log",
    "Mul": "mul", "Neg": "neg", "Not": "logical_not", "Or": "logical_or", "PRelu": "prelu",
    "Reciprocal": "reciprocal", "Relu": "relu", "Round": "round_even", "Sigmoid": "sigmoid", "Sin": "sin",
    "Softplus": "softplus", "Softsign": "softsign", "Sqrt": "sqrt", "Sub": "sub", "Tan": "tan", "Tanh": "tanh",
    "Where": "where", "Xor": "logical_xor",
}  # fmt: skip


@lowers(*_SAME_OPERANDS)
def _same_operands(n: OnnxNode) -> MLOperand:
    operands = _tested(n) if n.op in PREDICATES else n.operands()
    return getattr(n.b, _SAME_OPERANDS[n.op])(*operands)


def _tested(n: OnnxNode) -> list[MLOperand]:
    """The operands of a test. Exporters widen a float to float64 only to test it, which it does not need."""
    tensors = [n.tensor(index) for index in range(len(n.inputs))]
    if not any(tensor.stands_for for tensor in tensors):
        return n.operands()

    def narrowed(index: int) -> MLOperand:
        if (narrow := tensors[index].stands_for) is not None:
            return converted(n.b, as_operand(n.b, narrow[0]), "float32")
        if (wide := tensors[index].numbers()) is None:
            refuse_type(tensors[index].type)
        with np.errstate(over="ignore"):
            near = wide.astype(np.float32)
        if n.op == "Equal":  # No float32 equals a number that lies between two.
            return n.b.constant(np.where(near == wide, near, np.float32(np.nan)))
        # x > c is x > (the float32 at or below c), and x >= c is x >= (that at or above).
        goes_down = (n.op in ("Greater", "LessOrEqual")) == (index == 1)
        beyond = np.nextafter(near, np.float32(-np.inf if goes_down else np.inf))
        return n.b.constant(np.where(near > wide if goes_down else near < wide, beyond, near))

    return [narrowed(index) for index in range(len(tensors))]


def filled(n: OnnxNode, number: float, shape: Sequence[Dim]) -> MLOperand:
    """A result of the first input's type, with the number everywhere."""
    if (type := inner_type(n.tensor(0).type)) not in data_types.STANDARD or 0 in shape:
        refuse_type(f"an empty tensor of {n.tensor(0).type}")
    number = data_types.cast_number(number, type)
    return n.b.expand(n.b.constant(min(number, 1) if n.tensor(0).type == "bool" else number, type), shape)


def _log1p(b: Builder, x: MLOperand) -> MLOperand:
    # Scaling by x / ((1 + x) - 1) undoes the rounding of the sum.
    rounded = x + 1
    exact = b.logical_or(b.equal(rounded, scalar(b, 1, x)), b.is_infinite(b.relu(x)))
    return b.where(exact, x, b.log(rounded) * (x / (rounded - 1)))


def _expm1(b: Builder, x: MLOperand) -> MLOperand:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24)))
    return b.where(
        b.greater(b.abs(x), scalar(b, 0.05, x)), b.exp(x) - 1, series
    )  # Only the series is sure to keep NaN.


def _held_and_excess(b: Builder, x: MLOperand) -> tuple[MLOperand, MLOperand]:
    """For a function that tends to `log(2 * x)`, which would overflow: `x` held down, and the log of the rest."""
    return b.clamp(x, max_value=2.0**60), b.log(b.clamp(x, min_value=2.0**60) * 2.0**-60)


def _acosh(b: Builder, x: MLOperand) -> MLOperand:
    x, excess = _held_and_excess(b, x)
    return _log1p(b, x - 1 + b.sqrt(x - 1) * b.sqrt(x + 1)) + excess


def _asinh(b: Builder, x: MLOperand) -> MLOperand:
    size, excess = _held_and_excess(b, b.abs(x))
    return b.sign(x) * (_log1p(b, size + size / (b.sqrt(1 + 1 / (size * size)) + 1 / size)) + excess)


def _cosh(b: Builder, x: MLOperand) -> MLOperand:
    root = b.exp(b.abs(x) * 0.5)  # exp(x) overflows before its half does.
    return root * 0.5 * root + 0.5 / (root * root)


def _sinh(b: Builder, x: MLOperand) -> MLOperand:
    up, down = _expm1(b, x * 0.5), _expm1(b, x * -0.5)
    return (up - down) * 0.5 * (up + down + 2)


def _atan(b: Builder, x: MLOperand) -> MLOperand:
    # The angle is brought under pi / 4 and then halved twice, where five terms of the series fill a float32.
    size, one = b.abs(x), scalar(b, 1, x)
    steep = b.greater(size, one)
    t = b.where(steep, 1 / size, size)
    for _ in range(2):
        t = t / (1 + b.sqrt(1 + t * t))
    square = t * t
    angle = 4 * t * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square / 9))))
    return b.sign(x) * b.where(steep, math.pi / 2 - angle, angle)


def tanh_gelu(b: Builder, x: MLOperand) -> MLOperand:
    return x * 0.5 * (b.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


_FORMULAS: dict[str, Callable[[Builder, MLOperand], MLOperand]] = {
    "Acos": lambda b, x: 2 * _atan(b, b.sqrt(1 - x) / b.sqrt(1 + x)),
    "Acosh": _acosh,
    "Asin": lambda b, x: _atan(b, x / b.sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": lambda b, x: (_log1p(b, x) - _log1p(b, -x)) * 0.5,
    "Cosh": _cosh,
    "Expm1": _expm1,
    "Log1p": _log1p,
    "Sinh": _sinh,
}


def in_float32(n: OnnxNode, x: MLOperand, formula: Callable[[MLOperand], MLOperand]) -> MLOperand:
    """One ONNX operator must not overflow or round inside, just because it takes several of WebNN's."""
    return n.b.cast(formula(n.b.cast(x, "float32")), "float16") if x.data_type == "float16" else formula(x)


@lowers(*_FORMULAS)
def _formula(n: OnnxNode) -> MLOperand:
    return in_float32(n, n[0], functools.partial(_FORMULAS[n.op], n.b))


@lowers("Abs", "Sign")
def _signed(n: OnnxNode) -> MLOperand:
    x = n[0]
    if x.data_type.startswith("u"):
        return x if n.op == "Abs" else n.b.clamp(x, max_value=1)
    return n.b.abs(x) if n.op == "Abs" else n.b.sign(x)


@lowers("Max", "Min", "Sum", "Mean")
def _variadic(n: OnnxNode) -> MLOperand:
    result = functools.reduce({"Max": n.b.max, "Min": n.b.min}.get(n.op, n.b.add), n.operands())
    return result / len(n.inputs) if n.op == "Mean" else result


@lowers("Pow")
def _pow(n: OnnxNode) -> MLOperand:
    b, (base, exponent) = n.b, n.operands()
    if base.data_type == "float16" and exponent.data_type != "float16":
        return in_float32(n, base, lambda wide: b.pow(wide, converted(b, exponent, "float32")))
    if base.data_type not in FLOATS and exponent.data_type in FLOATS:
        # ONNX Runtime works in float64 here, and float32 would lose digits.
        known = n.tensor(1).numbers()
        if known is None or not np.isin(known, np.arange(64)).all():
            raise Unsupported("of integers, with an exponent that may not be a natural number")
    return b.pow(base, converted(b, exponent, base.data_type))


@lowers("Mod")
def _mod(n: OnnxNode) -> MLOperand:
    return (remainder if n.attribute("fmod", 0) else floor_remainder)(n.b, *n.operands())


@lowers("Clip")
def _clip(n: OnnxNode) -> MLOperand:
    bounds = {"min": n.attribute("min", None), "max": n.attribute("max", None)}
    for index, name in enumerate(bounds, start=1):
        if n.has(index):
            bounds[name] = n[index] if (number := n.scalar(index)) is None else number
    lowest, highest = bounds.values()
    if not any(isinstance(bound, MLOperand) for bound in bounds.values()):
        # Where the bounds cross, ONNX gives the upper one.
        return n.b.clamp(
            n[0], min_value=lowest if None in (lowest, highest) else min(lowest, highest), max_value=highest
        )
    raised = n.b.max(n[0], n[1]) if n.has(1) else n[0]
    return n.b.min(raised, n[2]) if n.has(2) else raised


@lowers("IsInf")
def _is_inf(n: OnnxNode) -> MLOperand:
    lowest, highest = (
        math.inf * sign if n.attribute(f"detect_{name}", 1) else 0 for sign, name in ((-1, "negative"), (1, "positive"))
    )
    return n.b.is_infinite(n.b.clamp(_tested(n)[0], min_value=lowest, max_value=highest))


def converted(b: Builder, x: MLOperand, data_type: str) -> MLOperand:
    return x if x.data_type == data_type else b.cast(x, data_type)


@lowers("Cast", "CastLike")
def _cast(n: OnnxNode) -> Tensor:
    type = type_name(n.attribute("to")) if n.op == "Cast" else n.tensor(1).type
    given = n.tensor(0)
    if type == "float64" and given.type in FLOATS and given.operand is not None and given.decided_by != frozenset():
        return Tensor(type, given.shape, stands_for=(given,))
    if inner_type(type) not in data_types.STANDARD:
        refuse_type(type)
    if given.stands_for is not None and type in FLOATS:
        return Tensor(type, given.shape, operand=converted(n.b, as_operand(n.b, given.stands_for[0]), type))
    if type == n.tensor(0).type or n.tensor(0).is_empty:
        return n.tensor(0) if type == n.tensor(0).type else empty_tensor(type, n.shape())
    x = n[0]
    return Tensor(type, x.shape, operand=n.b.not_equal(x, scalar(n.b, 0, x)) if type == "bool" else n.b.cast(x, type))


@lowers("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(n: OnnxNode) -> MLOperand:
    x = n[0] + n[1] if n.has(1) else n[0]
    if n.op == "FastGelu" or n.choice("approximate", "none", "tanh") == "tanh":
        return in_float32(n, x, functools.partial(tanh_gelu, n.b))
    return n.b.gelu(x)


def fused_activation(n: OnnxNode, x: MLOperand, parameters: Sequence[float]) -> MLOperand:
    """The activation that ONNX Runtime's optimiser has folded into a convolution or a matmul."""
    name = n.attribute("activation", "")
    if name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"):
        return getattr(n.b, _SAME_OPERANDS[name])(x)
    if len(parameters) < {"Clip": 2, "HardSigmoid": 2, "Elu": 1, "LeakyRelu": 1}.get(name, 0):
        raise Unsupported(f"with {name} and {len(parameters)} parameters")
    if name == "Clip":
        return n.b.clamp(x, min_value=parameters[0], max_value=parameters[1])
    if name == "HardSigmoid":
        return n.b.hard_sigmoid(x, alpha=parameters[0], beta=parameters[1])
    if name in ("Elu", "LeakyRelu"):
        return (n.b.elu if name == "Elu" else n.b.leaky_relu)(x, alpha=parameters[0])
    n.refuse(activation="")
    return x


LOWERINGS.update(
    {
        "Elu": lambda n: n.b.elu(n[0], alpha=n.attribute("alpha", 1.0)),
        "HardSigmoid": lambda n: n.b.hard_sigmoid(n[0], alpha=n.attribute("alpha", 0.2), beta=n.attribute("beta", 0.5)),
        "LeakyRelu": lambda n: n.b.leaky_relu(n[0], alpha=n.attribute("alpha", 0.01)),
        "Selu": lambda n: n.b.elu(n[0], alpha=n.attribute("alpha", 1.6732632)) * n.attribute("gamma", 1.050701),
        "com.microsoft.QuickGelu": lambda n: n[0] * n.b.sigmoid(n.b.linear(n[0], alpha=n.attribute("alpha", 1.702))),
    }
)
