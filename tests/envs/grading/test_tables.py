"""Runs the tables of cases.md."""

import json
import re
import subprocess
import sys

import pytest

from rl_core.envs.grading import dapo_math, math
from rl_core.envs.grading.references import choice_reference, math_reference, reference_problem
from tests.envs.grading.tables import GRADERS, PAGE, examples, rows_under
from tests.running import ROOT


@pytest.mark.parametrize(("grader", "reference", "reply", "reward"), list(examples()))
def test_a_reply_gets_the_reward_in_the_table(grader, reference, reply, reward):
    expected = json.loads(reference) if reference.startswith('["') else reference
    assert GRADERS[grader].reward(reply, {"expected_answer": expected}) == int(reward)


def test_the_manuals_examples_are_among_the_cases():
    shown = rows_under("| Grader | Reference | Reply | Reward |", (ROOT / "docs/rewards.md").read_text())
    assert len(shown) >= 12 and set(map(tuple, shown)) <= set(examples())


def test_every_example_on_the_page_is_run():
    assert len(list(examples())) == len(re.findall(r"\| [01] \|$", PAGE, re.MULTILINE)) > 0


@pytest.mark.parametrize(("grader", "reference", "why"), rows_under("| Grader | Reference | Why |", PAGE))
def test_a_reference_that_can_never_match_is_explained(grader, reference, why):
    assert why in reference_problem(grader, reference)


@pytest.mark.parametrize(("reference", "answer"), rows_under("| Reference | Is read as |", PAGE))
def test_a_reference_that_is_written_as_a_reply_stands_for_its_answer(reference, answer):
    assert (math_reference(reference), reference_problem("math", reference)) == (answer, None)
    assert math.reward(f"\\boxed{{{answer}}}", {"expected_answer": reference}) == 1
    assert math.reward("\\boxed{8}", {"expected_answer": reference}) == 0


@pytest.mark.parametrize(
    "reference", ["<think>A?</think>B", "A is too small.\nThe answer is (B).", "B) The answer is unknown"]
)
def test_a_choice_that_is_written_as_a_reply_stands_for_its_letter(reference):
    assert choice_reference(reference) == "B"


def test_a_reference_that_can_match_has_no_problem_and_matches_itself():
    for grader, reference, _, reward in examples():
        if reward == "1" and not reference.startswith('["'):
            assert reference_problem(grader, reference) is None
            boxed = f"Answer: \\boxed{{{reference}}}"
            assert GRADERS[grader].reward(boxed, {"expected_answer": reference}) == 1, reference


def test_the_references_of_a_users_own_reward_are_not_judged():
    assert reference_problem("own", "") is None


def test_checking_references_loads_no_mathematics_library():
    code = "import sys, rl_core.envs.grading.references; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"sympy", "math_verify", "mpmath"} & set(loaded)


@pytest.mark.parametrize(("characters", "reward"), [(289, 1), (300, 0)])
def test_dapo_reads_only_the_end_of_a_reply(characters, reward):
    assert dapo_math.reward("Answer: 34\n" + "x" * characters, {"expected_answer": "34"}) == reward
