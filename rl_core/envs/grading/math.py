"""The `math` reward: 1 if the reply's final answer equals the reference. docs/rewards.md has the rules."""

from collections.abc import Mapping
from typing import Any

from rl_core.envs.grading.compare import any_reading_matches
from rl_core.envs.grading.find_math import find_answer
from rl_core.envs.grading.references import accepted_answers, math_reference
from rl_core.envs.grading.spelling import normalise


def reward(completion: str, row: Mapping[str, Any]) -> float:
    found = find_answer(completion)
    readings = [normalise(reading) for reading in found]
    references = [math_reference(reference) for reference in accepted_answers(row)]
    return float(any(any_reading_matches(reference, readings) for reference in references))
