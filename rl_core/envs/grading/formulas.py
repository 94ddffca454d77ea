"""Works out a formula's value at fixed values of its variables.

Two formulas with the same values are taken to be equal. Unlike simplifying them, that takes a bounded time.
"""

import random
import re
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache

from rl_core.envs.grading import arithmetic
from rl_core.envs.grading.arithmetic import CONSTANTS, FUNCTIONS, NoValue, Number
from rl_core.envs.grading.spelling import GREEK

# At each point every variable has its own value, up to this size. A sign of 0 gives each variable its own sign.
_POINTS = ((2, 1), (20, 1), (100_000, 1), (20, -1), (1, 0), (5, 0), (10, 0))
_MAX_NESTING = 40
_NAMES = "|".join(sorted([*FUNCTIONS, "sqrt", "log", "ln", "pi"], key=len, reverse=True))
# A Latin or Greek letter, with or without a subscript.
_VARIABLE = re.compile(
    rf"(?:[A-Za-z]|\\(?:{'|'.join(GREEK.values())}|hbar|ell)(?![A-Za-z]))(?: ?_(?:\w|\{{[^{{}}]*\}}))?"
)
_TOKEN = re.compile(
    rf"""(?P<number> [1-9]\d{{0,2}}(?:,\d{{3}})+(?:\.\d+)? | \d+(?:\.\d+)? | \.\d+ )
       | (?P<name>{_NAMES})
       | (?P<variable>{_VARIABLE.pattern.replace(" ", "[ ]")})
       | \\(?P<command>[A-Za-z]+)
       | (?P<sign>\S)""",
    re.VERBOSE,
)
# Text that only looks like a formula.
_NOT_A_FORMULA = re.compile(
    r"""  \d+(?:-\d+)+$ | \d+/\d+/\d+$                            # a date, a range or a score
      | (?!.*(?:[\\^_]|sqrt|\()) .*[A-Za-z]{4}                  # a word, with no sign of a formula around it
      | .*\\frac[ ]?\{[ ]?d[^{}]*(?:\{\w\}[^{}]*)*\}\{[ ]?d[ ]?[a-z]   # a derivative
      | .*\d[eE][-+]?\d{2}                                      # an exponent that no numeral may have""",
    re.VERBOSE,
)
_MIXED_NUMBER = re.compile(r"(?<![\w.^])(\d+) ?(\\frac\{\d+\}\{\d+\})")
_CLOSING = {"(": ")", "[": "]", "{": "}", "|": "|", "lfloor": "rfloor", "lceil": "rceil"}
_ENDS_PRODUCT = {"", "+", "-", ")", "]", "}", "rfloor", "rceil"}
_FUNCTION_NAMES = {*FUNCTIONS, "log", "ln"}


@lru_cache(maxsize=256)
def values_of(text: str) -> dict[int, Number]:
    """Returns the formula's value at each point where it has one. Without one at the first point it has none."""
    if _NOT_A_FORMULA.match(text):
        return {}
    tokens = [match[match.lastgroup or 0] for match in _TOKEN.finditer(_MIXED_NUMBER.sub(r"(\1+\2)", text))]
    values = {}
    for point in range(len(_POINTS)):
        evaluator = _Evaluator(tokens, point)
        with suppress(ArithmeticError, ValueError):  # mpmath raises ValueError at a pole
            values[point] = evaluator.evaluate()
        if not values:
            break
        if not evaluator.has_variables:
            return dict.fromkeys(range(len(_POINTS)), values[0])
    return values


def paired_values(first: str, second: str) -> list[tuple[Number, Number]]:
    """Returns two formulas' values at the points where both have one, or nothing if there is only one such point."""
    left = values_of(first)
    right = left and values_of(second)
    pairs = [(left[point], right[point]) for point in left if point in right]
    return pairs if len(pairs) > 1 else []


@lru_cache(maxsize=1024)
def _value_of_variable(name: str, point: int) -> Fraction:
    size, sign = _POINTS[point]
    draw = random.Random(f"{name} {point}")
    return Fraction(draw.randrange(5003, 10007), 10007) * size * (sign or draw.choice((1, -1)))


def _is_number(token: str) -> bool:
    return token[-1:].isdecimal() and "_" not in token


class _Evaluator:
    """Reads tokens by recursive descent, and works out each part as it is read."""

    def __init__(self, tokens: list[str], point: int) -> None:
        self.remaining = tokens[::-1]
        self.point = point
        self.has_variables = False
        self.nesting = 0
        self.open_brackets = [""]

    def evaluate(self) -> Number:
        value = self._sum()
        if self.remaining:
            raise NoValue(f"unexpected {self._peek()}")
        return value

    def _peek(self) -> str:
        return self.remaining[-1] if self.remaining else ""

    def _take(self) -> str:
        if not self.remaining:
            raise NoValue("the formula is cut off")
        return self.remaining.pop()

    def _accept(self, token: str) -> bool:
        return self._peek() == token and bool(self._take())

    def _sum(self) -> Number:
        value = self._product()
        while self._peek() in ("+", "-"):
            value = arithmetic.add(value, self._product())
        return value

    def _product(self) -> Number:
        value = self._signed()
        while not self._product_ends():
            if self._accept("*"):
                value = arithmetic.multiply(value, self._signed())
            elif self._accept("/"):
                value = arithmetic.divide(value, self._signed())
            elif _is_number(self._peek()) and self.remaining[-2:-1] != ["^"]:
                raise NoValue("a number follows with no sign before it")
            else:
                value = arithmetic.multiply(value, self._power())
        return value

    def _product_ends(self) -> bool:
        return self._peek() in _ENDS_PRODUCT or self._peek() == self.open_brackets[-1] == "|"

    def _signed(self) -> Number:
        sign = 1
        while self._peek() in ("+", "-"):
            sign *= -1 if self._take() == "-" else 1
        return sign * self._power()

    def _power(self) -> Number:
        value = self._atom()
        if self._accept("!"):
            value = arithmetic.factorial(value)
        if self._accept("°"):
            value = arithmetic.multiply(value, arithmetic.DEGREE)
        if self._accept("^"):
            exponent = -self._atom() if self._accept("-") else self._atom()
            value = arithmetic.power(value if arithmetic.is_integer(exponent) else self._in_domain(value), exponent)
        return value

    def _in_domain(self, argument: Number) -> Number:
        """Refuses a root or logarithm that negative variables make complex, where √a √b is not √(ab)."""
        if _POINTS[self.point][1] != 1 and argument.real < 0:
            raise NoValue("the argument is negative")
        return argument

    def _atom(self) -> Number:
        self.nesting += 1
        if self.nesting > _MAX_NESTING:
            raise NoValue("the formula is nested too deeply")
        value = self._atom_from(self._take())
        self.nesting -= 1
        return value

    def _atom_from(self, token: str) -> Number:
        if _is_number(token):
            return Fraction(token.replace(",", ""))
        if token in _CLOSING:
            return self._bracketed(token)
        if token in CONSTANTS:
            return CONSTANTS[token]
        if token in _FUNCTION_NAMES:
            return self._function(token)
        if token == "frac":
            return arithmetic.divide(self._atom(), self._atom())
        if token == "binom":
            return arithmetic.binomial(self._atom(), self._atom())
        if token == "sqrt":
            degree = self._atom() if self._peek() == "[" else Fraction(2)
            return arithmetic.power(self._in_domain(self._atom()), 1 / degree)
        if _VARIABLE.fullmatch(token):
            self.has_variables = True
            return _value_of_variable(re.sub("[{} ]", "", token), self.point)
        raise NoValue(f"unknown {token}")

    def _bracketed(self, opening: str) -> Number:
        self.open_brackets.append(opening)
        value = self._sum()
        self.open_brackets.pop()
        if not self._accept(_CLOSING[opening]):
            raise NoValue(f"{opening} is not closed")
        match opening:
            case "|":
                return abs(value)
            case "lfloor":
                return arithmetic.floor(value)
            case "lceil":
                return -arithmetic.floor(-value)
        return value

    def _function(self, name: str) -> Number:
        base = self._atom() if name == "log" and self._accept("_") else Fraction(10)
        exponent = self._atom() if self._accept("^") else Fraction(1)
        argument = self._argument()
        if exponent == -1 and f"arc{name}" in FUNCTIONS:
            return arithmetic.apply(f"arc{name}", argument)
        if name == "ln":
            value = arithmetic.logarithm(self._in_domain(argument))
        elif name == "log":
            value = arithmetic.divide(arithmetic.logarithm(self._in_domain(argument)), arithmetic.logarithm(base))
        else:
            value = arithmetic.apply(name, argument)
        return arithmetic.power(value, exponent)

    def _argument(self) -> Number:
        r"""Reads a function's argument: a bracket, or the `2x` of `\sin 2x \cos x`."""
        if self._peek() in ("(", "{"):
            return self._atom()
        value = self._power()
        while not self._product_ends() and self._peek() not in {"*", "/", "e", *_FUNCTION_NAMES}:
            value = arithmetic.multiply(value, self._power())
        return value
