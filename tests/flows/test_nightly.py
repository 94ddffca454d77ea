"""The faults here are planted by the tests. The product has no switch for them."""

import json
import time
from xml.etree import ElementTree

import pytest
import yaml

from rl_core.algorithm import advantages, updates
from rl_core.config.loading import BUNDLED
from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.samples import gates
from rl_core.store.folder import RunFolder
from tasks import training
from tests.running import SHORT, mlflow_of


@pytest.fixture(scope="module")
def nightly(prefect_server):
    from flows.nightly import NightFailed, nightly

    def run(suite, *overrides):
        state = nightly(str(suite), list(overrides), return_state=True)
        outcome = state.result(raise_on_failure=False)
        night = outcome.night if isinstance(outcome, NightFailed) else outcome
        assert state.is_completed() == night.passed
        return night

    return run


def failures(night):
    return {(check.recipe, check.check): check.detail for check in night.checks if not check.passed}


def write_suite(folder, **suite):
    (folder / "suite.yaml").write_text(json.dumps(suite))
    return folder / "suite.yaml"


@pytest.mark.verify
@pytest.mark.parametrize("seed", range(5))
def test_the_smoke_suite_passes_on_healthy_code(nightly, seed):
    assert failures(nightly("smoke", f"grpo.seed={seed}")) == {}


def skip_sync(patch):
    patch.setattr(EmbeddedGenerator, "_copy", lambda self, weights: None)


def flip_sign(patch):
    patch.setattr(advantages, "_against_group", lambda *given, real=advantages._against_group: -real(*given))


def never_mask(patch):
    patch.setattr(gates.Reading, "masks", property(lambda self: self.fired & False))


def mask_in_the_counts_only(patch):
    def update(batch, numbers, real=updates._update):
        return real(batch, [row for row, sample in enumerate(batch.samples) if sample.has_reward])

    patch.setattr(updates, "_update", update)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "recipe", "caught_by"),
    [
        (skip_sync, "grpo", "token_mult_prob_error"),
        (flip_sign, "grpo", "train/reward"),
        (never_mask, "gates", "overlong/masked"),
        (mask_in_the_counts_only, "gates", "num_valid_samples"),
    ],
)
def test_the_smoke_suite_fails_on_a_planted_fault(nightly, monkeypatch, tmp_path, plant, recipe, caught_by):
    suite = yaml.safe_load((BUNDLED / "suites/smoke.yaml").read_text())
    suite["recipes"] = [entry for entry in suite["recipes"] if entry["name"] == recipe]
    (tmp_path / "unreliable.py").write_bytes((BUNDLED / "suites/unreliable.py").read_bytes())
    plant(monkeypatch)
    night = nightly(write_suite(tmp_path, **suite), "guards.max_logprob_error=null")
    assert any(caught_by in check for _, check in failures(night))


@pytest.mark.slow
def test_a_crash_a_time_out_and_a_missing_metric_fail_and_the_other_recipes_still_run(nightly, monkeypatch, tmp_path):
    def hang_once(trainer, batch, held, recipe, real=training.train_batch):
        time.sleep(600 * (recipe.grpo.seed == 1))
        return real(trainer, batch, held, recipe)

    monkeypatch.setattr(training, "train_batch", hang_once)
    checks = ['max(data["train/reward"]) > 0', 'max(data["train/rewad"]) > 0']
    recipes = [
        {"name": "crashes", "recipe": "smoke", "overrides": ["data.train=absent.csv"]},
        {"name": "hangs", "recipe": "smoke", "overrides": ["grpo.seed=1"], "timeout_s": 15},
        {"name": "runs", "recipe": "smoke", "checks": checks},
    ]
    night = nightly(write_suite(tmp_path, recipes=recipes), *SHORT)
    assert list(failures(night).items()) == [
        (("crashes", "the run finishes"), f"{tmp_path}/absent.csv: no such file."),
        (("hangs", "the run finishes"), "It passed its time-out of 15 s."),
        (("runs", checks[1]), "the run has no metric train/rewad. Did you mean train/reward?"),
    ]
    junit = ElementTree.parse(night.folder / "junit.xml")
    assert (len(junit.findall(".//testcase")), len(junit.findall(".//failure"))) == (5, 3)
    client, record = mlflow_of(RunFolder(night.runs["runs"]))
    parent = client.get_run(record.data.tags["mlflow.parentRunId"])
    assert (parent.info.status, parent.data.metrics["nightly/failed"]) == ("FAILED", 3)
    assert {file.path for file in client.list_artifacts(parent.info.run_id)} == {"junit.xml", "checks.json"}


@pytest.mark.slow
def test_only_passing_nights_make_a_baseline_and_a_run_can_be_pinned(nightly, monkeypatch, tmp_path):
    def night(**watched):
        entry = {"recipe": "smoke", "compare": [{"metric": "train/grad_norm", **watched}]}
        return nightly(
            write_suite(tmp_path, recipes=[entry]), *SHORT, "grpo={max_num_steps: 1, num_prompts_per_step: 3}"
        )

    healthy = [night() for _ in range(5)]
    assert all("no baseline" in earlier.checks[-1].detail for earlier in healthy)
    monkeypatch.setattr(advantages, "_against_group", lambda *given, real=advantages._against_group: real(*given) / 2)
    for _ in range(2):
        (detail,) = failures(night()).values()
        assert "from 5 nights" in detail
    (detail,) = failures(night(pinned_run=RunFolder(healthy[0].runs["smoke"]).mlflow.run_id)).values()
    assert "from the pinned run" in detail
