"""Dimensions: numbers, or expressions over names that do arithmetic like numbers.

Shape inference is written once for both. It refuses only what `differ` and `exceeds` can prove, and whatever
depends on a name is checked when the numbers are put in.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class _Quotient:
    """A floor division that does not come out even, kept whole as one factor."""

    dividend: Dim
    divisor: Dim

    def __str__(self) -> str:
        dividend, divisor = (f"({part})" if " " in str(part) else part for part in (self.dividend, self.divisor))
        return f"({dividend} // {divisor})"


_Factors: TypeAlias = tuple[str | _Quotient, ...]


class Expression:
    """A dimension that depends on names, such as `past + seq`. A lone name equals its string.

    It is a polynomial in canonical form, so equal sums and products compare equal however they were reached.
    """

    __slots__ = ("_terms",)

    def __init__(self, terms: Mapping[_Factors, int]) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), [str(f) for f in term[0]])))

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expression):
            return NotImplemented
        return _collect([*self._terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expression):
            return NotImplemented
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

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return self._terms == {(other,): 1}
        return isinstance(other, Expression) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        text = ""
        for factors, coefficient in self._terms.items():
            parts = [*factors, abs(coefficient)] if abs(coefficient) != 1 or not factors else factors
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + " * ".join(map(str, parts))
        return text

    def __repr__(self) -> str:
        return repr(str(self))


Dim: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> Mapping[_Factors, int]:
    return dim._terms if isinstance(dim, Expression) else {(): dim}


def _collect(terms: Iterable[tuple[_Factors, int]]) -> Dim:
    total: Counter[_Factors] = Counter()
    for factors, coefficient in terms:
        total[factors] += coefficient
    kept = {factors: coefficient for factors, coefficient in total.items() if coefficient}
    return Expression(kept) if any(kept) else kept.get((), 0)


def _divide(dividend: Dim, divisor: Dim) -> Dim:
    if dividend == divisor:
        return 1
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
    return _collect([*whole, ((_Quotient(remainder, divisor),), 1)])


def named(name: str) -> Expression:
    return Expression({(name,): 1})


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The number that `dim` stands for, given every name in it."""
    if isinstance(dim, int):
        return dim

    def factor_value(factor: str | _Quotient) -> int:
        if isinstance(factor, str):
            return sizes[factor]
        return evaluate(factor.dividend, sizes) // evaluate(factor.divisor, sizes)

    return sum(coefficient * math.prod(map(factor_value, factors)) for factors, coefficient in dim._terms.items())


def names_in(dim: Dim) -> set[str]:
    found: set[str] = set()
    for factors in _terms(dim):
        for factor in factors:
            found |= {factor} if isinstance(factor, str) else names_in(factor.dividend) | names_in(factor.divisor)
    return found


def differ(a: Dim, b: Dim) -> bool:
    """Whether `a != b` whatever the names stand for."""
    difference = a - b
    return isinstance(difference, int) and difference != 0


def exceeds(a: Dim, b: Dim) -> bool:
    """Whether `a > b` whatever the names stand for."""
    difference = a - b
    return isinstance(difference, int) and difference > 0


def shapes_differ(a: Shape, b: Shape) -> bool:
    return a != b and (len(a) != len(b) or any(map(differ, a, b)))


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def ceil_divide(dividend: Dim, divisor: int) -> Dim:
    return (dividend + (divisor - 1)) // divisor


def number(dim: Dim) -> int:
    """For code that runs only after the names have been replaced."""
    if not isinstance(dim, int):
        raise TypeError(f"the dimension {dim!r} must be a number here")
    return dim


def numbers(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(number, shape))
