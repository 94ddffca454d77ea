"""Checkpoints that are written while training goes on. `test_resume.py` kills a run on one rank during one."""

import errno
import os
import threading

import pytest

from flows import grpo as flow
from flows import savepoint
from rl_core import RunFailed
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.ranks import remote
from rl_core.trainer.state import checkpoint_snapshot
from rl_core.trainer.state.checkpoint_checks import check_intact
from tasks.checkpoints import BackgroundSave
from tasks.runtime.interruption import Cause, RunInterrupted
from tests.flows.test_interruption import before_call, saved_steps, terminate
from tests.running import ROOT, ledger_text, named_run, weights

pytestmark = pytest.mark.slow

SETTINGS = "grpo={num_prompts_per_step: 2, max_num_steps: 4}", "checkpointing={enabled: true, keep_top_k: 0}"
EVERY_STEP = *SETTINGS, "checkpointing.save_period=1"
EVERY_OTHER_STEP = *SETTINGS, "checkpointing.save_period=2"


@pytest.fixture(scope="module")
def unbroken(train):
    return train(*EVERY_STEP)


@pytest.fixture
def disk(monkeypatch):
    """Holds each snapshot back until the flow waits for it. `before_writing` may then look around, or raise."""

    class Disk:
        awaited = threading.Semaphore(0)

        def before_writing(self, folder):
            pass

    def wait(self, timeout=None, real=BackgroundSave.wait):
        if self.is_writing:
            disk.awaited.release()
        real(self, timeout)

    def save_snapshot(self, folder, real=MegatronTrainer.save_snapshot):
        assert disk.awaited.acquire(timeout=240), "The flow never waited."
        disk.before_writing(folder)
        real(self, folder)

    disk = Disk()
    monkeypatch.setattr(BackgroundSave, "wait", wait)
    monkeypatch.setattr(MegatronTrainer, "save_snapshot", save_snapshot)
    return disk


def assert_same(run, unbroken):
    assert weights(run) == weights(unbroken) and ledger_text(run) == ledger_text(unbroken)
    assert not list(run.path.rglob(".partial-*"))


def test_the_next_step_trains_meanwhile_and_the_previous_checkpoint_stays(train, unbroken, disk):
    seen = []

    def look(folder):
        run = named_run("meanwhile")
        seen.append((folder.parent.name[-6:], len(run.journal.history()), saved_steps(run)))

    disk.before_writing = look
    run = train(*EVERY_STEP, "logger.mlflow.run_name=meanwhile")
    assert seen == [("000001", 2, []), ("000002", 3, [1]), ("000003", 4, [2])] and saved_steps(run) == [4]
    assert run.manifest.choices["checkpoint_saving"] == "background" and not run.manifest.fallbacks
    assert_same(run, unbroken)


def fail():
    raise RunFailed("It broke.")


def press_control_c():
    raise KeyboardInterrupt


def cancel():
    raise RunInterrupted(Cause.CANCELLED)


@pytest.mark.parametrize(
    ("fault", "error", "saved"),
    [
        (terminate, RunInterrupted, 3),
        (fail, RunFailed, 2),
        pytest.param(press_control_c, KeyboardInterrupt, 2, marks=pytest.mark.verify),
        pytest.param(cancel, RunInterrupted, 2, marks=pytest.mark.verify),
    ],
)
def test_a_run_that_ends_early_waits_for_its_checkpoint(train, unbroken, disk, monkeypatch, fault, error, saved):
    written = []
    disk.before_writing = written.append
    monkeypatch.setattr(savepoint, "_CANCELLED_WAIT_SECONDS", 240)
    with monkeypatch.context() as patch, pytest.raises(error):
        before_call(patch, flow, "sync_weights" if fault is terminate else "train_policy", 3, fault)
        train(*EVERY_OTHER_STEP, f"logger.mlflow.run_name={fault.__name__}")
    run = named_run(fault.__name__)
    assert len(written) == 1 and saved_steps(run) == [saved]
    assert_same(train(resume=run), unbroken)


def test_a_failed_save_stops_the_run_and_the_latest_step_is_saved_instead(train, disk):
    disk.before_writing = lambda folder: fail()
    with pytest.raises(RunFailed, match=r"step 1 could not be written. It broke. The checkpoint of step 2 is in"):
        train(*EVERY_STEP, "logger.mlflow.run_name=failed-save")
    run = named_run("failed-save")
    assert (run.status, saved_steps(run)) == ("failed", [2]) and not list(run.path.rglob(".partial-*"))


def test_a_failed_save_is_heard_before_the_next_one_is_due(train, monkeypatch):
    def start(self, *arguments, real=BackgroundSave.start):
        real(self, *arguments)
        self._idle.wait()

    monkeypatch.setattr(BackgroundSave, "start", start)
    monkeypatch.setattr(MegatronTrainer, "save_snapshot", lambda *_: fail())
    with pytest.raises(RunFailed, match=r"step 2 could not be written.* step 3 is in"):
        train(*EVERY_OTHER_STEP)


@pytest.mark.verify
def test_a_snapshot_is_written_again_after_an_error_that_may_pass(train, monkeypatch):
    def stumble():
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    before_call(monkeypatch, MegatronTrainer, "save_snapshot", 1, stumble)
    assert saved_steps(train(*EVERY_OTHER_STEP, "checkpointing.keep_top_k=2")) == [2, 4]


def test_without_the_memory_for_a_snapshot_training_waits_and_the_manifest_says_why(train, monkeypatch, caplog):
    monkeypatch.setattr(checkpoint_snapshot, "available_bytes", lambda: 2**20)
    monkeypatch.delattr(MegatronTrainer, "save_snapshot")
    run = train(*EVERY_STEP, "checkpointing.keep_top_k=4")
    assert saved_steps(run) == [1, 2, 3, 4] and run.manifest.choices["checkpoint_saving"] == "foreground"
    assert "a snapshot needs" in run.manifest.fallbacks["checkpoint_saving"]
    assert sum("Training waits while a checkpoint is written" in line for line in caplog.messages) == 1


@pytest.mark.verify
@pytest.mark.parametrize(("fault", "message"), [("kill", "rank 1|SIGKILL"), ("full", "step 2 could not.*disk is full")])
def test_a_fault_on_one_of_two_ranks_leaves_a_whole_checkpoint(train, monkeypatch, fault, message):
    settings = *EVERY_STEP, "cluster.gpus_per_node=2", "policy.megatron_cfg.optimizer.use_distributed_optimizer=true"
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=message):
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("DISK_FAULT", fault)
        patch.setattr(remote, "_RANK_MODULE", "tests.trainer.ranks.failing_disk_rank")
        train(*settings, f"logger.mlflow.run_name=rank-{fault}")
    run = named_run(f"rank-{fault}")
    (checkpoint,) = run.checkpoints.all()
    check_intact(checkpoint.trainer_folder)
    assert checkpoint.progress.step == (1 if fault == "kill" else 3)
    if fault == "kill":
        assert_same(train(resume=run), train(*settings))
