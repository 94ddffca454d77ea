"""Finds what an assertion expects, where it spells that with literals, so that it can be checked outside."""

import ast
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_NOT_A_LITERAL = (ValueError, TypeError, RecursionError)
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {each.__name__: each for each in (set, frozenset, sorted, list, tuple)}


@dataclass(frozen=True)
class Equal:
    expected: Any

    def holds(self, value: Any) -> bool:
        return bool(value == self.expected)


@dataclass(frozen=True)
class Within:
    """`abs(value - expected) < tolerance`, or `<=`."""

    expected: complex
    tolerance: float
    is_inclusive: bool

    def holds(self, value: Any) -> bool:
        if not isinstance(value, int | float | complex | Fraction):
            return False
        distance = abs(value - self.expected)
        return distance <= self.tolerance if self.is_inclusive else distance < self.tolerance


@dataclass(frozen=True)
class Close:
    """`math.isclose`, with its defaults."""

    expected: float
    rel_tol: float = 1e-9
    abs_tol: float = 0.0

    def holds(self, value: Any) -> bool:
        is_real = isinstance(value, int | float | Fraction)
        return is_real and math.isclose(value, self.expected, rel_tol=self.rel_tol, abs_tol=self.abs_tol)


type Expectation = Equal | Within | Close


def split_test(test: ast.expr, redefined: Collection[str]) -> tuple[ast.expr, Expectation] | None:
    """Returns the expression that a test is about, and what it expects of its value.

    `redefined` has the names to which the tests give a meaning of their own.
    """
    match test:
        case ast.Compare(left, [ast.Eq()], [right]):
            collections = {name: make for name, make in _COLLECTIONS.items() if name not in redefined}
            plain = _split(left, right, lambda side: Equal(ast.literal_eval(side)))
            return plain or _split(left, right, lambda side: Equal(_collection(side, collections)))
        case ast.Compare(distance, [ast.Lt() | ast.LtE() as sign], [tolerance]) | ast.Compare(
            tolerance, [ast.Gt() | ast.GtE() as sign], [distance]
        ):
            return _split_distance(distance, tolerance, isinstance(sign, ast.LtE | ast.GtE), redefined)
        case ast.Call(function, [left, right], keywords) if _is_one_of(function, ["math.isclose"], redefined):
            return _split(left, right, lambda side: Close(_real(side), **_tolerances(keywords)))
    return None


def _split_distance(
    distance: ast.expr, tolerance: ast.expr, is_inclusive: bool, redefined: Collection[str]
) -> tuple[ast.expr, Expectation] | None:
    match distance:
        case ast.Call(function, [ast.BinOp(left, ast.Sub(), right)], []):
            if _is_one_of(function, ["abs", "math.fabs"], redefined):
                return _split(left, right, lambda side: Within(_number(side), _real(tolerance), is_inclusive))
    return None


def _split(
    left: ast.expr, right: ast.expr, expect: Callable[[ast.expr], Expectation]
) -> tuple[ast.expr, Expectation] | None:
    """Returns one side, and the expectation that the other spells."""
    for actual, literal in [(left, right), (right, left)]:
        with suppress(*_NOT_A_LITERAL):
            return actual, expect(literal)
    return None


def _is_one_of(function: ast.expr, names: Collection[str], redefined: Collection[str]) -> bool:
    name = ast.unparse(function)
    return name in names and name.partition(".")[0] not in redefined


def _collection(node: ast.expr, makers: dict[str, Callable[[Any], Any]]) -> Any:
    """Returns the value of a literal, which may be inside calls such as `sorted(set(…))`."""
    match node:
        case ast.Call(ast.Name(name), [argument], []) if name in makers:
            items = _collection(argument, makers)
            if name in ("list", "tuple") and isinstance(items, set | frozenset):
                raise ValueError("the order of a set differs between processes")
            return makers[name](items)
    return ast.literal_eval(node)


def _tolerances(keywords: list[ast.keyword]) -> dict[str, float]:
    return {str(keyword.arg): _real(keyword.value) for keyword in keywords}


def _number(node: ast.expr) -> complex:
    value = ast.literal_eval(node)
    return value if isinstance(value, complex) else _real(node)


def _real(node: ast.expr) -> float:
    value = ast.literal_eval(node)
    if not isinstance(value, int | float):
        raise TypeError("it is not a real number")
    return value
