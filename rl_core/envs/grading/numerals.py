"""Reads a number that is written out in full, exactly: a decimal, a fraction or a mixed number."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# Digits, with commas or spaces between thousands, or with the commas of India's lakhs.
_INTEGER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?:[ ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|\d+)"
# An exponent has at most four digits, so that no number takes long to build.
_EXPONENT = r"[-+]?\d{1,4}"
_DECIMAL = re.compile(
    rf"""(?P<digits>{_INTEGER}(?:\.\d*)?|\.\d+)
         (?: [eE](?P<exponent>{_EXPONENT})
           | [ ]?[*x][ ]?10[ ]?\^[ ]?[{{(]?(?P<power>{_EXPONENT})[}})]?
           | [ ](?P<scale>{"|".join(_SCALES)}) )?""",
    re.VERBOSE,
)
_POWER_OF_TEN = re.compile(rf"10\^\{{?({_EXPONENT})\}}?")
# 0.1\overline{6}
_REPEATING = re.compile(r"(?P<whole>\d*)\.(?P<fixed>\d*)\\(?:overline|bar) ?\{?(?P<period>\d+)\}?")
# Both forms of a fraction, each with an optional whole part: 1\frac{1}{2} and 1 1/2.
_FRACTIONS = (
    re.compile(rf"(?:(?P<whole>\d+) ?)?\\frac ?\{{(?P<top>-?{_INTEGER})\}} ?\{{(?P<bottom>-?{_INTEGER})\}}"),
    re.compile(rf"(?:(?P<whole>\d+) )?(?P<top>{_INTEGER}) ?/ ?(?P<bottom>-?{_INTEGER})"),
    re.compile(r"(?P<whole>)(?!\d\d?:[0-5]\d$)(?P<top>\d+) ?: ?(?P<bottom>\d+)"),  # a ratio that is not a time
)


@dataclass(frozen=True)
class Numeral:
    value: Fraction
    is_fraction: bool = False
    significant_digits: int = 0
    """As a decimal was written. It is 0 for other numerals."""
    last_place: Fraction = Fraction(0)
    """What a decimal's last digit counts: 1/100 for 3.14."""


def read_numeral(text: str) -> Numeral | None:
    sign = -1 if text.startswith("-") else 1
    unsigned = text[1:].lstrip() if text.startswith(("-", "+")) else text
    if power := _POWER_OF_TEN.fullmatch(unsigned):
        return Numeral(sign * Fraction(10) ** int(power[1]))
    if decimal := _DECIMAL.fullmatch(unsigned):
        return _decimal(decimal, sign)
    if repeating := _REPEATING.fullmatch(unsigned):
        return Numeral(sign * _repeating(repeating))
    for pattern in _FRACTIONS:
        if fraction := pattern.fullmatch(unsigned):
            return _fraction(fraction, sign)
    return None


def _without_separators(digits: str) -> str:
    return digits.replace(",", "").replace(" ", "")


def _decimal(match: re.Match[str], sign: int) -> Numeral:
    digits = _without_separators(match["digits"])
    exponent = int(match["exponent"] or match["power"] or _SCALES.get(match["scale"], 0))
    places = len(digits.partition(".")[2])
    return Numeral(
        value=sign * Fraction(Decimal(f"{digits}e{exponent}")),
        significant_digits=len(digits.replace(".", "").lstrip("0")),
        last_place=Fraction(10) ** (exponent - places),
    )


def _repeating(match: re.Match[str]) -> Fraction:
    start = int(match["whole"] + match["fixed"] or "0")
    tail = Fraction(int(match["period"]), 10 ** len(match["period"]) - 1)
    return (start + tail) / Fraction(10) ** len(match["fixed"])


def _fraction(match: re.Match[str], sign: int) -> Numeral | None:
    top = int(_without_separators(match["top"]))
    bottom = int(_without_separators(match["bottom"]))
    if bottom == 0 or (match["whole"] and not 0 < top < bottom):
        return None
    return Numeral(sign * (int(match["whole"] or 0) + Fraction(top, bottom)), is_fraction=True)
