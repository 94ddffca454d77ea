"""The `multiple_choice` reward: 1 if the reply's final choice is the reference. docs/rewards.md has the rules."""

from collections.abc import Mapping
from typing import Any

from rl_core.envs.grading.find_choice import find_choice
from rl_core.envs.grading.references import accepted_answers, choice_reference


def reward(completion: str, row: Mapping[str, Any]) -> float:
    found = find_choice(completion)
    if found is None:
        return 0.0
    letter = found.upper()
    references = [choice_reference(reference) for reference in accepted_answers(row)]
    return float(letter in references)
