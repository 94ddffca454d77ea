"""Runs the commands of examples/README.md through their flows, with fewer steps."""

import re
import shlex

import pytest

from tests.running import ROOT, rows

COMMANDS = re.findall(r"`winnow (\w+) (\S+)(.*?)`", (ROOT / "examples/README.md").read_text())
BRIEF = ["grpo={max_num_steps: 1, num_prompts_per_step: 2, num_generations_per_prompt: 4}"]
pytestmark = pytest.mark.slow


def cases(command):
    for name, file, overrides in COMMANDS:
        if name == command:
            marks = [pytest.mark.sandbox] if "/code/" in file else []
            yield pytest.param(str(ROOT / file), shlex.split(overrides), id=file, marks=marks)


@pytest.mark.parametrize(("recipe", "overrides"), list(cases("train")))
def test_an_example_trains_and_scores_every_sample(train, recipe, overrides):
    brief = [f"stages.grpo.{change}" for change in BRIEF] if "sft-then-grpo" in recipe else BRIEF
    samples = rows(train(*overrides, *brief, recipe=recipe))
    assert len(samples) == 8 and not any(row["failure"] or row["reward_error"] for row in samples)


@pytest.mark.parametrize(("suite", "overrides"), list(cases("nightly")))
def test_the_example_suite_passes(prefect_server, suite, overrides):
    from flows.nightly import nightly

    result = nightly(suite, overrides)
    assert result.passed and len(result.checks) >= 5
