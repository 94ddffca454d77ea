"""Arithmetic that is exact on fractions, has 120 digits on other numbers, and refuses work that would be slow."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from mpmath import MPContext  # type: ignore[import-untyped]

type Number = Any
"""A Fraction, or one of mpmath's real or complex numbers, which have no type hints."""

_MAX_BITS = 40_000  # about 12,000 digits
_MAX_ARGUMENT = 3000  # of a factorial, a binomial, and any function that grows as fast as exp

_mp = MPContext()
_mp.dps = 120
_TOLERANCE = _mp.mpf(10) ** -100

CONSTANTS = {"pi": +_mp.pi, "e": +_mp.e, "i": _mp.j}
DEGREE = _mp.pi / 180
FUNCTIONS = {
    **{name: getattr(_mp, name) for name in ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh", "exp")},
    "arcsin": _mp.asin,
    "arccos": _mp.acos,
    "arctan": _mp.atan,
}


class NoValue(ArithmeticError):
    """A formula cannot be read, is undefined, or is too large to work out."""


def add(left: Number, right: Number) -> Number:
    if close(left, -right):  # rounding errors must not outlive the terms that cancel
        return Fraction(0)
    return _combine(operator.add, left, right)


def multiply(left: Number, right: Number) -> Number:
    return _combine(operator.mul, left, right)


def divide(left: Number, right: Number) -> Number:
    return _combine(operator.truediv, left, right)


def power(base: Number, exponent: Number) -> Number:
    if base in (1, -1) and is_integer(exponent):
        return base ** (exponent % 2)
    if abs(inexact(exponent)) * max(_bits(base), 1) > _MAX_BITS:
        raise NoValue("the power is too large")
    if is_integer(exponent):
        return _checked(base ** int(exponent))
    is_odd_root = isinstance(exponent, Fraction) and exponent.denominator % 2 == 1
    if is_odd_root and base.imag == 0 and base.real < 0:
        return power(-base, exponent) * (-1) ** (exponent.numerator % 2)
    return _checked(_mp.power(inexact(base), inexact(exponent)))


def factorial(number: Number) -> Number:
    _check_argument(number)
    if is_integer(number) and number >= 0:
        return Fraction(math.factorial(int(number)))
    return _checked(_mp.factorial(inexact(number)))


def binomial(total: Number, chosen: Number) -> Number:
    return divide(factorial(total), multiply(factorial(chosen), factorial(add(total, -chosen))))


def logarithm(number: Number) -> Number:
    return _checked(_mp.ln(inexact(number)))


def floor(number: Number) -> Number:
    return Fraction(math.floor(number)) if isinstance(number, Fraction) else _mp.floor(number)


def apply(function: str, argument: Number) -> Number:
    _check_argument(argument)
    return _checked(FUNCTIONS[function](inexact(argument)))


def close(left: Number, right: Number) -> bool:
    """Compares fractions exactly, and other numbers relative to their size."""
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        return left == right
    return bool(abs(inexact(left) - inexact(right)) <= _TOLERANCE * abs(inexact(left)))


def distance(left: Number, right: Number) -> Number:
    return abs(inexact(left) - inexact(right))


def inexact(number: Number) -> Number:
    return _mp.mpf(number.numerator) / number.denominator if isinstance(number, Fraction) else number


def _combine(operation: Callable[[Number, Number], Number], left: Number, right: Number) -> Number:
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        return _checked(operation(left, right))
    return _checked(operation(inexact(left), inexact(right)))


def is_integer(number: Number) -> bool:
    return isinstance(number, Fraction) and number.denominator == 1


def _bits(number: Number) -> float:
    """Returns how many bits a fraction takes, or how far another number's parts are from 1 in powers of two."""
    if isinstance(number, Fraction):
        return math.log2(max(abs(number.numerator), number.denominator))
    if not _mp.isfinite(number):
        return math.inf
    return float(max((abs(_mp.mag(part)) for part in (number.real, number.imag) if part), default=0))


def _checked(number: Number) -> Number:
    if _bits(number) > _MAX_BITS:
        raise NoValue("the number is too large or too small")
    return number


def _check_argument(number: Number) -> None:
    if abs(number) > _MAX_ARGUMENT:
        raise NoValue("the argument is too large")
