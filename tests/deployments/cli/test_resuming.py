"""What a run keeps, and when a resume is the same run, a new one, or refused."""

import os
import pickle
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_core.model.tiny import tiny_model
from rl_core.run.resume import plan_changes, recipe_for
from rl_core.store.folder import RunFolder
from tests.running import SHORT, named_run, reward, weights

pytestmark = pytest.mark.slow

SMALL = "grpo={num_prompts_per_step: 2, max_val_samples: 4}"
SAVING = (*SHORT, "checkpointing.enabled=true", "grpo={num_prompts_per_step: 2, max_num_steps: 1}")
SCORES = """
import functools

def scaled(completion, row, scale):
    return scale * float(completion.endswith(row["answer"])) - len(completion) / 100

reward = functools.partial(scaled, scale=SCALE)
"""


def saved_steps(run):
    return [checkpoint.progress.step for checkpoint in run.checkpoints.all()]


def test_a_guards_stop_keeps_the_last_healthy_checkpoint_and_free_places_go_to_recent_ones(winnow, project):
    code = "def reward(completions, trainer_state, **_):\n    late = trainer_state.global_step >= 3\n"
    project("late.py", code + "    return [{'reward': len(one), 'mask_sample': late} for one in completions]\n")
    settings = "env.own.function=late.py:reward", "guards.patience=3", "checkpointing.save_period=1", SMALL
    done = winnow("train", "smoke", *settings, "logger.mlflow.run_name=guarded")
    assert done.status == 1 and "The guard max_masked_fraction" in done.err
    assert saved_steps(named_run("guarded")) == [3, 5, 6]


def test_an_edited_reward_forks_a_run_that_validates_its_start_and_ranks_its_own_steps(trained, project):
    project("scores.py", SCORES.replace("SCALE", "1"))
    ranking = "checkpointing={metric_name: validation/reward, save_period: 100}", "grpo.val_period=1"
    first = trained("smoke", "env.own.function=scores.py:reward", "grpo.max_num_steps=1", SMALL, *ranking)
    hashes = first.manifest.reward_hashes
    project("scores.py", SCORES.replace("SCALE", "-1.0"))
    fork = trained("--resume", first.path, "grpo.max_num_steps=3")
    assert fork.manifest.parent == first.path.name and first.manifest.reward_hashes == hashes
    assert "with another code of env.own" in trained.said and "tokenizer.revision" not in trained.said
    scores = fork.journal.series()["validation/reward"]
    assert list(scores) == [1, 2, 3] and first.checkpoints.all()[0].progress.score > max(scores.values())
    assert set(saved_steps(fork)) == {3, max((2, 3), key=lambda step: (scores[step], step))}


def test_a_run_that_is_made_longer_keeps_each_finished_model(trained, cli, tmp_path):
    run = trained("smoke", *SAVING, reward("by_length"), "checkpointing.keep_top_k=0")
    first = weights(run)
    assert trained("--resume", run.path, "grpo.max_num_steps=2").path == run.path
    assert weights(run) != first and saved_steps(run) == [2]
    assert cli("export", run.path, tmp_path / "first", "--step", 1, "--json").json["step"] == 1
    assert b"".join(file.read_bytes() for file in sorted((tmp_path / "first").glob("*.safetensors"))) == first


def test_replaced_weights_are_refused(trained, winnow, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    run = trained("smoke", *SAVING, f"policy.model_name={model}", "policy.megatron_cfg.peft.enabled=true")
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["model.norm.weight"][3] += 1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    for command in (["train", "--resume", run.path, "grpo.max_num_steps=2"], ["export", run.path, "out", "--step", 1]):
        done = winnow(*command)
        assert done.status == 2 and f"The weights in {model} are not those" in done.err
    assert run.status == "finished"


@pytest.fixture
def copy(gated_run, tmp_path):
    return RunFolder(shutil.copytree(gated_run.path, tmp_path / "runs" / gated_run.path.name))


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_damaged_checkpoint_is_named_and_the_run_stays_as_it_was(winnow, copy, damage):
    file = next(copy.checkpoints.all()[-1].trainer_folder.glob("*.distcp"))
    file.write_bytes(damage(file.read_bytes()))
    before = copy.manifest
    done = winnow("train", "--resume", copy.path, "grpo.max_num_steps=4")
    assert done.status == 2 and "step-000003 is damaged" in done.err
    assert copy.manifest == before and winnow("export", copy.path, "model").status == 0


def test_a_checkpoint_cannot_run_code(cli, copy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (copy.checkpoints.all()[-1].trainer_folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    done = cli("export", copy.path, tmp_path / "model", "--step", 3)
    assert done.status == 2 and "posix.mkdir, which could run code" in done.err and not (tmp_path / "made").exists()


def test_final_weights_that_are_cut_short_are_not_exported(cli, copy, tmp_path):
    file = next(copy.final.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    done = cli("export", copy.path, tmp_path / "model")
    assert done.status == 2 and f"{file} is damaged" in done.err and not (tmp_path / "model").exists()


@pytest.mark.parametrize("step", [2, 3])
def test_a_missing_ledger_file_is_named_and_the_export_has_the_right_step(cli, copy, tmp_path, step):
    (copy.ledger.folder / f"step-{step:06}.parquet").unlink()
    assert cli("explain", copy.path, "--json").json["missing_steps"] == [step]
    assert f"are missing, and are not counted: {step}." in cli("explain", copy.path).out
    assert cli("export", copy.path, tmp_path / "model", "--json").json["step"] == 3


def test_a_run_with_an_empty_mlflow_file_is_named_and_still_listed(cli, copy, tmp_path, monkeypatch):
    (copy.path / "mlflow.json").write_text("")
    monkeypatch.setenv("WINNOW_HOME", str(tmp_path))
    done = cli("runs", "--json")
    assert [run["steps"] for run in done.json["runs"]] == [3] and f"{copy.path}/mlflow.json is damaged" in done.err


@pytest.mark.verify
def test_the_routers_biases_are_the_same_on_one_rank_and_on_two(trained):
    def biases(ranks):
        settings = "policy.megatron_cfg.moe_router_bias_update_rate=0.01", f"cluster.gpus_per_node={ranks}"
        run = trained("smoke-hybrid", *SHORT, "grpo.max_num_steps=3", *settings)
        tensors = load_file(next(run.final.glob("*.safetensors")))
        return torch.cat([tensor for name, tensor in tensors.items() if "correction_bias" in name])

    assert torch.equal(biases(1), biases(2))


@pytest.mark.parametrize(
    ("array", "named"), [({}, "70"), ({"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "0"}, "70_0")]
)
def test_a_job_that_runs_out_of_time_requeues_only_its_own_task_of_an_array(
    winnow, project, tmp_path, monkeypatch, array, named
):
    project("scontrol", f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n').chmod(0o755)
    for name, value in {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "70", **array}.items():
        monkeypatch.setenv(name, value)
    limit = "checkpointing.checkpoint_must_save_by=00:00:00:01"
    done = winnow("train", "smoke", *SAVING, "grpo.max_num_steps=1000", limit)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The command ignores it once it has asked Slurm.
    assert done.status == 75 and (tmp_path / "asked").read_text() == f"requeue {named}\n"


def test_a_requeued_job_goes_on_with_its_own_run_although_latest_is_now_another(trained, monkeypatch):
    trained("smoke", *SAVING)
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    job = ("smoke", *SAVING, "grpo.max_num_steps=2", "--resume", "latest")
    own = trained(*job)
    with monkeypatch.context() as outside:
        outside.delenv("SLURM_JOB_ID")
        trained("smoke-moe", *SAVING)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert trained(*job).path == own.path


def test_an_edited_helper_or_a_changed_variable_forks_a_run_and_a_new_credential_does_not(
    trained, project, monkeypatch
):
    project("graded.py", "from helper import grade\n\ndef reward(completion, row):\n    return grade(completion)\n")
    project("helper.py", "grade = len")
    monkeypatch.setenv("EFFORT", "low")
    monkeypatch.setenv("JUDGE_KEY", "first")
    options = "policy.tokenizer.chat_template_kwargs={effort: '${oc.env:EFFORT}', key: '${oc.env:JUDGE_KEY}'}"
    run = trained("smoke", *SAVING, "env.own.function=graded.py:reward", options)
    monkeypatch.setenv("JUDGE_KEY", "second")
    assert trained("--resume", run.path, "grpo.max_num_steps=2").path == run.path
    project("helper.py", "grade = lambda completion: -len(completion)")
    assert trained("--resume", run.path, "grpo.max_num_steps=3").path != run.path
    assert "with another code of env.own" in trained.said
    monkeypatch.setenv("EFFORT", "high")
    assert plan_changes(recipe_for(None, [], run), run) == ["policy.tokenizer.chat_template_kwargs.effort"]
