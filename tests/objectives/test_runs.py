"""Whole runs of the objectives, and the commands that read them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from rl_core import BadInput
from rl_core.analysis.best import best_step
from rl_core.model.tiny import tiny_model
from tests.running import ledger_text, logged, mlflow_of, rows, weights

GATE = f"dpo.gates.odd.function={Path(__file__).with_name('gates.py')}:rejects_an_odd_digit"
SMALL = ("policy.train_global_batch_size=8", "dpo.max_val_samples=8")
GAP = "train/on_policy_distillation/teacher_student_logprob_gap_mean"


@pytest.fixture(scope="module")
def preferred(train):
    return train(*SMALL, "dpo.max_num_steps=2", "dpo.val_period=1", recipe="smoke-dpo", charts=True)


@pytest.mark.slow
def test_dpo_reports_the_loss_of_its_ledger_and_keeps_the_checkpoint_with_the_lowest(preferred):
    for table, metric in ((preferred.ledger, "train/loss"), (preferred.validation, "validation/loss")):
        margins = {}
        for row in table.table(2).to_pylist():
            ratio = sum(row["policy_logprobs"]) - sum(row["reference_logprobs"])
            margins[row["group_id"]] = margins.get(row["group_id"], 0) + (ratio if row["preferred"] else -ratio)
        loss = np.logaddexp(0, -0.5 * np.array(list(margins.values()))).mean()
        assert len(margins) == 8 and dict(logged(preferred, metric))[2] == pytest.approx(loss, abs=1e-6)
    losses = preferred.journal.series()["validation/loss"]
    assert best_step(preferred) == min([1, 2], key=losses.get)
    assert best_step(preferred) in [checkpoint.progress.step for checkpoint in preferred.checkpoints.all()]


@pytest.mark.slow
def test_nothing_that_describes_the_run_speaks_of_rollouts(preferred):
    parameters = mlflow_of(preferred)[1].data.params
    assert "dpo.seed" in parameters and not {"grpo.seed", "policy.generation.temperature"} & parameters.keys()
    report = preferred.report.read_text()
    assert "Validation loss: 0.693 at step 0" in report and "Reward against length" not in report
    assert preferred.manifest.backend == "none"


@pytest.mark.slow
def test_a_replay_follows_beta_and_keeps_the_objective(cli, preferred):
    assert "No sample changes" in cli("replay", preferred.path).out
    first, _ = cli("replay", preferred.path, "dpo.reference_policy_kl_penalty=0.1", "--json").json["steps"]
    assert first["advantages_changed"] == 16
    assert cli("replay", preferred.path, "dpo=null", "sft={}").status == 2
    assert cli("explain", preferred.path).status == 0


@pytest.mark.verify
def test_a_gate_masks_whole_pairs_in_training_and_in_a_replay(train, cli, preferred):
    gated = train(*SMALL, "dpo.max_num_steps=1", GATE, recipe="smoke-dpo")
    fired = {row["group_id"] for row in rows(gated) if "odd" in row["reasons"]}
    masked = [row["row"] for row in rows(gated) if row["fate"] == "masked"]
    assert 0 < len(fired) < 8 and masked == [row["row"] for row in rows(gated) if row["group_id"] in fired]
    assert logged(gated, "train/num_valid_samples") == [(1, 8 - len(fired))]
    assert cli("replay", preferred.path, GATE, "--json").json["steps"][0]["masked"] == masked
    assert "other_reply" in cli("explain", gated.path).out


@pytest.mark.verify
def test_dpo_on_two_ranks_with_lora_gives_the_losses_of_one(train, cli):
    settings = [*SMALL, "dpo.max_num_steps=2", "policy.megatron_cfg.peft.enabled=true"]
    one, two = (train(*settings, f"cluster.gpus_per_node={ranks}", recipe="smoke-dpo") for ranks in (1, 2))
    for metric in ("train/loss", "train/grad_norm", "validation/loss"):
        assert two.journal.series()[metric] == pytest.approx(one.journal.series()[metric], rel=1e-3)
    compared = cli("replay", one.path, "policy.sequence_packing.enabled=false", "--train", "--step", 1, "--json").json
    assert compared["same"] and compared["original"]["loss"] == pytest.approx(np.log(2), abs=1e-5)


@pytest.mark.verify
def test_distillation_resumes_exactly_and_only_with_its_teacher(train, cli, tmp_path):
    teacher = shutil.copytree(tiny_model("tiny-moe"), tmp_path / "teacher")
    settings = [f"distillation.teacher={teacher}", "data.validation=null"]
    unbroken, stopped = (train(*settings, f"grpo.max_num_steps={n}", recipe="smoke-distillation") for n in (3, 2))
    resumed = train("grpo.max_num_steps=3", resume=stopped)
    assert ledger_text(resumed) == ledger_text(unbroken) and weights(resumed) == weights(unbroken)
    gaps = np.concatenate([np.subtract(row["teacher_logprobs"], row["policy_logprobs"]) for row in rows(resumed, 3)])
    assert np.concatenate([row["advantages"] for row in rows(resumed, 3)]) == pytest.approx(gaps)
    assert dict(logged(resumed, GAP))[3] == pytest.approx(gaps.mean())
    assert "No sample changes" in cli("replay", resumed.path).out
    assert cli("replay", resumed.path, "distillation.reward_weight=1", "--json").json["steps"][0]["advantages_changed"]
    assert cli("explain", resumed.path, "--step", 1, "--sample", 0).status == 0

    shutil.rmtree(teacher)
    shutil.copytree(tiny_model("tiny"), teacher)
    with pytest.raises(BadInput, match=r"are not those that the run .* has used"):
        train("grpo.max_num_steps=4", resume=resumed)


@pytest.mark.verify
@pytest.mark.parametrize(
    "arguments",
    [("smoke-sft",), ("smoke-dpo", ["policy.reference_model_name=builtin:tiny"]), ("smoke-distillation",)],
    ids=lambda arguments: arguments[0],
)
def test_each_objective_rehearses(prefect_server, arguments):
    from flows.rehearsal import rehearse

    found = rehearse(*arguments, gpu="h100-80gb")
    assert sum("with a gradient" in line for line in found.proved) == 2


@pytest.mark.verify
def test_an_experiment_prefers_the_lower_loss(prefect_server):
    from flows.ab import ab

    experiment = ab("smoke-sft", "policy.megatron_cfg.optimizer.lr=0,5e-4", 3, ["sft.max_num_steps=4"])
    assert experiment.result.verdict == "b_better" and experiment.result.difference < 0
