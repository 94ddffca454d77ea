"""Real signals, sent to this process from inside each stage of the third step."""

import asyncio
import os
import signal
import time

import psutil
import pytest

from flows import grpo as flow
from rl_core import BadInput, RunFailed
from rl_core.config.loading import load_recipe
from rl_core.errors import GeneratorLost
from rl_core.rollout.collector import Collector
from rl_core.run.engines import Engines
from tasks.runtime.interruption import RunInterrupted
from tests.deployments.test_preemption import terminate_all
from tests.running import (
    SHORT,
    UNRELIABLE,
    WINNOW,
    alive,
    ledger_text,
    logged,
    mlflow_of,
    named_run,
    reward,
    until,
    weights,
)

pytestmark = pytest.mark.slow

SETTINGS = "grpo={num_prompts_per_step: 2, max_num_steps: 4, skip_settled_prompts: true}"
STAGES = ["draw_samples", "finish_passes", "write_ledger", "train_policy", "sync_weights", "log_step"]


@pytest.fixture(scope="module")
def unbroken(train):
    return train(SETTINGS)


def before_call(patch, owner, name, number, fault):
    real, calls = getattr(owner, name), []

    def wrapped(*arguments, **options):
        calls.append(1)
        if len(calls) == number:
            fault()
        return real(*arguments, **options)

    patch.setattr(owner, name, wrapped)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def saved_steps(run):
    return [checkpoint.progress.step for checkpoint in run.checkpoints.all()]


def assert_resumes_as_unbroken(train, run, unbroken):
    link = run.mlflow.run_id
    train(resume=run)
    assert weights(run) == weights(unbroken) and ledger_text(run) == ledger_text(unbroken)
    assert run.mlflow.run_id == link and logged(run, "train/loss") == logged(unbroken, "train/loss")


@pytest.mark.parametrize("stage", STAGES)
def test_sigterm_in_a_stage_saves_the_last_finished_step(train, unbroken, monkeypatch, stage):
    with monkeypatch.context() as patch, pytest.raises(RunInterrupted):
        before_call(patch, flow, stage, 3, terminate)
        train(SETTINGS, f"logger.mlflow.run_name=term-{stage}")
    run = named_run(f"term-{stage}")
    assert run.status == "interrupted" and saved_steps(run) == [run.journal.history()[-1]["step"]]
    assert saved_steps(run) == [3] or stage == "draw_samples"
    assert_resumes_as_unbroken(train, run, unbroken)


@pytest.mark.verify
def test_sigterm_in_each_stage_of_a_run_on_two_ranks(train, monkeypatch):
    settings = SETTINGS, "cluster.gpus_per_node=2", f"grpo.max_num_steps={len(STAGES) + 2}"
    run = None
    for stage in STAGES:
        with monkeypatch.context() as patch, pytest.raises(RunInterrupted):
            before_call(patch, flow, stage, 1 if run else 2, terminate)
            train(resume=run) if run else train(*settings, "logger.mlflow.run_name=term-on-two")
        run = named_run("term-on-two")
        assert saved_steps(run)[-1] == run.journal.history()[-1]["step"]
    assert_resumes_as_unbroken(train, run, train(*settings))


def test_a_long_generation_is_abandoned(train, unbroken, monkeypatch):
    async def collect(self, step, *arguments, real=Collector.collect):
        if step == 3:
            terminate()
            await asyncio.sleep(600)
        return await real(self, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RunInterrupted):
        patch.setattr(Collector, "collect", collect)
        train(SETTINGS, "logger.mlflow.run_name=abandoned")
    run = named_run("abandoned")
    assert saved_steps(run) == [2] and mlflow_of(run)[1].info.status == "KILLED"
    assert_resumes_as_unbroken(train, run, unbroken)


@pytest.mark.parametrize("step", [2, 4])
def test_a_validation_that_was_cut_short_comes_first_on_resume(train, monkeypatch, step):
    settings = SETTINGS, "grpo={val_period: 2, val_at_start: false, max_val_samples: 16}", "checkpointing.save_period=2"
    calls = []

    async def validate(self, prompts, real=Collector.validate):
        calls.append(1)
        if len(calls) == step // 2:
            terminate()
            await asyncio.sleep(600)
        return await real(self, prompts)

    with monkeypatch.context() as patch, pytest.raises(RunInterrupted):
        patch.setattr(Collector, "validate", validate)
        train(*settings, f"logger.mlflow.run_name=validating-{step}", recipe="smoke")
    run = named_run(f"validating-{step}")
    assert saved_steps(run)[-1] == step and step not in run.validation.steps()
    unbroken = train(*settings, recipe="smoke")
    assert_resumes_as_unbroken(train, run, unbroken)
    assert [entry["step"] for entry in run.journal.history()] == [1, 2, 3, 4] and run.validation.steps() == [2, 4]
    for metric in ("validation/accuracy", "validation/mean_gen_tokens_per_sample"):
        assert len(logged(run, metric)) == 2 and logged(run, metric) == logged(unbroken, metric)
    assert [each.progress for each in run.checkpoints.all()] == [each.progress for each in unbroken.checkpoints.all()]


@pytest.mark.parametrize(
    ("owner", "name", "call", "saved"),
    [(flow, "mask_batch", 3, [2]), (flow, "train_policy", 3, []), (Engines, "sync", 4, [3])],
)
def test_a_failure_saves_a_step_only_if_the_trainer_is_whole(train, unbroken, monkeypatch, owner, name, call, saved):
    def fail():
        raise GeneratorLost("It is gone.")

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"It is gone\.") as failure:
        before_call(patch, owner, name, call, fail)
        train(SETTINGS, f"logger.mlflow.run_name=failed-{name}")
    run = named_run(f"failed-{name}")
    assert (run.status, saved_steps(run), "The checkpoint" in str(failure.value)) == ("failed", saved, bool(saved))
    assert_resumes_as_unbroken(train, run, unbroken)


def test_each_start_trains_a_step_however_short_the_time_limit(train, monkeypatch):
    before_call(monkeypatch, flow, "log_step", 1, lambda: time.sleep(1))
    with pytest.raises(RunInterrupted, match="checkpoint_must_save_by"):
        train("checkpointing.checkpoint_must_save_by=00:00:00:01", "logger.mlflow.run_name=limited")
    run = named_run("limited")
    assert saved_steps(run) == [1] and train(resume=run).status == "finished"


@pytest.mark.parametrize("text", ["3:45:00", "00:00:00:00", "600", "4h", "1:02:03:04"])
def test_a_time_limit_in_another_form_is_refused(text):
    """YAML reads the last one as a number in base 60, in which a day would have 60 hours."""
    with pytest.raises(BadInput, match="DD:HH:MM:SS"):
        load_recipe("smoke", [f"checkpointing.checkpoint_must_save_by={text}"])


def test_a_time_limit_may_have_days():
    limit = load_recipe("smoke", ["checkpointing.checkpoint_must_save_by='1:02:03:04'"]).checkpointing.time_limit
    assert limit.total_seconds() == 86400 + 2 * 3600 + 3 * 60 + 4


def test_the_command_listens_only_on_loopback_and_exits_with_75_on_sigterm(prefect_server):
    endless = *SHORT, reward("slow"), "grpo.max_num_steps=1000", "cluster.gpus_per_node=2"
    with psutil.Popen([WINNOW, "train", "smoke", *endless, "logger.mlflow.run_name=command"]) as process:
        try:
            run = until(lambda: (run := named_run("command")) and run.journal.history() and run)
            family = [process, *process.children(recursive=True)]
            sockets = [each for member in family for each in member.net_connections() if each.status == "LISTEN"]
        finally:
            terminate_all([*process.children(recursive=True), process])  # Slurm signals them all.
    assert process.wait() == 75 and saved_steps(run) == [run.journal.history()[-1]["step"]] and not alive(family)
    assert len(sockets) > 2 and {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_a_preemption_does_not_hide_a_tripped_guard(train, monkeypatch):
    before_call(monkeypatch, flow, "train_policy", 1, terminate)
    with pytest.raises(RunFailed, match="The guard"):
        train(UNRELIABLE, "guards={max_masked_fraction: 0, patience: 1}")
