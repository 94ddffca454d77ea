import errno
import os
import signal
import subprocess
import sys

import psutil
import pytest

from rl_core import BadInput, RunFailed
from rl_core.model import source
from rl_core.trainer.megatron import MegatronTrainer
from tasks import training
from tests.running import SHORT, alive, ledger_text, logged, mlflow_of, named_run, until, weights, write_rows

# It waits to be killed inside the third call of a trainer's method, once that has done its work.
SUICIDAL = """
import itertools, sys, time
from flows.grpo import grpo
from rl_core.trainer.megatron import MegatronTrainer

def fatal(self, *arguments, real=getattr(MegatronTrainer, sys.argv[1]), calls=itertools.count(1)):
    result = real(self, *arguments)
    if next(calls) == 3:
        print("ready to die", flush=True)
        time.sleep(600)
    return result

setattr(MegatronTrainer, sys.argv[1], fatal)
grpo("smoke", sys.argv[2:])
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(
        tmp_path_factory.mktemp("resume") / "four.jsonl", [{"question": f"Say {n}", "answer": str(n)} for n in range(4)]
    )


@pytest.fixture(scope="module")
def settings(data):
    """Four prompts and two a step, so that an epoch ends after step 2; with a schedule and a reference."""
    return [
        f"data.train={data}",
        "grpo={num_prompts_per_step: 2, max_num_steps: 5}",
        "checkpointing={enabled: true, save_period: 1}",
        "policy.megatron_cfg.scheduler={lr_decay_style: cosine, lr_decay_iters: 8, lr_warmup_iters: 2}",
        "loss_fn.reference_policy_kl_penalty=0.1",
    ]


@pytest.fixture(scope="module")
def unbroken(train, settings):
    return train(*settings)


def assert_as_unbroken(run, unbroken):
    assert ledger_text(run) == ledger_text(unbroken) and weights(run) == weights(unbroken)
    for metric in ("train/grad_norm", "train/lr"):
        assert logged(run, metric) == logged(unbroken, metric)
    assert (run.status, mlflow_of(run)[1].info.status) == ("finished", "FINISHED")


@pytest.mark.parametrize("stop", [2, 3])
def test_a_resumed_run_equals_an_unbroken_one(train, settings, unbroken, stop):
    first = train(*settings, f"grpo.max_num_steps={stop}")
    link = first.mlflow.run_id
    second = train("grpo.max_num_steps=5", resume=first)
    assert (second.path, second.mlflow.run_id) == (first.path, link)
    assert_as_unbroken(second, unbroken)


@pytest.mark.slow
def test_a_run_that_is_made_longer_stays_on_its_schedule(train, caplog):
    decay = "policy.megatron_cfg={scheduler: {lr_decay_style: linear}, optimizer: {lr: 4e-4, min_lr: 1e-4}}"
    first = train(decay, "checkpointing.enabled=true", "grpo={num_prompts_per_step: 1, max_num_steps: 3}")
    second = train("grpo.max_num_steps=5", resume=first)
    assert second.path == first.path
    assert [rate for _, rate in logged(second, "train/lr")] == pytest.approx([4e-4, 3e-4, 2e-4, 1e-4, 1e-4])
    assert any("whose decay ends at update 3" in line for line in caplog.messages)


@pytest.mark.slow
def test_a_resumed_run_keeps_the_precision_that_auto_chose(train, monkeypatch):
    monkeypatch.setattr(source, "_fastest_precision", lambda: "float32")
    first = train("policy.precision=auto", "checkpointing.enabled=true", "grpo.max_num_steps=1")
    monkeypatch.setattr(source, "_fastest_precision", lambda: "bfloat16")
    second = train("grpo.max_num_steps=2", resume=first)
    assert (second.path, second.manifest.precision) == (first.path, "float32")


@pytest.mark.parametrize("moment", [pytest.param("step", marks=pytest.mark.verify), "save_snapshot"])
@pytest.mark.slow
def test_sigkill_leaves_no_child_and_resumes_to_the_same_weights(train, cli, settings, unbroken, moment):
    arguments = [*SHORT, *settings, f"logger.mlflow.run_name=killed-in-{moment}"]
    with subprocess.Popen([sys.executable, "-c", SUICIDAL, moment, *arguments], stdout=subprocess.PIPE) as flow:
        try:
            assert b"ready to die\n" in flow.stdout
            run, children = named_run(f"killed-in-{moment}"), psutil.Process(flow.pid).children(recursive=True)
            steps = 3 if moment == "step" else 4  # Step 4 trains while step 3 is being saved.
            until(lambda: moment == "step" or len(run.journal.history()) == steps)
            assert cli("explain", run.path, "--json").json["total"]["generated"] == steps * 16  # while it is going
            assert cli("replay", run.path).status == 0
            with pytest.raises(BadInput, match="is still going"):
                train(resume=run)
        finally:
            flow.send_signal(signal.SIGKILL)
    assert children and until(lambda: not alive(children), 30)
    assert run.status == "interrupted" and run.checkpoints.all()[-1].progress.step == 2
    assert_as_unbroken(train(resume=run), unbroken)
    assert not list(run.path.rglob(".partial-*"))


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_leaves_the_last_checkpoint_good(train, settings, unbroken, monkeypatch):
    def save(self, folder, real=MegatronTrainer.save_snapshot):
        real(self, folder)
        if "000003" in str(folder):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"The disk is full: .*step-000003"):
        patch.setattr(MegatronTrainer, "save_snapshot", save)
        train(*settings, "logger.mlflow.run_name=full")
    assert_as_unbroken(train(resume=named_run("full")), unbroken)


@pytest.mark.slow
def test_a_prefect_retry_resumes_from_the_checkpoint(prefect_server, settings, unbroken, monkeypatch):
    from flows.grpo import grpo

    calls = []

    def fail_once(*arguments, real=training.train_batch):
        calls.append(1)
        assert len(calls) != 4
        return real(*arguments)

    monkeypatch.setattr(training, "train_batch", fail_once)
    grpo.with_options(retries=1)("smoke", [*SHORT, *settings, "logger.mlflow.run_name=retried"])
    assert len(calls) == 6
    assert_as_unbroken(named_run("retried"), unbroken)


@pytest.mark.slow
def test_a_changed_gate_starts_a_new_run_that_names_its_parent(train, unbroken):
    before = ledger_text(unbroken)
    child = train("grpo.overlong_filtering=true", "grpo.max_num_steps=6", resume=unbroken)
    assert (child.manifest.parent, child.ledger.steps()) == (unbroken.manifest.run_id, [6])
    assert mlflow_of(child)[1].data.tags["mlflow.parentRunId"] == unbroken.mlflow.run_id
    assert ledger_text(unbroken) == before


def test_changed_data_is_refused_and_the_run_stays_as_it_was(train, unbroken, data, tmp_path):
    (tmp_path / "four.jsonl").write_text(data.read_text().replace("Say 3", "Say three"))
    with pytest.raises(BadInput, match="The training data has changed"):
        train(f"data.train.data_path={tmp_path}/four.jsonl", resume=unbroken)
    assert unbroken.status == "finished"


@pytest.mark.slow
def test_an_edited_prompt_file_forks_the_run_and_other_lengths_are_warned_of(train, tmp_path, caplog):
    (tmp_path / "prompt.txt").write_text("{}")
    first = train(f"data.train.prompt_file={tmp_path}/prompt.txt", "checkpointing.enabled=true", "grpo.max_num_steps=1")
    (tmp_path / "prompt.txt").write_text("{} now")
    assert train("grpo.max_num_steps=2", resume=first).manifest.parent == first.manifest.run_id

    unrecorded = [report.model_copy(update={"prompt_files_hash": None}) for report in first.manifest.datasets]
    first.write_manifest(first.manifest.model_copy(update={"datasets": unrecorded}))
    assert train("grpo.max_num_steps=2", resume=first).path == first.path
    assert any("its prompts now have other lengths" in line for line in caplog.messages)


def test_the_latest_and_the_best_checkpoints_are_kept(unbroken):
    rewards = unbroken.journal.series()["train/reward"]
    best = max(rewards, key=lambda step: (rewards[step], step))
    assert {checkpoint.progress.step for checkpoint in unbroken.checkpoints.all()} == {best, 5}
