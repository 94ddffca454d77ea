import socket
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from prefect import get_client
from prefect.task_engine import BaseTaskRunEngine
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_core import BadInput, RunFailed
from rl_core.run.engines import Engines
from rl_core.store.folder import all_runs
from rl_core.store.ledger import samples_of
from rl_core.trainer import megatron
from tests.builders import hf_logprobs
from tests.running import (
    ASYNC,
    ROOT,
    USER_CODE,
    alive,
    artifacts_of,
    logged,
    mlflow_of,
    named_run,
    reward,
    rows,
    weights,
    write_rows,
)


@pytest.fixture(scope="module")
def completed_tasks():
    return []


@pytest.fixture(scope="module")
def smoke_run(train, completed_tasks):
    """With a socket that reaches this machine only."""

    def record(engine, real=BaseTaskRunEngine.log_finished_message):
        real(engine)
        if engine.state.is_completed():
            completed_tasks.append(engine.task_run.name)

    def connect(self, address, real=socket.socket.connect):
        assert isinstance(address, str) or address[0] == "127.0.0.1"
        return real(self, address)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", connect)
        patch.setattr(BaseTaskRunEngine, "log_finished_message", record)
        return train(recipe="smoke", charts=True)


def test_smoke_learns_with_no_network_and_its_engines_agree_after_every_sync(smoke_run):
    series = smoke_run.journal.series()
    rewards, accuracy = list(series["train/reward"].values()), series["validation/accuracy"]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2 and accuracy[15] > accuracy[0] + 0.2
    assert max(series["train/token_mult_prob_error"].values()) < 1.001
    assert [{row["weight_version"] for row in rows(smoke_run, step)} for step in (1, 2, 15)] == [{0}, {1}, {14}]


def test_the_ledger_has_every_sample_and_new_seeds_for_each(smoke_run):
    ledger = rows(smoke_run)
    assert len(ledger) == len({row["id"] for row in ledger}) == len({row["seed"] for row in ledger}) == 15 * 64
    end = AutoTokenizer.from_pretrained(smoke_run.tokenizer).eos_token_id
    for row in ledger:
        assert row["truncated"] == (row["finish_reason"] == "length") == (row["token_ids"][-1] != end)
        assert len(row["policy_logprobs"]) == row["length"] == len(row["token_ids"]) - row["turns"][0]["start"]


def test_mlflow_has_the_recipe_the_hashes_every_step_and_the_report(smoke_run):
    client, record = mlflow_of(smoke_run)
    assert record.info.status == "FINISHED" and record.data.params["grpo.overlong_filtering"] == "false"
    assert {"data_hash.train.digits-train", "reward_hash.math", "version.megatron-core"} <= record.data.tags.keys()
    assert record.data.tags["prefect.flow_run_id"] == smoke_run.manifest.prefect_run_id
    assert record.data.metrics["data/train/digits-train/rows"] == 180
    assert logged(smoke_run, "train/reward") == list(smoke_run.journal.series()["train/reward"].items())
    files = {file.path for file in client.list_artifacts(record.info.run_id)}
    assert files == {"recipe.yaml", "report.html", "masked_samples.json", "findings.json"}


def test_prefect_has_every_stage_as_a_task_and_a_summary(smoke_run, completed_tasks):
    with get_client(sync_client=True) as client:
        ours = artifacts_of(client, smoke_run.manifest.prefect_run_id)
    progress, summary = sorted(ours, key=lambda artifact: artifact.type, reverse=True)
    assert (progress.type, progress.data, progress.description) == ("progress", 100, "Step 15 of 15")
    assert "960 samples = 960 trained" in summary.data
    log = (smoke_run.logs / "flow.log").read_text()
    assert len(completed_tasks) == 15 * 10 + 12
    assert {"step 10: take snapshot", "step 10: write snapshot", "step 15: train policy"} <= set(completed_tasks)
    assert "step 15/15" in log and "prefect.task_runs: Finished in state Completed" not in log


def test_the_exported_model_gives_the_trainers_logprobs(train, cli, tmp_path):
    run = train("checkpointing={enabled: true, save_period: 1, keep_top_k: 2}")
    assert cli("export", run.path, tmp_path / "first", "--step", 1).status == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    for sample in samples_of(run.ledger.table(2))[:8]:
        expected = hf_logprobs(model, sample.token_ids, sample.positions).detach()
        np.testing.assert_allclose(sample.policy_logprobs, expected, atol=1e-4)
    assert cli("export", run.path, tmp_path / "last", "--json").json["step"] == 2
    assert AutoTokenizer.from_pretrained(tmp_path / "last").chat_template
    assert cli("export", run.path, tmp_path / "last").status == 2


@pytest.mark.slow
def test_two_environments_mix_in_their_shares_and_any_task_name_reaches_mlflow(train, tmp_path):
    digits = write_rows(tmp_path / "a.jsonl", [{"question": f"Say {n}", "answer": str(n)} for n in range(9)])
    letters = write_rows(tmp_path / "b.jsonl", [{"question": "A or B?", "answer": "A"}])
    first = f"{{data_path: {digits}, env_name: own, weight: 3, task_name: '数学 (v2)', split_validation_size: 2}}"
    second = f"{{data_path: {letters}, env_name: multiple_choice, weight: 1, task_name: '数学 [v2]'}}"
    run = train(f"data.train=[{first}, {second}]", "grpo.val_num_generations_per_prompt=2")
    for step in (1, 2):
        assert Counter(row["task"] for row in rows(run, step)) == {"数学 (v2)": 48, "数学 [v2]": 16}
    metrics = mlflow_of(run)[1].data.metrics
    per_task = sorted(value for name, value in metrics.items() if "数学" in name and name.endswith("/generated"))
    assert per_task == [16, 48] and "validation/pass_at_2" in metrics
    assert run.journal.series().keys() <= metrics.keys()


@pytest.mark.slow
def test_a_tool_environment_trains_with_a_reference_and_several_updates_a_step(train):
    tools = f"env.own={{function: null, tools: '{USER_CODE}:Counter'}}"
    run = train(
        tools,
        "grpo.num_prompts_per_step=2",
        "policy.train_global_batch_size=8",
        "loss_fn.reference_policy_kl_penalty=0.1",
    )
    assert all(row["reference_logprobs"] and not row["failure"] for row in rows(run))
    assert [value for _, value in logged(run, "train/num_valid_samples")] == [8, 8]


@pytest.mark.slow
@pytest.mark.parametrize("in_flight", [False, True])
def test_async_rollouts_run_ahead_by_no_more_than_their_limit(train, in_flight):
    limits = f"grpo.async_grpo={{max_trajectory_age_steps: 2, in_flight_weight_updates: {in_flight}}}"
    run = train(*ASYNC, limits, "grpo.max_num_steps=6", "grpo={use_dynamic_sampling: true, batch_multiplier: 2}")
    ledger = rows(run)
    assert {row["step"] - 1 - row["weight_version"] for row in ledger} in ({0, 1, 2}, {0, 1})
    assert max(value for _, value in logged(run, "train/avg_trajectory_age")) > 0
    assert len({row["seed"] for row in ledger}) == len(ledger)
    assert Counter(row["step"] for row in ledger if row["fate"] == "trained") == dict.fromkeys(range(1, 7), 64)
    assert all(row["dropped"] in ("surplus", "zero_variance") for row in ledger if row["fate"] != "trained")


def test_dynamic_sampling_that_cannot_fill_a_step_fails_with_its_samples_on_record(train):
    settings = "grpo={use_dynamic_sampling: true, dynamic_sampling_max_gen_batches: 1}"
    with pytest.raises(RunFailed, match="found only 0 of 8 groups"):
        train(reward("constant"), settings, "logger.mlflow.run_name=short")
    assert Counter(row["fate"] for row in rows(named_run("short"))) == {"dropped": 128}


def test_a_run_that_masks_everything_stops_with_the_cause_and_a_checkpoint(train):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(RunFailed, match=r"after 2 bad steps.*64 of them by env_flag"):
        train(reward("flags_everything"), "guards.patience=2", "grpo.max_num_steps=9", "logger.mlflow.run_name=masked")
    run = named_run("masked")
    assert (run.status, mlflow_of(run)[1].info.status) == ("failed", "FAILED")
    assert [checkpoint.progress.step for checkpoint in run.checkpoints.all()] == [2]
    assert logged(run, "train/skipped_empty_updates") == [(1, 1), (2, 1)] and not logged(
        run, "train/token_mult_prob_error"
    )
    assert set(alive(psutil.Process().children(recursive=True))) <= set(before)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("flags_everything", "64 of its 64 samples were masked by env_flag"),
        ("grader_is_down", "masked by rollout_failed, most often with: ConnectionError: no route"),
    ],
)
def test_a_run_that_trained_on_nothing_fails_with_the_cause_however_short_it_is(train, tmp_path, name, cause):
    (tmp_path / "down.py").write_text("def grader_is_down(completion, row):\n    raise ConnectionError('no route')\n")
    function = reward(name) if name == "flags_everything" else f"env.own.function={tmp_path}/down.py:{name}"
    with pytest.raises(RunFailed, match=f"No sample of this run was trained on.*{cause}"):
        train(function, "grpo.max_num_steps=1", f"logger.mlflow.run_name={name}")
    run = named_run(name)
    assert run.status == "failed" and not run.final.exists()


def test_a_run_whose_rewards_never_differ_says_that_it_learned_nothing(train, caplog):
    train(reward("constant"), "grpo.max_num_steps=1")
    assert any("It learned nothing" in line for line in caplog.messages)


def test_a_validation_that_fails_says_why_its_accuracy_is_zero(train, tmp_path, caplog):
    rows = [{"question": "Say one", "target": "1"}, {"question": "Say two", "answer": "never"}]
    held_out = write_rows(tmp_path / "held-out.jsonl", rows)
    run = train(f"data.validation={{data_path: {held_out}}}", "grpo={max_num_steps: 1, val_at_start: false}")
    assert logged(run, "validation/accuracy") == [(1, 0)]
    assert any("validation samples have no reward" in line and "KeyError" in line for line in caplog.messages)


@pytest.mark.slow
def test_a_non_finite_gradient_is_skipped_and_counted(train, monkeypatch):
    still = train("policy.megatron_cfg.optimizer.lr=0.0")
    monkeypatch.setattr(megatron.PolicyLoss, "_surrogate", lambda self: self.current * np.nan)
    run = train()
    assert logged(run, "train/skipped_non_finite_updates") == [(1, 1), (2, 1)] and weights(run) == weights(still)


def test_a_missed_sync_stops_the_run(train, monkeypatch):
    monkeypatch.setattr(Engines, "sync", lambda self, version, real=Engines.sync, **_: version or real(self, version))
    with pytest.raises(RunFailed, match="the generator has version 0, not 1"):
        train()


def test_the_probe_catches_a_wrong_weight_mapping(train, monkeypatch):
    def scrambled(weights, real=megatron.WeightMap.export):
        return ((name, tensor.flip(0) if "v_proj" in name else tensor) for name, tensor in real(weights))

    monkeypatch.setattr(megatron.WeightMap, "export", scrambled)
    with pytest.raises(RunFailed, match="disagree on the same weights"):
        train()


def test_another_architecture_is_refused_by_name_and_leaves_no_run(train, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    before = len(all_runs())
    with pytest.raises(BadInput, match="has the architecture gpt2"):
        train(f"policy.model_name={tmp_path}")
    assert len(all_runs()) == before


def test_secrets_reach_neither_the_folder_nor_mlflow(train, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADER_TOKEN", secret := "hunter2-hunter2")
    code = (
        "import os\ndef f(completion, row):\n    assert row['answer'] > '4', os.environ['GRADER_TOKEN']\n    return 1"
    )
    (tmp_path / "leaky.py").write_text(code)
    run = train(f"env.own.function={tmp_path}/leaky.py:f", "logger.mlflow.tags={note: '${oc.env:GRADER_TOKEN}'}")
    assert {row["failure"] for row in rows(run)} == {None, "AssertionError: ***"}
    assert secret not in str(mlflow_of(run)[1].to_dictionary())
    assert [file for file in run.path.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()] == []


def test_the_loop_is_under_100_lines():
    assert len(Path(ROOT, "flows/grpo.py").read_text().splitlines()) < 100
