"""The `code` reward: 1 if the reply's last Python block passes every test. docs/rewards.md has the rules.

`block` finds the program, `suites` reads the tests, `assertions` takes their `expectations` out and reads their
`names`, `harness` runs the program inside the sandbox, and `verdict` compares its results outside.
"""

from collections.abc import Mapping
from typing import Any

from rl_core.envs.grading.code.block import last_python_block
from rl_core.envs.grading.code.suites import read_suite
from rl_core.envs.grading.code.verdict import judge


def reward(completion: str, row: Mapping[str, Any]) -> dict[str, Any]:
    (reference,) = row["expected_answer"]
    program = last_python_block(completion)
    verdict = "no code" if program is None else judge(program, read_suite(reference))
    return {"reward": float(verdict == "passed"), "verdict": verdict}
