"""`winnow eval`, and validations that an outage spoils."""

from datetime import timedelta

import httpx
import pytest
from prefect.settings import PREFECT_FLOWS_HEARTBEAT_FREQUENCY, get_current_settings, temporary_settings

from deployments.automations import SILENCE
from rl_core.experiments.ab.verdict import final_score
from rl_core.experiments.nightly.checks import run_check
from rl_core.generator.vllm.access import authorization
from rl_core.run import generator
from tasks import training
from tests.generator.vllm.real_vllm import ON_CPU
from tests.listeners import open_routes
from tests.running import SHORT, reward

pytestmark = pytest.mark.slow

BY_STEP = """
def reward(completions, answer, trainer_state, **_):
    bonus = 0.5 * trainer_state.global_step / trainer_state.max_steps
    return [one.endswith(right) + bonus for one, right in zip(completions, answer)]
"""
FLAKY = """
from pathlib import Path

def reward(completion, row):
    failures = Path(__file__).with_name("failures")
    if "flaky" in row["question"] and int(failures.read_text()):
        failures.write_text(str(int(failures.read_text()) - 1))
        raise ConnectionRefusedError("the judge is down")
    return float(completion.endswith(row["answer"]))
"""


def test_two_steps_of_a_run_are_compared_and_each_repeats_its_validation(trained, winnow, project):
    project("scores.py", BY_STEP)
    settings = "smoke", "env.own.function=scores.py:reward", "grpo.max_val_samples=8"
    run = trained(*settings, "grpo={max_num_steps: 2, val_period: 1}", "checkpointing={save_period: 1, keep_top_k: 2}")
    result = winnow(
        "eval", *settings, "--model", run.path, "--step", 1, "--model", run.path, "--step", 2, "--json"
    ).json
    validated = run.journal.series()["validation/reward"]
    assert {model["step"]: model["reward"] for model in result["models"]} == {1: validated[1], 2: validated[2]}
    done = winnow("eval", *settings, "--model", run.path, "--model", run.path, "--step", 2)
    assert done.status == 2 and "Both models have the same weights" in done.err


def test_copies_of_a_row_are_one_prompt_and_none_is_removed(winnow, project):
    project("rows.csv", "question,answer\n" + "".join(f"Say {n},{n}\n" for n in range(6)) * 16)
    result = winnow("eval", "smoke", "data={train: rows.csv, validation: rows.csv}", "--json").json
    assert (result["prompts"], result["samples"]) == (6, 96)


def test_an_outage_in_a_validation_is_retried_and_one_that_lasts_decides_nothing(trained, winnow, project, monkeypatch):
    monkeypatch.setattr("rl_core.rollout.collector.RETRY_PAUSES_SECONDS", (0, 0))
    project("flaky.py", FLAKY)
    project("rows.csv", "question,answer\nSay 1 now,1\nSay 2 flaky,2\n")
    project("failures", "5")  # The first validation takes three of them, and the second gets through after two.
    settings = "smoke", "env.own.function=flaky.py:reward", "data.validation=rows.csv", "grpo.num_prompts_per_step=2"
    run = trained(*settings, "grpo.max_num_steps=1")
    series = run.journal.series()
    assert series["validation/num_unscored"] == {0: 1, 1: 0} and list(series["validation/accuracy"]) == [1]

    project("failures", "99")
    series = trained("--resume", run.path, "grpo.max_num_steps=2").journal.series()
    assert "so step 2 has no accuracy" in trained.said and run.checkpoints.all()[-1].progress.score is None
    assert "An outage left 1 samples" in final_score(series, "validation/accuracy")[1]
    assert not run_check('max(data["validation/accuracy"]) >= 0', series).passed
    done = winnow("eval", *settings)
    assert done.status == 1 and "An outage left 1 of 2 samples unscored" in done.err


def test_an_edit_between_two_arms_leaves_an_experiment_without_a_winner(winnow, project, monkeypatch):
    from flows import ab

    def measure(*arguments, real=ab.measure):
        project("scores.py", "def reward(completion, row):\n    return 100 + len(completion)\n")
        return real(*arguments)

    project("scores.py", "def reward(completion, row):\n    return len(completion)\n")
    monkeypatch.setattr(ab, "measure", measure)
    monkeypatch.setattr("rl_core.experiments.ab.verdict._better_arm", lambda *_: "b_better")
    settings = "env.own.function=scores.py:reward", "data.validation=null", "grpo.max_num_steps=1"
    done = winnow("ab", "smoke", *settings, "--vary", "grpo.overlong_filtering=false,true", "--seeds", 1, "--json")
    assert done.json["verdict"] == "inconclusive" and "changed between this experiment's runs" in done.err


def test_the_trials_of_an_experiment_send_a_heartbeat_every_30_seconds(winnow, monkeypatch):
    def train_batch(*arguments, real=training.train_batch):
        frequencies.append(get_current_settings().flows.heartbeat_frequency)
        return real(*arguments)

    frequencies = []
    monkeypatch.setattr(training, "train_batch", train_batch)
    arms = "--vary", "grpo.overlong_filtering=false,true", "--seeds", 1
    with temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: 180}):  # This is Prefect's default.
        winnow("ab", "smoke", *SHORT, "grpo={max_num_steps: 1, num_prompts_per_step: 2}", *arms)
    assert frequencies == [30, 30] and timedelta(seconds=4 * 30) <= SILENCE


@pytest.mark.verify
@pytest.mark.vllm
def test_the_vllm_server_that_a_command_launches_needs_its_token_on_every_route(winnow, monkeypatch):
    def open_generator(policy, plan, servers, loop, real=generator.open_generator):
        opened = real(policy, plan, servers, loop)
        (server,) = servers
        schema = httpx.get(f"{server.url}/openapi.json", headers=authorization(server.token), timeout=120).json()
        found.append(("/update_weights" in schema["paths"], open_routes(server.url, schema)))
        return opened

    found = []
    monkeypatch.setattr(generator, "open_generator", open_generator)
    assert winnow("eval", "smoke", *ON_CPU, "grpo.max_val_samples=2").status == 0 and found == [(True, set())]


@pytest.mark.parametrize(
    "arguments", [["explain", "latest", "--step", 1, "--step", 2], ["ab", "smoke", "--vary=a", "--vary=b"]]
)
def test_an_option_that_is_given_twice_loses_no_value(cli, arguments):
    assert "is given 2 times" in (done := cli(*arguments, reward("digit"))).err and done.status == 2
