"""Reads a row's reference: one answer, or a list of accepted answers."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rl_core.data.cells import as_text, unpack
from rl_core.data.names import first_column, lookup
from rl_core.errors import BadInput

# Where a row has several, the first wins.
ANSWER_COLUMNS = ("expected_answer", "answer", "ground_truth", "output", "target", "label", "solution")
TEST_COLUMNS = ("tests", "test_cases", "input_output", "verification_info", "test_list", "test")
"""For the `code` grader these come first, because an `answer` or a `solution` beside them is a program."""
_BESIDE_TESTS = {
    "entry_point": ["entry_point"],
    "fn_name": ["fn_name", "func_name"],
    "setup": ["test_setup_code", "test_imports"],
}
_ANSWER_FIELDS = (*ANSWER_COLUMNS, "value", "text")
# A worked solution may end in "#### 42", as in GSM8K.
_FINAL_ANSWER = re.compile(r"(?:\A|\s)####[ \t]*(\S[^\n]*)\Z")
_MARKED_ANSWER = re.compile(r"\\boxed\{[^}]+\}|</answer>")
_BEFORE_ANSWER = re.compile(r"(\A|\bis|[=:])[\s$*(]*\Z")
_AFTER_ANSWER = " \n.!$*)"
# What is left of \frac, \boxed, \times or \neq once JSON has read the backslash as an escape.
_SWALLOWED_COMMAND = re.compile(r"[\a\b\f\v]|[\t\r][a-z]|\A\n[a-z]")


def accepted_answers(value: Any) -> list[str]:
    """Returns the answers that a reference accepts. A blank reference has one, which is ""."""
    if isinstance(value, list) and len(value) == 1:
        return [final_answer(value[0])]
    is_list_of_answers = isinstance(value, list) and not any(isinstance(item, list | Mapping) for item in value)
    if not is_list_of_answers or not value:
        return [final_answer(value)]
    answers = [answer for answer in map(final_answer, value) if answer]
    return list(dict.fromkeys(answers)) or [""]


def final_answer(value: Any) -> str:
    """Returns an answer as text. Of a worked solution, it keeps only what follows `####`."""
    text = as_text(value).strip()
    if marked := _FINAL_ANSWER.search(text):
        return marked[1].strip()
    return text


def is_finished_reply(text: str, answers: list[str]) -> bool:
    """Tells whether a reply marks an answer as final, or ends by stating an accepted one."""
    if _MARKED_ANSWER.search(text) or _FINAL_ANSWER.search(text.strip()):
        return True
    ending = text.rstrip(_AFTER_ANSWER)
    for answer in answers:
        stated = answer.rstrip(_AFTER_ANSWER)
        if stated and ending.endswith(stated) and _BEFORE_ANSWER.search(ending.removesuffix(stated)[-20:]):
            return True
    return False


def grader_reference(value: Any, column: str) -> Any:
    """Returns a reference for a built-in grader. It unpacks a list that was saved as text, and refuses a struct."""
    if isinstance(value, str):
        value = _unpack_reference(value)
    if isinstance(value, Mapping):
        keys = sorted(_dotted_keys(value, column), key=lambda key: key.rpartition(".")[2] not in _ANSWER_FIELDS)
        advice = f", as in output_key: {keys[0]}" if keys else ""
        raise BadInput(
            f"the reference in {column} has the fields {', '.join(value) or '(none)'}, and a built-in grader needs "
            f"one answer or a list of them. Name the field that holds it{advice}."
        )
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        raise BadInput(
            f"the reference in {column} is a list of objects, and a built-in grader needs one answer or a list of "
            "them. Set output_key to a column that holds only the answers."
        )
    return value


def tests_reference(row: Mapping[str, Any], column: str) -> str:
    """Returns a row's tests as one text, with what HumanEval, MBPP and LiveCodeBench keep in other columns."""
    tests = lookup(row, column)
    if not as_text(tests).strip():
        return ""
    metadata = unpack(row.get("metadata"))
    cells = {**metadata, **row} if isinstance(metadata, Mapping) else row
    found = {key: first_column(cells, names) for key, names in _BESIDE_TESTS.items()}
    beside = {key: unpack(lookup(cells, name)) for key, name in found.items() if name}
    beside = {key: value for key, value in beside.items() if as_text(value).strip()}
    if isinstance(tests, str) and not beside:
        return tests
    return json.dumps(beside | {"tests": tests} if beside else tests, default=str)


def _unpack_reference(text: str) -> Any:
    """Returns the struct or the list of texts that a reference spells. `[1, 2]` stays text: it may be an interval."""
    value = unpack(text) if '"' in text or "'" in text else text
    if isinstance(value, list):
        if not any(isinstance(item, str | Mapping) for item in value):
            return text
        if any(isinstance(item, str) and _SWALLOWED_COMMAND.search(item) for item in value):
            raise BadInput(f"the list of answers {text:.60} has a single backslash. Inside a list, write it twice.")
    return value


def _dotted_keys(struct: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in struct.items():
        if isinstance(value, Mapping):
            yield from _dotted_keys(value, f"{prefix}.{name}")
        elif value is not None:
            yield f"{prefix}.{name}"
