"""Dimensions: numbers, or expressions over names that do arithmetic like numbers.

Shape inference is written once for both. It refuses what it can prove wrong, and leaves whatever depends on a name
as a condition for each run to check. A name stands for 0 or more.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from ..errors import ValidationError

# A size that reads the one before it twice doubles in length at each layer. Past this, numbers are cheaper.
MAX_DIVIDEND_CHARACTERS = 20_000
_MAX_MERGED_DIVISOR = 2**31  # So that a runtime can work the quotient out in int64.


class NeedsNumber(ValidationError):
    """Code that works only on numbers met a dynamic dimension. Building for one shape gets past it."""


@dataclass(frozen=True, slots=True)
class _Quotient:
    """A floor division that does not come out even, kept whole as one factor."""

    dividend: Dim
    divisor: Dim
    text: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        dividend, divisor = (f"({part})" if " " in part else part for part in map(str, (self.dividend, self.divisor)))
        if len(dividend) > MAX_DIVIDEND_CHARACTERS:
            raise NeedsNumber("a size is too long an expression of the dynamic dimensions to be followed")
        object.__setattr__(self, "text", f"({dividend} // {divisor})")

    def __str__(self) -> str:
        return self.text


_Factors: TypeAlias = tuple[str | _Quotient, ...]


class Expression:
    """A dimension that depends on names, such as `past + seq`. A lone name equals its string.

    It is a polynomial in canonical form, so equal sums and products compare equal however they were reached.
    """

    __slots__ = ("_name", "_terms", "_text")

    def __init__(self, terms: Mapping[_Factors, int]) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), [str(f) for f in term[0]])))
        self._text = _written(self._terms)
        self._name = self._text if self._terms == {(self._text,): 1} else None

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expression):
            return NotImplemented
        return self if other == 0 else _collect([*self._terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expression):
            return NotImplemented
        if other == 1:
            return self
        return _collect(
            (tuple(sorted(left + right, key=str)), a * b)
            for left, a in self._terms.items()
            for right, b in _terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def _needs_number(self, other: object = None) -> NoReturn:
        raise NeedsNumber(f"the dimension {self!r} must be a number")

    # Python would raise a plain TypeError for these, which cannot be told from a bug.
    __index__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_number
    __abs__ = __pow__ = __rpow__ = __truediv__ = __rtruediv__ = _needs_number

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return self._name == other
        return isinstance(other, Expression) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type, tuple[Mapping[_Factors, int]]]:
        return Expression, (self._terms,)

    def __repr__(self) -> str:
        return repr(str(self))


Dim: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Dim, ...]


def _written(terms: Mapping[_Factors, int]) -> str:
    text = ""
    for factors, coefficient in terms.items():
        parts = [*factors, abs(coefficient)] if abs(coefficient) != 1 or not factors else factors
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + " * ".join(map(str, parts))
    return text


def _terms(dim: Dim) -> Mapping[_Factors, int]:
    return dim._terms if isinstance(dim, Expression) else {(): dim}


def _collect(terms: Iterable[tuple[_Factors, int]]) -> Dim:
    sums: dict[_Factors, int] = {}
    for factors, coefficient in terms:
        sums[factors] = sums.get(factors, 0) + coefficient
    kept = {factors: coefficient for factors, coefficient in sums.items() if coefficient}
    return Expression(kept) if any(kept) else kept.get((), 0)


def _divide(dividend: Dim, divisor: Dim) -> Dim:
    if dividend == divisor:
        return 1
    if len(_terms(divisor)) > 1 and (exact := _exact_quotient(dividend, divisor)) is not None:
        return exact
    whole, rest = [], dict(_terms(dividend))
    if len(_terms(divisor)) == 1:
        ((by_factors, by),) = _terms(divisor).items()
        for factors, coefficient in _terms(dividend).items():
            if coefficient % by == 0 and Counter(by_factors) <= Counter(factors):
                whole.append((tuple((Counter(factors) - Counter(by_factors)).elements()), coefficient // by))
                del rest[factors]
    remainder = _collect(rest.items())
    if remainder == 0:
        return _collect(whole)
    if isinstance(remainder, int) and isinstance(divisor, int):
        return _collect(whole) + remainder // divisor
    if isinstance(divisor, int) and divisor > 0:
        return _collect(whole) + _by_number(remainder, divisor)
    return _collect([*whole, ((_Quotient(remainder, divisor),), 1)])


def _by_number(dividend: Dim, divisor: int) -> Dim:
    """In lowest terms, and with quotients inside it merged, so that any number of strided layers make one quotient."""
    terms = dict(_terms(dividend))
    for factors, sign in terms.items():
        inner = factors[0] if len(factors) == 1 and abs(sign) == 1 else None
        if (
            isinstance(inner, _Quotient)
            and isinstance(inner.divisor, int)
            and 0 < inner.divisor * divisor <= _MAX_MERGED_DIVISOR
        ):
            # (p // a + r) // b is (p + r * a) // (a * b), and -(p // a) is (a - 1 - p) // a.
            signed = inner.dividend if sign > 0 else inner.divisor - 1 - inner.dividend
            rest = _collect(term for term in terms.items() if term[0] != factors)
            return (signed + rest * inner.divisor) // (inner.divisor * divisor)
    whole, offset = divmod(terms.pop((), 0), divisor)
    common = math.gcd(divisor, *terms.values())
    reduced = _collect([*((factors, c // common) for factors, c in terms.items()), ((), offset // common)])
    return _collect([((_Quotient(reduced, divisor // common),), 1), ((), whole)])


def _exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Long division, if it leaves nothing over. An expression keeps its leading term first."""
    by_factors, by = next(iter(_terms(divisor).items()))
    quotient: Dim = 0
    while dividend != 0:
        factors, coefficient = next(iter(_terms(dividend).items()))
        if coefficient % by or not Counter(by_factors) <= Counter(factors):
            return None
        term = _collect([(tuple((Counter(factors) - Counter(by_factors)).elements()), coefficient // by)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def named(name: str) -> Expression:
    return Expression({(name,): 1})


def fold(dim: Dim, number: Callable[[int], Any], name: Callable[[str], Any]) -> Any:
    """Work `dim` out in any type that has `+`, `*` and `//`, given that type's numbers and names."""

    def factor_value(factor: str | _Quotient) -> Any:
        if isinstance(factor, str):
            return name(factor)
        return fold(factor.dividend, number, name) // fold(factor.divisor, number, name)

    total = None
    for factors, coefficient in _terms(dim).items():
        term = number(coefficient) if coefficient != 1 or not factors else None
        for factor in factors:
            term = factor_value(factor) if term is None else term * factor_value(factor)
        total = term if total is None else total + term
    return total


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The number that `dim` stands for, given every name in it."""
    if isinstance(dim, int):
        return dim
    if dim._name is not None:
        return sizes[dim._name]
    total = 0  # Each run of a new shape comes here many times, and this is several times as fast as `fold`.
    for factors, term in dim._terms.items():
        for f in factors:
            term *= sizes[f] if isinstance(f, str) else evaluate(f.dividend, sizes) // evaluate(f.divisor, sizes)
        total += term
    return total


def names_in(dim: Dim) -> set[str]:
    found: set[str] = set()
    for factors in _terms(dim):
        for factor in factors:
            found |= {factor} if isinstance(factor, str) else names_in(factor.dividend) | names_in(factor.divisor)
    return found


def differ(a: Dim, b: Dim) -> bool:
    """Whether `a != b` whatever the names stand for."""
    return exceeds(a, b) or exceeds(b, a)


def exceeds(a: Dim, b: Dim) -> bool:
    """Whether `a > b` whatever the names stand for."""
    return a > b if isinstance(a, int) and isinstance(b, int) else never_negative(a - b - 1)


def coefficients(dim: Dim) -> list[int]:
    return list(_terms(dim).values())


def never_negative(dim: Dim) -> bool:
    def factor_never_negative(factor: str | _Quotient) -> bool:
        return isinstance(factor, str) or (never_negative(factor.dividend) and never_negative(factor.divisor))

    return all(
        coefficient >= 0 and all(map(factor_never_negative, factors)) for factors, coefficient in _terms(dim).items()
    )


def name_sources(shapes: Mapping[str, Shape]) -> dict[str, tuple[str, int]]:
    """For each name, the first input and axis that has it by itself."""
    sources: dict[str, tuple[str, int]] = {}
    for input_name, shape in shapes.items():
        for axis, dim in enumerate(shape):
            if isinstance(dim, Expression) and dim == str(dim):
                sources.setdefault(str(dim), (input_name, axis))
    return sources


def total(dims: Iterable[Dim]) -> Dim:
    """Their sum, in one pass. Adding expressions one at a time takes quadratic time."""
    return _collect(term for dim in dims for term in _terms(dim).items())


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def ceil_divide(dividend: Dim, divisor: int) -> Dim:
    return (dividend + (divisor - 1)) // divisor


def number(dim: Dim) -> int:
    if not isinstance(dim, int):
        dim._needs_number()
    return dim


def numbers(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(number, shape))
