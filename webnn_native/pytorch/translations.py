"""Replaces those of the exporter's translations to ONNX that do not give PyTorch's result."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnxscript
import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_div_mode
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

op: Any = onnxscript.opset18
aten = torch.ops.aten

# Nearer to zero than this, adding or subtracting 1 would round away digits, and a series is used.
_NEAR_ZERO = 0.25


def _like(x: Any, number: float) -> Any:
    return op.Constant(value=onnxscript.ir.tensor(number, dtype=x.dtype))


def _typed(value: Any, like: Any) -> Any:
    """The exporter infers no types while it traces."""
    value.dtype = like.dtype
    return value


def _polynomial(variable: Any, coefficients: Sequence[Any]) -> Any:
    """The constant term comes first."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = op.Add(op.Mul(total, variable), coefficient)
    return total


def _terms(x: Any) -> range:
    return range(13 if x.dtype == onnxscript.ir.DataType.DOUBLE else 7)


def _near_zero(x: Any, near: Any, far: Any) -> Any:
    return op.Where(op.Less(op.Abs(x), _like(x, _NEAR_ZERO)), near, far)


def _expm1(self: Any) -> Any:
    series = _polynomial(self, [_like(self, 1 / math.factorial(k + 1)) for k in _terms(self)])
    return _near_zero(self, op.Mul(self, series), op.Sub(op.Exp(self), _like(self, 1)))


def _log1p(self: Any) -> Any:
    """2 atanh(x / (2 + x)), whose series is short."""
    ratio = op.Div(self, op.Add(self, _like(self, 2)))
    series = _polynomial(op.Mul(ratio, ratio), [_like(self, 2 / (2 * k + 1)) for k in _terms(self)])
    return _near_zero(self, op.Mul(ratio, series), op.Log(op.Add(self, _like(self, 1))))


def _log_sigmoid(self: Any) -> Any:
    return op.Sub(op.Min(self, _like(self, 0)), _log1p(_typed(op.Exp(op.Neg(op.Abs(self))), self)))


def _logaddexp(self: Any, other: Any) -> Any:
    gap = op.Where(op.Equal(self, other), _like(self, 0), op.Abs(op.Sub(self, other)))  # Equal infinities have none.
    return op.Add(op.Max(self, other), _log1p(_typed(op.Exp(op.Neg(gap)), self)))


def _remainder(self: Any, other: Any) -> Any:
    """From the exact `fmod`, where the exporter has `a - floor(a / b) * b`."""
    other = op.CastLike(other, self)
    if not self.dtype.is_floating_point():
        return op.Mod(self, other)
    rest, zero = op.Mod(self, other, fmod=1), _like(self, 0)
    is_opposed = op.And(op.Not(op.Equal(rest, zero)), op.Xor(op.Less(rest, zero), op.Less(other, zero)))
    return op.Where(is_opposed, op.Add(rest, other), rest)


def _divide(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    """The exporter rounds `a / b` in float32, which makes `1 // 0.1` 10, and loses the digits of large integers."""
    if rounding_mode is None:
        return aten_div_mode(self, other)
    other = op.CastLike(other, self)
    if not self.dtype.is_floating_point():
        return op.Div(self, other) if rounding_mode == "trunc" else _floor_divide_integers(self, other)
    if rounding_mode == "trunc":
        return aten_div_mode(self, other, rounding_mode)
    quotient = op.Round(op.Div(op.Sub(self, _remainder(self, other)), other))
    return op.Where(op.Equal(other, _like(self, 0)), op.Div(self, other), quotient)


def _floor_divide(self: Any, other: Any) -> Any:
    return _divide(self, other, "floor")


def _floor_divide_integers(self: Any, other: Any) -> Any:
    """ONNX's Div truncates, which turns `-(-n // 4)` from a ceiling into a floor."""
    return op.Div(op.Sub(self, op.Mod(self, other)), other)


def _copy(self: Any, src: Any, non_blocking: bool = False) -> Any:
    """The exporter does not broadcast."""
    return op.Expand(op.CastLike(src, self), op.Shape(self))


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch gives zeros for a query from which every key is masked."""
    result = aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is None:
        return result
    is_boolean = attn_mask.dtype == onnxscript.ir.DataType.BOOL
    scores = op.Cast(attn_mask, to=query.dtype) if is_boolean else attn_mask
    is_masked = op.Equal(op.ReduceMax(scores, [-1]), _like(query, 0) if is_boolean else _like(attn_mask, -math.inf))
    return op.Where(is_masked, _like(query, 0), result)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.copy.default: _copy,
    aten.expm1.default: _expm1,
    aten.log1p.default: _log1p,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: _logaddexp,
    aten.scaled_dot_product_attention.default: _attention,
    aten.remainder.Scalar: _remainder,
    aten.remainder.Tensor: _remainder,
    aten.div.Tensor_mode: _divide,
    aten.floor_divide.default: _floor_divide,
    operator.floordiv: _floor_divide_integers,
}
