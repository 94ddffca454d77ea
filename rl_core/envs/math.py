"""The `math` reward: 1 if math-verify finds the reply's final answer equal to the reference."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from math_verify import parse, verify


def reward(completion: str, row: Mapping[str, Any]) -> float:
    expected, answer = row["expected_answer"], completion.rpartition("</think>")[2].strip()
    return float(answer == expected or verify(_reference(expected), parse(answer)))


@lru_cache(maxsize=1024)
def _reference(expected: str) -> Any:
    return parse(expected if "\\boxed" in expected or "$" in expected else f"\\boxed{{{expected}}}")


reward("It is 2.", {"expected_answer": "\\frac{4}{2}"})  # builds the parser once, before workers are forked
