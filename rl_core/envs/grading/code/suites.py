"""Reads a reference of tests, in the forms in which public data sets write them."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal

from rl_core.data.cells import unpack
from rl_core.envs.grading.code.assertions import Assertions, split_assertions
from rl_core.errors import BadInput

_DEFAULT_SECONDS = 5.0
_SECONDS = re.compile(r"(\d+(?:\.\d+)?) ?(?:s|seconds?)?")
_HOLDERS = ("tests", "test_cases", "assert_case", "test_list", "test")
_FORMS = "Give {inputs, outputs}, {fn_name, inputs, outputs}, or Python that has assertions."


@dataclass(frozen=True)
class Suite:
    form: Literal["streams", "calls", "assertions"]
    inputs: list[Any]
    """For each test, its standard input, its arguments, or the source of its assertions."""
    seconds: float
    """The CPU time that each test may take."""
    outputs: list[list[Any]] = field(default_factory=list)
    """For each test on streams or calls, the results that pass it."""
    function: str | None = None
    assertions: Assertions | None = None


@lru_cache(maxsize=8)
def read_suite(reference: str) -> Suite:
    """Raises `BadInput` if no program could be graded by the reference, or if every program would pass it."""
    tests = _decoded(reference)
    settings: dict[str, Any] = {}
    while isinstance(tests, Mapping):
        settings |= {name: value for name, value in tests.items() if value not in (None, "", [])}
        holder = next((name for name in _HOLDERS if tests.get(name)), None)
        if holder is None:
            break
        tests = _decoded(tests[holder])
    seconds = _seconds(settings.get("time_limit", _DEFAULT_SECONDS))
    if str(settings.get("language", "python")).lower() not in ("python", "python3"):
        raise BadInput(f"The tests are for {settings['language']}, and `code` runs only Python.")

    if isinstance(tests, str) or _is_list_of(tests, str):
        assertions = split_assertions(_lines([settings.get("setup", ""), tests]), _name(settings.get("entry_point")))
        return Suite("assertions", [assertions.source], seconds, assertions=assertions)
    inputs, outputs = _inputs_and_outputs(tests)
    cases = tests if isinstance(tests, list) else [{}]
    function = _name(settings.get("fn_name") or cases[0].get("fn_name"))
    if function:
        return _calls(function.removeprefix("Solution()."), inputs, outputs, seconds)
    says_calls = any(str(case.get("testtype") or case.get("type")).startswith("function") for case in cases)
    if says_calls or any(isinstance(each, list) and each and not _is_list_of(each, str) for each in inputs):
        raise BadInput("The tests call a function, and do not name it. Add `fn_name`.")
    return Suite("streams", list(map(_lines, inputs)), seconds, [[_lines(output)] for output in outputs])


def suite_problem(reference: str) -> str | None:
    try:
        read_suite(reference)
    except BadInput as error:
        return str(error)
    return None


def load_json(text: str) -> Any:
    """Unlike `json.loads`, it reads integers of any length."""
    return json.loads(text, strict=False, parse_int=lambda digits: int(Decimal(digits)))


def _decoded(value: Any) -> Any:
    """Returns what a text spells in JSON, even if it was encoded twice, or as pandas saves it."""
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = load_json(value)
    return unpack(value)


def _inputs_and_outputs(tests: Any) -> tuple[list[Any], list[Any]]:
    inputs = None
    outputs = None
    if isinstance(tests, Mapping):
        inputs = _decoded(tests.get("inputs", tests.get("input")))
        outputs = _decoded(tests.get("outputs", tests.get("output")))
    elif _is_list_of(tests, Mapping) and all("input" in case and "output" in case for case in tests):
        inputs = [case["input"] for case in tests]
        outputs = [case["output"] for case in tests]
    if not (isinstance(inputs, list) and isinstance(outputs, list) and (inputs or outputs)):
        raise BadInput(f"The reference {tests!r:.60} has no tests. {_FORMS}")
    if len(inputs) != len(outputs):
        raise BadInput(f"The tests have {len(inputs)} inputs and {len(outputs)} outputs.")
    return inputs, outputs


def _calls(function: str, inputs: list[Any], outputs: list[Any], seconds: float) -> Suite:
    """An input is a list of arguments, or a text with a line of JSON for each. Its output is then JSON too."""
    arguments = []
    accepted = []
    may_be_wrapped = all(isinstance(each, list) and len(each) == 1 for each in outputs)  # as in APPS and TACO
    for given, expected in zip(inputs, outputs, strict=True):
        if isinstance(given, list):
            arguments.append(given)
            accepted.append([expected, *expected] if may_be_wrapped else [expected])
            continue
        try:
            arguments.append([load_json(line) for line in given.splitlines() if line.strip()])
            accepted.append([load_json(expected) if isinstance(expected, str) else expected])
        except (AttributeError, ValueError):
            raise BadInput(
                f"The test {given!r:.40} → {expected!r:.40} of {function} should give a list of arguments, or else "
                "a line of JSON for each argument and JSON for the result."
            ) from None
    return Suite("calls", arguments, seconds, accepted, function)


def _lines(value: Any) -> str:
    """Returns a text that may be stored as a list of its lines."""
    if isinstance(value, list):
        return "\n".join(map(_lines, value))
    if value is None or isinstance(value, Mapping):
        raise BadInput(f"A test's input or output should be text, not {value!r:.40}. For calls, add `fn_name`.")
    return str(value).replace("\r\n", "\n")


def _name(value: Any) -> str | None:
    """Returns a function's name. An entry point may also be a method, as in `Solution().add`."""
    name = str(value or "").strip()
    if name and not name.removeprefix("Solution().").isidentifier():
        raise BadInput(f"The tests call {value!r:.40}, which is not the name of a function.")
    return name or None


def _seconds(value: Any) -> float:
    found = _SECONDS.fullmatch(str(value).strip())
    if not found or not 0 < float(found[1]) < math.inf:
        raise BadInput(f"The tests' time_limit should be a number of seconds, not {value!r:.40}.")
    return float(found[1])


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
