"""Samples whose advantage does not reach the gradient."""

import subprocess

import pytest

from rl_core.step.schedule import PLAIN
from tasks.training import finish_passes
from tests.running import ASYNC, SHORT, WINNOW, reward, rows
from tests.step.scripted import ScoringNan

pytestmark = pytest.mark.slow

FAST = (*SHORT, reward("by_length"), "policy.megatron_cfg.optimizer.lr=2e-3", "guards.max_logprob_error=null")
BOUNDS = "truncated_importance_sampling_ratio_min: 0.95, truncated_importance_sampling_ratio: 1.05"


def test_samples_that_the_loss_zeroes_are_named_and_counted(trained, cli):
    run = trained("smoke", *FAST, *ASYNC, f"loss_fn={{truncated_importance_sampling_type: seq-mask-tis, {BOUNDS}}}")
    expected = []
    for row in rows(run):
        gap = (sum(row["policy_logprobs"]) - sum(row["generation_logprobs"])) / row["length"]
        if row["advantages"][0] and not 0.95 <= 2.718281828**gap <= 1.05:
            expected.append(row["id"])
    assert expected and [row["id"] for row in rows(run) if row["no_gradient"] == "seq-mask-tis"] == expected
    assert sum(run.journal.series()["train/zeroed/seq-mask-tis/samples"].values()) == len(expected)
    explained = cli("explain", run.path, "--reason", "no_gradient", "--limit", 999, "--json").json
    assert explained["no_gradient"] == {"seq-mask-tis": len(expected)}
    assert [sample["id"] for sample in explained["samples"]] == expected
    assert f"{len(expected)} of the trained samples had an advantage and no policy" in cli("explain", run.path).out


def test_clipped_tokens_are_counted(trained, cli):
    run = trained("smoke", *FAST, "grpo.max_num_steps=1", "policy.train_global_batch_size=16")
    tokens = [row["zeroed_tokens"] for row in rows(run)]
    assert not any(tokens[:16]) and 0 < sum(tokens) == run.journal.series()["train/zeroed/ratio_clip/tokens"][1]
    assert cli("explain", run.path, "--json").json["tokens"]["zeroed"] == sum(tokens)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_leaves_the_commands_own_status(gated_run, form):
    with subprocess.Popen([WINNOW, "explain", gated_run.path, *form], stdout=-1, stderr=-1) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.verify
def test_a_run_that_ends_on_a_closed_pipe_has_its_own_status(prefect_server):
    with subprocess.Popen([WINNOW, "train", "smoke", *SHORT], stdout=-1, stderr=-1) as process:
        process.stdout.close()
        assert b"BrokenPipe" not in process.stderr.read() and process.wait() == 0


def test_a_masked_sample_that_is_scored_as_nan_leaves_the_gradient_that_of_the_plain_schedule(trained, monkeypatch):
    def spoiling_truncated_samples(passes, samples):
        spoiled[:] = [one for one in samples if one.truncated]
        return finish_passes(passes, samples)

    spoiled = []
    monkeypatch.setattr("flows.grpo.finish_passes", spoiling_truncated_samples)
    monkeypatch.setattr("rl_core.run.engines.Engines.for_training", lambda self: ScoringNan(self._trainer, spoiled))
    gates = "grpo={max_num_steps: 1, overlong_filtering: true, exclude_from_baseline: [non_finite]}"
    early = trained("smoke", *SHORT, gates)
    monkeypatch.setattr("rl_core.run.starting.choose_schedule", lambda *_, **__: PLAIN)
    plain = trained("smoke", *SHORT, gates)
    assert any(row["non_finite_fired"] for row in rows(early))
    assert [row["advantages"] for row in rows(early)] == [row["advantages"] for row in rows(plain)]
    early_norm, plain_norm = (run.journal.series()["train/grad_norm"][1] for run in (early, plain))
    assert early_norm == pytest.approx(plain_norm, rel=1e-5)
