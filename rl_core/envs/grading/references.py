"""Reads the references of the built-in graders. `winnow check` uses it too, so it imports nothing heavy."""

import re
from collections.abc import Mapping
from typing import Any

from rl_core.envs.grading.claims import find_boxes, listed_with
from rl_core.envs.grading.spelling import MAX_ANSWER_LENGTH, normalise

# B, b, (B), [B], B., "Option B", or the letter with its option's text: "B) Paris".
_CHOICE = re.compile(
    r"(?:(?i:option|choice|answer):? )?[(\[]?(?P<letter>[A-Za-z])(?:[)\].:]*|[)\].:] (?!(?:or|and) ).*)"
)
_SEVERAL_CHOICES = re.compile(r"\(?[A-Z]\)?(?:(?:,? (?:or|and) |[,;/] ?| )\(?[A-Z]\)?)+")
_POSITION = re.compile(r"\d+(?:\.0*)?")
# What a spreadsheet saves in place of a value that it could not work out or show.
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL)!|NAME\?|#+)")


def accepted_answers(row: Mapping[str, Any]) -> list[str]:
    expected = row["expected_answer"]
    return [expected] if isinstance(expected, str) else list(expected)


def math_reference(reference: str) -> str:
    """Returns the reference normalised. A worked solution stands for its last box and those listed with it."""
    boxes = find_boxes(reference)
    return normalise(", ".join(listed_with(reference, boxes, boxes[-1])) if boxes else reference)


def choice_reference(reference: str) -> str | None:
    """Returns the reference's letter in upper case, or None if it is not one letter."""
    text = math_reference(reference)
    choice = _CHOICE.fullmatch(text)
    return choice["letter"].upper() if choice and not _SEVERAL_CHOICES.fullmatch(text) else None


def reference_problem(grader: str, reference: str) -> str | None:
    """Says why a built-in grader can never match the reference, and what to do. Returns None if it can."""
    if grader not in ("math", "multiple_choice"):
        return None
    text = math_reference(reference)
    quoted = repr(reference if len(reference) <= 40 else f"{reference[:40]}…")
    if not text:
        return f"The reference {quoted} is empty. Fill it in, or remove the row."
    if _SPREADSHEET_ERROR.fullmatch(text):
        return f"The reference {quoted} is a spreadsheet's error. Repair the cell, and save the file again."
    if grader == "multiple_choice":
        return None if choice_reference(reference) else f"The reference {quoted} {_choice_problem(text)}"
    if find_boxes(reference) is None:
        return f"The reference {quoted} has a box that is never closed. Close it, or give only the final answer."
    if len(text) > MAX_ANSWER_LENGTH and not text.isdecimal():
        return f"The reference {quoted} has over {MAX_ANSWER_LENGTH} characters. Give only the final answer."
    return None


def _choice_problem(text: str) -> str:
    if _POSITION.fullmatch(text):
        return "is a number, and options may be counted from 0 or from 1. Replace it with the option's letter."
    if _SEVERAL_CHOICES.fullmatch(text):
        return 'has several letters, but a reply chooses one. To accept any of them, give a list such as ["A", "C"].'
    return "is not an option's letter. Replace it with the letter, or use `math`, which also compares words."
