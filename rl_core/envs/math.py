"""The `math` reward: 1 if math-verify finds the reply's final answer equal to the reference."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

_NUMBER, _INTEGER = re.compile(r"-?[\d,]*\.?\d+"), re.compile(r"-?[\d,]+(\.0*)?")
_POWER_OF_TEN = re.compile(r"(\\times|\\cdot|[*×])\s*10\s*\^\s*\{?-?\d+\}?\s*$")
_OPERATION = re.compile(r"[\d)}]\s*([-+*×·^−(]|\\times|\\cdot)\s*[-\d({\\]|\d!|\\sqrt")
_DIVISION = re.compile(r"/|÷|\\div|\\[dt]?frac")


def reward(completion: str, row: Mapping[str, Any]) -> float:
    expected, answer = row["expected_answer"], completion.rpartition("</think>")[2].strip()
    if answer == expected:
        return 1.0
    found = parse(answer)  # its value, and then its text
    return float(bool(found) and not _is_unfinished(str(found[-1]), expected) and verify(_reference(expected), found))


def _is_unfinished(answer: str, expected: str) -> bool:
    """math-verify finds `5 + 29` equal to 34, and a policy soon learns to repeat the question instead of solving it."""
    result = _POWER_OF_TEN.sub("", answer.rpartition("=")[2])
    return bool(
        (_NUMBER.fullmatch(expected) and _OPERATION.search(result))
        or (_INTEGER.fullmatch(expected) and _DIVISION.search(result))
    )


@lru_cache(maxsize=1024)
def _reference(expected: str) -> Any:
    return parse(expected if "\\boxed" in expected or "$" in expected else f"\\boxed{{{expected}}}")


reward("It is 2.", {"expected_answer": "\\frac{4}{2}"})  # builds the parser once, before workers are forked
