"""The `multiple_choice` reward: 1 if the reply's final choice is the reference's letter."""

import re
from collections.abc import Mapping
from typing import Any

# From the most explicit form to the least. The first that occurs decides, by its last occurrence.
_CHOICES = (
    re.compile(r"\\boxed\{\s*(?:\\\w+\{)?\s*\(?([A-Za-z])(?:\s*\}|[).:])"),
    re.compile(r"(?i:answer)\W{0,4}(?:is)?[\s:*(]*([A-Z])\b(?!\s*(?:or|and|,|/)\s*[A-Z]\b|'| [a-z]{2,}(?<! because))"),
    re.compile(r"\A\W*([A-Za-z])\W*\Z"),
    re.compile(r"\A\W*([A-Z])[).:] [^\n]*\Z"),
)


def reward(completion: str, row: Mapping[str, Any]) -> float:
    answer = completion.rpartition("</think>")[2].strip()
    choices = next(filter(None, (pattern.findall(answer) for pattern in _CHOICES)), [""])
    return float(choices[-1].upper() == row["expected_answer"].upper())
