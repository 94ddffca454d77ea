import json

import pytest

from rl_core.run.resume import recipe_for
from tests.running import ROOT, UNRELIABLE, rows, write_rows

DUMP = ROOT / "tests/data_files/nemo-rl-dump"
FOURS = "grpo.num_generations_per_prompt=4"
RICH = (
    "grpo={adv_estimator: {name: reinforce_plus_plus}, advantage_clip_high: 0.5, use_dynamic_sampling: true}",
    "loss_fn={use_kl_in_reward: true, reference_policy_kl_penalty: 0.1}",
)


def masked(run, step):
    return [row["row"] for row in rows(run, step) if row["fate"] == "masked"]


def test_with_no_override_every_mask_advantage_and_metric_is_reproduced(cli, gated_run, train):
    for run in (gated_run, train(UNRELIABLE, *RICH)):
        result = cli("replay", run.path, "--json").json
        assert result["warnings"] == []
        for step, recorded in zip(result["steps"], run.journal.history(), strict=True):
            assert step["masked"] == masked(run, step["step"]) != [] and step["largest_advantage_change"] == 0
            assert step["metrics"].items() <= recorded.items()


def test_a_changed_gate_gives_the_first_step_of_a_real_run_with_it(cli, gated_run, train):
    changes = "grpo.overlong_filtering=true", "grpo.exclude_from_baseline=[overlong]"
    real = train(UNRELIABLE, "grpo.max_num_steps=1", *changes)
    (step,) = cli("replay", gated_run.path, *changes, "--step", 1, "--json").json["steps"]
    before = rows(gated_run, 1)
    after = rows(real, 1)
    moved = [abs(old["advantages"][0] - new["advantages"][0]) for old, new in zip(before, after, strict=True)]
    assert step["masked"] == masked(real, 1)
    # Other masks mean other packs, so the trainer's logprobs differ in their last bit.
    assert step["metrics"] == pytest.approx({name: real.journal.history()[0][name] for name in step["metrics"]})
    assert step["no_longer_trained"] == sorted(set(masked(real, 1)) - set(masked(gated_run, 1))) != []
    assert step["largest_advantage_change"] == max(moved) > 0

    comparison = cli("compare", gated_run.path, real.path, "--json").json
    assert comparison["recipe"]["grpo.overlong_filtering"] == [False, True]
    assert comparison["divergence"] == {"step": 1, "stage": "masks", "rows": step["no_longer_trained"]}
    assert "They part ways at step 1, in the masks" in cli("compare", gated_run.path, real.path).out


@pytest.mark.parametrize(
    ("override", "stage"),
    [
        ("grpo.seed=1", "prompts"),
        ("policy.generation.temperature=2.0", "tokens"),
        ("grpo.reward_scaling={enabled: true, target_max: 2.0}", "rewards"),
        ("loss_fn.token_level_loss=false", "gradient norm"),
    ],
)
@pytest.mark.slow
def test_compare_names_the_stage_at_which_runs_part(cli, gated_run, train, override, stage):
    other = train(UNRELIABLE, "grpo.max_num_steps=1", override)
    assert cli("compare", gated_run.path, other.path, "--json").json["divergence"]["stage"] == stage


def test_through_the_trainer_packing_is_inert_and_a_gate_that_fires_is_not(cli, gated_run):
    def retrain(override):
        return cli("replay", gated_run.path, "--step", 3, "--train", override, "--json").json

    packing = retrain("policy.sequence_packing.enabled=false")
    gate = retrain("env.should_mask_flagged_samples=false")
    recorded = gated_run.journal.history()[2]
    assert recorded["train/gates/env_flag/masked"]
    assert packing["same"] and packing["gradient_difference"] < 1e-5 and packing["weights_step"] == 2
    assert packing["original"]["grad_norm"] == pytest.approx(recorded["train/grad_norm"], rel=1e-5)
    assert not gate["same"] and gate["gradient_difference"] > 0.01 and gate["loss_difference"]


def test_variables_do_not_change_the_recipe_of_a_replay_or_a_resume(cli, gated_run, monkeypatch):
    monkeypatch.setenv("WINNOW_ENV__SHOULD_MASK_FLAGGED_SAMPLES", "false")
    assert "No sample changes" in cli("replay", gated_run.path).out
    assert recipe_for(None, [], gated_run).env.should_mask_flagged_samples


def test_a_setting_that_the_ledger_cannot_serve_is_named(cli, gated_run):
    said = cli("replay", gated_run.path, *RICH, "policy.max_grad_norm=0.1").err
    assert "lacks reference logprobs" in said and "lacks the further draws" in said
    assert "policy.max_grad_norm cannot change the masks" in said


@pytest.mark.parametrize(("threshold", "expected"), [(1.2, [4, 8]), (2.0, [8])])
def test_thresholds_on_a_nemo_rl_dump(cli, threshold, expected):
    (step,) = cli("replay", DUMP, FOURS, f"grpo.seq_logprob_error_threshold={threshold}", "--json").json["steps"]
    assert (step["step"], step["masked"], step["advantages_changed"]) == (1, expected, 0)


def test_a_sweep_tabulates_a_threshold(cli):
    arguments = "replay", DUMP, "--sweep", "grpo.seq_logprob_error_threshold=1.2,2,null"
    assert [(row["value"], row["masked"]) for row in cli(*arguments, "--json").json["sweep"]] == [
        (1.2, 2),
        (2, 1),
        (None, 0),
    ]
    done = cli(*arguments)
    assert "16.7%" in done.out and "do not divide into groups of 16" in done.err


def test_in_a_dump_masked_rows_stay_masked_and_filtered_rewards_win(cli, tmp_path):
    lines = [json.loads(line) for line in (DUMP / "train_data_step1.jsonl").read_text().splitlines()]
    lines[2]["sample_loss_mask"] = [0.0]
    write_rows(tmp_path / "train_data_step7.jsonl", [line | {"filtered_rewards": [0.25]} for line in lines])
    result = cli("replay", tmp_path, FOURS, "grpo.overlong_filtering=true", "--json").json
    (step,) = result["steps"]
    assert (step["step"], step["reasons"], step["metrics"]["train/reward"]) == (7, {"2": ["unknown"]}, 0.25)
    assert result["warnings"] == ["A dump holds no truncation, so grpo.overlong_filtering changes nothing."]


def test_an_empty_folder_or_a_broken_dump_says_why(cli, tmp_path):
    assert "env.should_log_nemo_gym_responses" in cli("replay", tmp_path).err
    write_rows(tmp_path / "train_data_step1.jsonl", [{"rewards": [1], "token_loss_mask": [[0, 1]]}])
    done = cli("replay", tmp_path)
    assert "line 1: generation_logprobs is required" in done.err and done.status == 2
