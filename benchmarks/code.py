"""How many short programs a second the `code` grader runs in its sandbox, on one core."""

import json
import os
import time
from typing import Any

from rl_core.envs.grading.code import reward
from rl_core.envs.workers.sandbox.run import require_sandbox

_PROGRAMS = 60
_PAIRS = [(1, 2), (10, -4), (123, 877)]
_FUNCTION = "def add(a, b):\n    return a + b + {error}"
# For each form, a program and its three tests.
_FORMS: dict[str, tuple[str, Any]] = {
    "streams": (
        "print(sum(map(int, input().split())) + {error})",
        {"inputs": [f"{a} {b}\n" for a, b in _PAIRS], "outputs": [f"{a + b}\n" for a, b in _PAIRS]},
    ),
    "calls": (_FUNCTION, {"fn_name": "add", "inputs": _PAIRS, "outputs": [a + b for a, b in _PAIRS]}),
    "assertions": (_FUNCTION, [f"assert add({a}, {b}) == {a + b}" for a, b in _PAIRS]),
}


def code() -> dict[str, float]:
    """Returns programs a second of wall time for each form of tests. Half of the programs are right."""
    require_sandbox()
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # The sandboxes inherit it.
    try:
        return {form: _rate(program, json.dumps(tests)) for form, (program, tests) in _FORMS.items()}
    finally:
        os.sched_setaffinity(0, cores)


def _rate(program: str, tests: str) -> float:
    errors = [index % 2 for index in range(_PROGRAMS)]
    began = time.perf_counter()
    results = [
        reward(f"```python\n{program.format(error=error)}\n```", {"expected_answer": [tests]}) for error in errors
    ]
    seconds = time.perf_counter() - began
    assert [result["verdict"] for result in results] == [("passed", "wrong answer")[error] for error in errors]
    return _PROGRAMS / seconds
