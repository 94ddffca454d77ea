"""Whole runs with carried groups, on the embedded generator."""

import os
import signal
from collections import Counter

import pytest

from flows import grpo as flow
from tasks.runtime.interruption import RunInterrupted
from tests.running import logged, named_run, reward, rows, write_rows

pytestmark = pytest.mark.slow

CARRYING = ("grpo={carry_over_groups: 5, carry_over_max_age: 2}", "loss_fn.use_importance_sampling_correction=true")


def test_each_prompt_of_an_epoch_is_trained_on_once_across_a_resume(train, cli, tmp_path, monkeypatch):
    def terminating_in_step_2(engines, step, recipe, real=flow.sync_weights):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        real(engines, step, recipe)

    data = write_rows(tmp_path / "rows.jsonl", [{"question": f"Repeat {n}", "answer": str(n)} for n in range(20)])
    shape = "grpo={num_prompts_per_step: 4, num_generations_per_prompt: 4, max_num_steps: null, max_num_epochs: 1}"
    validation = "grpo={val_period: 1, val_at_start: false, max_val_samples: 2, overlong_filtering: true}"
    settings = *CARRYING, f"data.train={data}", reward("by_length"), shape, validation
    with monkeypatch.context() as patch, pytest.raises(RunInterrupted):
        patch.setattr(flow, "sync_weights", terminating_in_step_2)
        train(*settings, "logger.mlflow.run_name=carrying", recipe="smoke")
    stopped = named_run("carrying")
    progress = stopped.checkpoints.all()[-1].progress
    assert (progress.step, progress.position, len(progress.unfinished)) == (2, 13, 5)

    run = train(resume=stopped)
    ledger = rows(run)
    assert run.path == stopped.path and run.checkpoints.all()[-1].progress.unfinished == ()
    assert list(Counter(row["prompt_id"] for row in ledger).values()) == [4] * 20
    assert len({row["id"] for row in ledger}) == len({row["seed"] for row in ledger}) == 80
    assert all(row["age"] == row["step"] - 1 - row["weight_version"] for row in ledger)
    assert {row["age"] for row in ledger} in ({0, 1}, {0, 1, 2}) and run.validation.steps() == [1, 2, 3, 4, 5]
    for entry in run.journal.history():
        assert entry["train/samples/generated"] == entry["train/samples/trained"] + entry["train/samples/masked"] == 16
    assert cli("replay", run.path, "--json").status == 0

    parts = {part: dict(logged(run, f"timing/parts/{part}")) for part in ("generation", "tail", "training", "sync")}
    explained = cli("explain", run.path, "--step", 4, "--json").json["time"]
    assert {part: explained["seconds"][part] for part in parts} == {part: parts[part][4] for part in parts}
    assert min(explained["seconds"].values()) >= 0
    assert sum(explained["seconds"].values()) == pytest.approx(run.journal.series()["timing/train/total_step_time"][4])
    assert "Its largest part is" in cli("explain", run.path).out
