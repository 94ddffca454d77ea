"""Reads a reply's final answer with the built-in graders, whatever reward the run had."""

import re
from functools import lru_cache

from rl_core.envs.grading import math, multiple_choice
from rl_core.envs.grading.find_choice import find_choice
from rl_core.envs.grading.find_math import find_answer
from rl_core.envs.grading.references import reference_problem
from rl_core.envs.grading.spelling import normalise

ANSWER_GRADERS = ("math", "dapo_math", "multiple_choice")
"""The built-in graders that pay for nothing but the final answer."""

_LONGEST_REFERENCE = 100
_ENDING_CHARACTERS = 400
# It has a digit, and no word but LaTeX's commands.
_EXACT = re.compile(r"(?=.*\d)(?:\\[a-z]+|[a-zA-Z](?![a-zA-Z])|[^a-zA-Z])++\Z")
_LETTER = re.compile(r"\(?[A-J]\)?")


@lru_cache(maxsize=1024)
def grader_for(reference: str | None) -> str | None:
    """Names the built-in grader that can judge replies by this reference, if there is one."""
    if not reference or len(reference) > _LONGEST_REFERENCE:
        return None
    if _LETTER.fullmatch(reference):
        return "multiple_choice"
    return None if reference_problem("math", reference) else "math"


def is_exact(reference: str | None) -> bool:
    """Tells whether a reference is a number, a formula with one, or a letter. Words can be right in many forms."""
    return grader_for(reference) == "multiple_choice" or bool(grader_for(reference) and _EXACT.match(reference or ""))


def final_answer(text: str, reference: str) -> str:
    """Returns the answer at a reply's end in a normal spelling, or "" if it gives none."""
    ending = text[-_ENDING_CHARACTERS:]
    if grader_for(reference) == "multiple_choice":
        return (find_choice(ending) or "").upper()
    readings = find_answer(ending)
    return normalise(readings[0]) if readings else ""


def is_right(text: str, reference: str) -> bool:
    grader = multiple_choice if grader_for(reference) == "multiple_choice" else math
    return bool(grader.reward(text, {"expected_answer": reference}))
