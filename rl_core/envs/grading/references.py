"""Reads the references of the built-in graders. `winnow check` uses it too, so it imports nothing heavy."""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from rl_core.envs.grading.claims import Claim, answer_parts, find_boxes, listed_with, words_in
from rl_core.envs.grading.find_math import STATEMENT
from rl_core.envs.grading.mentions import has_value
from rl_core.envs.grading.reply import answering_part
from rl_core.envs.grading.spelling import MAX_ANSWER_LENGTH, normalise

# B, b, (B), [B], B., "Option B", or the letter with its option's text: "B) Paris".
_CHOICE = re.compile(
    r"(?:(?i:option|choice|answer):? )?[(\[]?(?P<letter>[A-Za-z])(?:[)\].:]*|[)\].:] (?!(?:or|and) ).*)"
)
_SEVERAL_CHOICES = re.compile(r"\(?[A-Z]\)?(?:(?:,? (?:or|and) |[,;/] ?| )\(?[A-Z]\)?)+")
_POSITION = re.compile(r"\d+(?:\.0*)?")
# What a spreadsheet saves in place of a value that it could not work out or show.
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL)!|NAME\?|#+)")
# GSM8K's "#### 18" where more lines follow it. A heading has words.
_MARKED_LINE = re.compile(r"^####[ \t]*(?=[-$\d][^A-Za-z\n]{0,80}$)", re.MULTILINE)
# What a statement announces: a displayed formula, or the rest of its sentence.
_ANNOUNCED = re.compile(
    r"""\$\$[^$]+\$\$ | \\\[(?s:.+?)\\\] | \$?\\begin(?s:.+)\\end\{\w+\}
      | .+? (?: (?<!\b[ap]\.m)(?<![.\\])(?<!\\right)\.(?=\s|$) | 。 | (?=,?[ ](?:because|since)\b) | $ )""",
    re.VERBOSE | re.MULTILINE,
)
_NUMBERED_LIST = re.compile(r"1[.)] .*\s2[.)] ", re.DOTALL)
_ITEM_NUMBER = re.compile(r"(?:^|(?<=\s))\d[.)] ")
# Begins a part of an answer, unlike the minus of "- 5".
_BULLET = re.compile(r"^(?:[*•]|-(?= [$A-Za-z])|\([a-h]\)(?= [-$\d\\])) ")
_MAX_STATEMENTS = 20
_LATEX_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm)\{[^{}]*\}")
_VERB = re.compile(r"\b(?:is|are|was|were|ha[sd]|have|gets?|equals?|gives?|makes?|needs?|costs?|takes?|will)\b")
_WHOLE_SENTENCE = re.compile(r"[A-Z][a-z]*[ ,].*[.!]", re.DOTALL)
_NEXT_SENTENCE = re.compile(r"(?:[.!?] +|\n\s*)[A-Z][a-z]+[ ,]")
# Two lines that each calculate: "4 + 5 = 9".
_CALCULATIONS = re.compile(r"(?:^[^\n=A-Za-z\\]*\d ?[-+*/×] ?\$?\d[^\n=A-Za-z\\]*=[^\n]*\n?){2}", re.MULTILINE)
# Shows that the parts of an answer have no order: "one root is 2 and the other is 3".
_ANY_ORDER = re.compile(r"\b(?:other|another|or)\b")
# What is left of \frac, \boxed or \times once JSON has read the backslash as an escape.
_SWALLOWED_COMMAND = re.compile(r"[\a\b\f\v][a-z]|\t(?:imes|ext\{|heta)|\r(?:ight|angle)|\A(?:rac|ext)\{")


def accepted_answers(row: Mapping[str, Any]) -> list[str]:
    expected = row["expected_answer"]
    return [expected] if isinstance(expected, str) else list(expected)


def math_reference(reference: str) -> str:
    """Returns the reference normalised. One that is written as a reply stands for the answer that it marks."""
    return normalise(_marked_answer(reference))


def choice_reference(reference: str) -> str | None:
    """Returns the reference's letter in upper case, or None if it is not one letter."""
    text = normalise(reference)  # An option's own text may say "the answer is".
    if "\\" in reference or "<" in reference or not _CHOICE.fullmatch(text):
        text = math_reference(reference)
    choice = _CHOICE.fullmatch(text)
    return choice["letter"].upper() if choice and not _SEVERAL_CHOICES.fullmatch(text) else None


def reference_problem(grader: str, reference: str) -> str | None:
    """Says why a built-in grader can never match the reference, and what to do. Returns None if it can."""
    if grader == "code":
        from rl_core.envs.grading.code.suites import suite_problem  # Its package loads the sandbox.

        return suite_problem(reference)
    if grader not in ("math", "multiple_choice") or (grader == "math" and reference.isdecimal()):
        return None
    text = math_reference(reference)
    quoted = repr(reference if len(reference) <= 40 else f"{reference[:40]}…")
    if reference.strip() and not answering_part(reference):
        return f"The reference {quoted} has no answer after its thought or in closed tags. Give only the final answer."
    if not text:
        return f"The reference {quoted} is empty. Fill it in, or remove the row."
    if _SPREADSHEET_ERROR.fullmatch(text):
        return f"The reference {quoted} is a spreadsheet's error. Repair the cell, and save the file again."
    if grader == "multiple_choice":
        return None if choice_reference(reference) else f"The reference {quoted} {_choice_problem(text)}"
    if _SWALLOWED_COMMAND.search(_marked_answer(reference)):
        return f"The reference {quoted} has lost a backslash. In JSON, write each one twice."
    if find_boxes(answering_part(reference)) is None:
        return f"The reference {quoted} has a box that is never closed. Close it, or give only the final answer."
    if len(text) > MAX_ANSWER_LENGTH and not text.isdecimal():
        return f"The reference {quoted} has over {MAX_ANSWER_LENGTH} characters. Give only the final answer."
    if not find_boxes(reference) and _is_prose(_marked_answer(reference)):
        return f"The reference {quoted} is prose that marks no answer. Give only the final answer, or put it in a box."
    return None


def _marked_answer(reference: str) -> str:
    """Returns what a reference boxes or states as its answer, and otherwise all of it but its thoughts and tags."""
    if reference.isalnum():
        return reference
    text = answering_part(reference).removesuffix("</answer>")
    if boxes := find_boxes(text):
        return _boxed_answer(text, boxes)
    return _stated_answer(text) or text


def _boxed_answer(text: str, boxes: list[Claim]) -> str:
    """Returns the last box and those listed with it. Parts that only their order tells apart become a tuple."""
    parts = answer_parts(text, boxes)
    if not parts:
        return ", ".join(listed_with(text, boxes, boxes[-1]))
    listed = ", ".join(parts)
    has_any_order = _ANY_ORDER.search(text, boxes[-len(parts)].end, boxes[-1].start)
    are_named = all("=" in part for part in parts)
    return listed if has_any_order or are_named else f"({listed})"


def _stated_answer(text: str) -> str | None:
    """Returns what the last "the answer is" or `####` announces. One that announces a value comes first."""
    starts = sorted(statement.end() for pattern in (STATEMENT, _MARKED_LINE) for statement in pattern.finditer(text))
    found = [_announced(text[start : start + 2 * MAX_ANSWER_LENGTH]) for start in starts[-_MAX_STATEMENTS:]]
    phrases = [phrase for phrase in found if phrase.strip("#")]
    values = [phrase for phrase in phrases if has_value(phrase)]
    return (values or phrases)[-1] if phrases else None


def _announced(text: str) -> str:
    """Returns the answer with which a text begins. Lines of bare values that follow it are its other parts."""
    if _NUMBERED_LIST.match(text):
        text = _ITEM_NUMBER.sub("\n", text).lstrip()
    phrase = _ANNOUNCED.match(text)
    if not phrase:
        return ""
    parts = [phrase[0].removesuffix("。")]
    rest, *lines = text[phrase.end() :].split("\n")
    if not rest.strip():
        parts += takewhile(_is_bare_value, filter(str.strip, lines))
    return ", ".join(_BULLET.sub("", part).rstrip(",. ") for part in parts) if len(parts) > 1 else parts[0]


def _is_bare_value(line: str) -> bool:
    return has_value(line) and not words_in(_LATEX_TEXT.sub(" ", line)) and "#" not in line


def _is_prose(answer: str) -> bool:
    """Says whether a value is buried in a sentence or in working, which no reply would repeat word for word."""
    if not has_value(answer):
        return False
    text = _LATEX_TEXT.sub(" ", answer)
    is_sentence = _WHOLE_SENTENCE.fullmatch(text) and _VERB.search(text)
    is_working = _NEXT_SENTENCE.search(text) and len(words_in(text)) > 2 and ("=" in text or _VERB.search(text))
    return bool(is_sentence or is_working or _CALCULATIONS.search(text))


def _choice_problem(text: str) -> str:
    if _POSITION.fullmatch(text):
        return "is a number, and options may be counted from 0 or from 1. Replace it with the option's letter."
    if _SEVERAL_CHOICES.fullmatch(text):
        return 'has several letters, but a reply chooses one. To accept any of them, give a list such as ["A", "C"].'
    return "is not an option's letter. Replace it with the letter, or use `math`, which also compares words."
