"""Works out a formula's value at fixed values of its variables.

Two formulas with the same values are taken to be equal. Unlike simplifying them, that takes a bounded time.
"""

import random
import re
from fractions import Fraction
from functools import lru_cache

from rl_core.envs.grading import arithmetic
from rl_core.envs.grading.arithmetic import CONSTANTS, FUNCTIONS, NoValue, Number

# At each point every variable has its own value, up to this size. A sign of 0 gives each variable its own sign.
_POINTS = ((2, 1), (20, 1), (20, -1), (1, 0), (5, 0), (10, 0))
_MAX_NESTING = 40
_GREEK = ("alpha", "beta", "gamma", "delta", "epsilon", "theta", "lambda", "mu", "rho", "sigma", "tau", "phi", "omega")
_NAMES = "|".join(sorted([*FUNCTIONS, "sqrt", "log", "ln", "pi"], key=len, reverse=True))
# A letter, with or without a subscript.
_VARIABLE = re.compile(r"[A-Za-z](?:_(?:\w|\{[^{}]*\}))?")
_TOKEN = re.compile(
    rf"""(?P<number> [1-9]\d{{0,2}}(?:,\d{{3}})+(?:\.\d+)? | \d+(?:\.\d+)? | \.\d+ )
       | \\(?P<command>[A-Za-z]+)
       | (?P<name>{_NAMES})
       | (?P<word>(?:(?!{_NAMES})[A-Za-z]){{4}})                # too long for a product of variables
       | (?P<variable>{_VARIABLE.pattern})
       | (?P<sign>\S)""",
    re.VERBOSE,
)
# Text that only looks like a formula.
_NOT_A_FORMULA = re.compile(
    r"""  \d+(?:-\d+)+$ | \d+/\d+/\d+$                            # a date, a range or a score
      | .*\d[eE][-+]?\d{2}                                      # an exponent that no numeral may have""",
    re.VERBOSE,
)
_CLOSING = {"(": ")", "[": "]", "{": "}", "|": "|", "lfloor": "rfloor", "lceil": "rceil"}
_ENDS_PRODUCT = {"", "+", "-", ")", "]", "}", "rfloor", "rceil"}
_FUNCTION_NAMES = {*FUNCTIONS, "log", "ln"}


@lru_cache(maxsize=256)
def values_of(text: str) -> tuple[Number, ...] | None:
    """Returns the formula's value at each point, or None if it has none."""
    matches = list(_TOKEN.finditer(text))
    if _NOT_A_FORMULA.match(text) or any(match["word"] for match in matches):
        return None
    tokens = [match[match.lastgroup or 0] for match in matches]
    try:
        first = _Evaluator(tokens, 0)
        value = first.evaluate()
        if not first.has_variables:
            return (value,) * len(_POINTS)
        return (value, *(_Evaluator(tokens, point).evaluate() for point in range(1, len(_POINTS))))
    except (ArithmeticError, ValueError):  # mpmath raises ValueError at a pole
        return None


@lru_cache(maxsize=1024)
def _value_of_variable(name: str, point: int) -> Fraction:
    size, sign = _POINTS[point]
    draw = random.Random(f"{name} {point}")
    return Fraction(draw.randrange(5003, 10007), 10007) * size * (sign or draw.choice((1, -1)))


def _is_number(token: str) -> bool:
    return token[-1:].isdecimal() and not token[0].isalpha()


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
            elif _is_number(self._peek()):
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
            value = arithmetic.power(value, exponent)
        return value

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
            return arithmetic.power(self._atom(), 1 / degree)
        if token in _GREEK or _VARIABLE.fullmatch(token):
            self.has_variables = True
            return _value_of_variable(token.replace("{", "").replace("}", ""), self.point)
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
            value = arithmetic.logarithm(argument)
        elif name == "log":
            value = arithmetic.divide(arithmetic.logarithm(argument), arithmetic.logarithm(base))
        else:
            value = arithmetic.apply(name, argument)
        return arithmetic.power(value, exponent)

    def _argument(self) -> Number:
        r"""Reads a function's argument: a bracket, or the `2x` of `\sin 2x \cos x`."""
        if self._peek() in ("(", "{"):
            return self._atom()
        value = self._power()
        while not self._product_ends() and self._peek() not in {"*", "/", *_FUNCTION_NAMES}:
            value = arithmetic.multiply(value, self._power())
        return value
