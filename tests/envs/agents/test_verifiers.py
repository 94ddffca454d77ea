"""Against the real verifiers library, in the environment that `make verify` sets up."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from rl_core import BadInput
from tests.builders import recipe
from tests.rollout.scripted import call, stage
from tests.running import ROOT, rows

pytestmark = pytest.mark.verify

PYTHON = ROOT / ".cache/verifiers/bin/python"


def secrets(folder, **changes):
    tasks = str(folder / "tasks.jsonl")
    settings = {"python": str(PYTHON), "taskset": "tool_tasks", "tasks_file": tasks, "max_tasks": 2}
    settings |= {"folder": str(Path(__file__).parent), **changes}
    shape = "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 2, max_num_steps: 1}"
    return recipe(f"env.own.verifiers={json.dumps(settings)}", f"data.train={tasks}", shape)


def test_the_example_learns(train, tmp_path):
    tasks = tmp_path / "tasks.jsonl"
    elsewhere = f"env.digits.verifiers.tasks_file={tasks}", f"data.train.data_path={tasks}"
    run = train(*elsewhere, recipe=str(ROOT / "examples/agents/verifiers.yaml"))
    series = run.journal.series()
    rewards = list(series["train/reward"].values())
    print(np.round(rewards, 2), max(series["train/token_mult_prob_error"].values()))
    assert {row["failure"] for row in rows(run)} == {None}
    assert max(series["train/token_mult_prob_error"].values()) < 1.001
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2


def test_tools_weights_and_metrics_arrive_and_a_failed_episode_has_no_reward(tmp_path):
    with stage(secrets(tmp_path)) as scene:
        for sample in scene.play(lambda text, request: "7" if "The secret is 7." in text else call("look")):
            assert (sample.reward, sample.reward_parts) == (2.5, {"correct": 2.0, "polite": 0.5})
            assert (sample.correct, sample.reward_info, sample.context_starts) == (True, {"turns": 2}, (0,))
            scene.assert_tokens_are_as_sampled(sample)
        for sample in scene.play(lambda *_: "break"):
            assert math.isnan(sample.reward) and "the grader cannot read this" in sample.failure
        for sample in scene.play(lambda *_: call("look"), context=700):
            assert (sample.truncated, sample.failure, sample.reward) == (True, None, 0.5)


def test_the_turns_of_a_role_that_is_not_trained_are_left_out(tmp_path):
    with stage(secrets(tmp_path, config={"id": "user-sim", "user": {"max_turns": 2}})) as scene:
        for sample in scene.play(lambda text, request: "Tell me" if "role-playing" in text else "7"):
            assert (sample.reward, set(scene.generated(sample))) == (2.5, {"7<|end|>"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {"agent": {"runtime": {"type": "prime"}}}}, r"config\.agent\.runtime is a hosted service"),
        ({"config": {"taskset": {"task": {"judges": [{"id": "reference"}]}}}}, "base_url is a hosted service"),
        ({"config": {"agent": {"harness": {"id": "bash"}}}}, "runs the model's code"),
        ({"max_tasks": None}, "infinite"),
        ({"taskset": "absent"}, "'absent' not found"),
        ({"python": sys.executable}, "No module named 'verifiers'"),
    ],
)
def test_what_is_hosted_unprotected_or_missing_is_refused_before_any_episode(tmp_path, changes, cause):
    with pytest.raises(BadInput, match=cause):
        stage(secrets(tmp_path, **changes)).__enter__()


def test_a_file_of_other_data_is_not_replaced_by_the_tasks(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Mine"}\n')
    with pytest.raises(BadInput, match="holds other data"):
        stage(secrets(tmp_path)).__enter__()
