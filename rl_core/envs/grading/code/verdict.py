"""Runs a program's tests in the sandbox, and compares the results outside it."""

import marshal
import math
import re
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

from rl_core.envs.grading.code.assertions import Assertions
from rl_core.envs.grading.code.suites import Suite, load_json
from rl_core.envs.workers.sandbox.limits import MIB
from rl_core.envs.workers.sandbox.run import run_sandboxed

_TOLERANCE = 1e-6
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WAITING_SECONDS = 15
"""A test may take this much longer than its CPU time, so that a busy machine does not change a reward."""
_STARTING_SECONDS = 5
_OUTPUT_MIB = 64
_UNREADABLE = (ValueError, TypeError, LookupError, RecursionError, ArithmeticError)


def judge(program: str, suite: Suite) -> str:
    """Returns `passed`, or else why the first test that the program fails has failed."""
    wall_seconds = suite.seconds + _WAITING_SECONDS
    job: dict[str, Any] = {"program": program, "form": suite.form, "inputs": suite.inputs, "function": suite.function}
    job["under_test"] = suite.assertions.under_test if suite.assertions else []
    packed = marshal.dumps(job | {"seconds": suite.seconds, "wall_seconds": wall_seconds})
    count = len(suite.inputs)
    run = run_sandboxed(
        _harness(),
        files={"job": packed},
        cpu_seconds=count * suite.seconds + _STARTING_SECONDS,
        wall_seconds=count * wall_seconds + _STARTING_SECONDS,
        output_mib=_OUTPUT_MIB,
        disk_mib=2 * _OUTPUT_MIB + len(packed) // MIB,
    )
    if run.exceeded:
        return f"{run.exceeded} limit"
    lines = run.stdout.splitlines()
    try:
        for index in range(count):
            report = load_json(lines[index])
            if "result" not in report:
                return "time limit" if report["failure"] == "time limit" else "error"
            if not _passes(report["result"], suite, index):
                return "wrong answer"
    except _UNREADABLE:  # The program has ended early, or has damaged its results.
        return "error"
    return "passed"


@cache
def _harness() -> str:
    return Path(__file__).with_name("harness.py").read_text()


def _passes(result: Any, suite: Suite, index: int) -> bool:
    if suite.assertions:
        return _all_hold(load_json(result), suite.assertions)
    if suite.form == "streams":
        return same_output(str(result), suite.outputs[index][0])
    value = _from_data(load_json(result))
    return any(_same_json(value, expected) for expected in suite.outputs[index])


def _all_hold(reports: Any, assertions: Assertions) -> bool:
    if not reports or not assertions.required <= {number for number, _ in reports}:
        return False
    return all(assertions.expected[number].holds(_from_data(value)) for number, value in reports)


def same_output(printed: str, expected: str) -> bool:
    """Compares line by line and word by word. Blank lines do not count."""
    ours, theirs = ([line.split() for line in text.split("\n") if line.strip()] for text in (printed, expected))
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    return all(all(map(_same_word, *lines)) for lines in zip(ours, theirs, strict=True))


def _same_word(printed: str, expected: str) -> bool:
    """Only a number that is expected with a decimal point may be spelt in another way."""
    if printed == expected:
        return True
    are_numbers = "." in expected and _NUMBER.fullmatch(expected) and _NUMBER.fullmatch(printed)
    return bool(are_numbers) and _is_close(float(printed), float(expected))


def _same_json(value: Any, expected: Any) -> bool:
    """Compares a result with one that was stored as JSON, which has no tuples, and only texts as keys."""
    if isinstance(expected, list):
        is_sequence = isinstance(value, list | tuple) and len(value) == len(expected)
        return is_sequence and all(map(_same_json, value, expected))
    if isinstance(expected, dict):
        items = {str(key): item for key, item in value.items()} if isinstance(value, dict) else None
        if items is None or items.keys() != expected.keys():
            return False
        return all(_same_json(items[key], item) for key, item in expected.items())
    if isinstance(expected, float) and isinstance(value, int | float | Fraction):
        return _is_close(float(value), expected)
    return bool(value == expected)


def _is_close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _from_data(data: Any) -> Any:
    """Rebuilds a value that the harness wrote. It is of built-in types, so none of the program's code runs here."""
    if isinstance(data, list):
        return list(map(_from_data, data))
    if not isinstance(data, dict):
        return data
    ((kind, parts),) = data.items()
    builders: dict[str, Any] = {
        "dict": dict,
        "tuple": tuple,
        "set": frozenset,
        "bytes": bytes,
        "complex": lambda pair: complex(*pair),
        "ratio": lambda pair: Fraction(*map(int, pair)),
        "other": lambda _: object(),
    }
    return builders[kind]([_from_data(part) for part in parts])
