"""The faults here are planted by the tests. The product has no switch for them."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import psutil
import pytest
import yaml

from rl_core.algorithm import advantages, updates
from rl_core.cluster.layout import gpus_of_flow
from rl_core.cluster.project import commit_of, commits_between
from rl_core.config.loading import BUNDLED, load_recipe
from rl_core.errors import BadInput
from rl_core.experiments.nightly.suite import load_suite
from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.samples import gates
from rl_core.store.folder import RunFolder
from tasks import training
from tests.running import SHORT, mlflow_of, named_run, until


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


@pytest.fixture
def in_this_process(monkeypatch):
    """A planted fault would not reach a recipe's own process."""
    from flows.in_turn import as_subflow

    monkeypatch.setattr("flows.nightly.in_own_process", lambda child, log: as_subflow(child))


def failures(night):
    return {(check.recipe, check.check): check.detail for check in night.checks if not check.passed}


def write_suite(folder, **suite):
    (folder / "suite.yaml").write_text(json.dumps(suite))
    return folder / "suite.yaml"


@pytest.mark.verify
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.usefixtures("in_this_process")
def test_the_smoke_suite_passes_on_healthy_code(nightly, seed):
    assert failures(nightly("smoke", f"grpo.seed={seed}")) == {}


@pytest.mark.verify
@pytest.mark.usefixtures("in_this_process")
def test_the_suite_of_objectives_passes_on_healthy_code(nightly):
    assert failures(nightly("objectives")) == {}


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


@pytest.mark.long
@pytest.mark.parametrize(
    ("plant", "recipe", "caught_by"),
    [
        (skip_sync, "grpo", "token_mult_prob_error"),
        (flip_sign, "grpo", "train/reward"),
        (never_mask, "gates", "overlong/masked"),
        (mask_in_the_counts_only, "gates", "num_valid_samples"),
    ],
)
@pytest.mark.usefixtures("in_this_process")
def test_the_smoke_suite_fails_on_a_planted_fault(nightly, monkeypatch, tmp_path, plant, recipe, caught_by):
    suite = yaml.safe_load((BUNDLED / "suites/smoke.yaml").read_text())
    suite["recipes"] = [entry for entry in suite["recipes"] if entry["name"] == recipe]
    (tmp_path / "unreliable.py").write_bytes((BUNDLED / "suites/unreliable.py").read_bytes())
    plant(monkeypatch)
    night = nightly(write_suite(tmp_path, **suite), "guards.max_logprob_error=null")
    assert any(caught_by in check for _, check in failures(night))


def test_a_misspelt_metric_is_refused_before_any_training(prefect_server, tmp_path):
    from flows.nightly import nightly

    suite = write_suite(tmp_path, recipes=[{"recipe": "smoke", "checks": ['max(data["train/rewad"]) > 0']}])
    with pytest.raises(BadInput, match=r"no metric train/rewad\. Did you mean train/reward\?"):
        nightly(str(suite), [])


@pytest.mark.slow
def test_a_kill_a_time_out_and_a_missing_metric_fail_and_the_other_recipes_still_run(nightly, tmp_path):
    def kill_second_recipe():
        until(lambda: named_run("killed"), pause=0.5)
        family = psutil.Process().children(recursive=True)
        max((each for each in family if "deployments.cli" in each.cmdline()[:4]), key=psutil.Process.create_time).kill()

    checks = ['max(data["train/reward"]) > 0', 'max(data["train/reward_info/absent"]) > 0']
    recipes = [
        {"name": "lacks data", "recipe": "smoke", "overrides": ["data.train=absent.csv"]},
        {"name": "killed", "recipe": "smoke"},
        {"name": "slow", "recipe": "smoke", "timeout_s": 1},
        {"name": "runs", "recipe": "smoke", "checks": checks},
    ]
    with ThreadPoolExecutor() as threads:
        killing = threads.submit(kill_second_recipe)
        night = nightly(write_suite(tmp_path, recipes=recipes), *SHORT)
    killing.result()
    found = failures(night)
    assert "killed by SIGKILL" in found.pop(("killed", "the run finishes"))
    assert found.pop(("runs", checks[1])).startswith("the run has no metric train/reward_info/absent.")
    assert found == {
        ("lacks data", "the run finishes"): f"{tmp_path}/absent.csv: no such file.",
        ("slow", "the run finishes"): "It passed its time-out of 1 s.",
    }
    junit = ElementTree.parse(night.folder / "junit.xml")
    assert (len(junit.findall(".//testcase")), len(junit.findall(".//failure"))) == (6, 4)
    client, record = mlflow_of(RunFolder(night.runs["runs"]))
    parent = client.get_run(record.data.tags["mlflow.parentRunId"])
    assert (parent.info.status, parent.data.metrics["nightly/failed"]) == ("FAILED", 4)
    assert {file.path for file in client.list_artifacts(parent.info.run_id)} == {"junit.xml", "checks.json"}


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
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


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_a_regression_names_the_commits_since_the_last_good_night(nightly, monkeypatch, tmp_path):
    def commit(subject, least_reward):
        write_suite(tmp_path, recipes=[{"recipe": "smoke", "checks": [f'max(data["train/reward"]) >= {least_reward}']}])
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "--quiet", "--allow-empty", "-m", subject], check=True)
        return commit_of(tmp_path)

    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    monkeypatch.setenv("WINNOW_PROJECT", str(tmp_path))
    good = commit("Begin", 0)
    assert nightly(tmp_path / "suite.yaml", *SHORT).passed
    commit("Tidy up", 0)
    bad = commit("Ask for too much", 2)
    commits = nightly(tmp_path / "suite.yaml", *SHORT).summary().splitlines()[2:]
    assert [line.split(maxsplit=1)[1] for line in commits] == ["Ask for too much", "Tidy up"]
    assert commits_between(tmp_path / "elsewhere", tmp_path.as_uri(), good, bad) == [line.strip() for line in commits]


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_a_retry_trains_only_the_recipe_that_failed(prefect_server, monkeypatch, tmp_path):
    from flows.nightly import nightly

    def fail_once(*arguments, real=training.train_batch):
        calls.append(1)
        assert len(calls) != 3
        return real(*arguments)

    calls = []
    monkeypatch.setattr(training, "train_batch", fail_once)
    suite = write_suite(tmp_path, recipes=[{"name": name, "recipe": "smoke"} for name in "ab"])
    night = nightly.with_options(retries=1)(str(suite), list(SHORT))
    assert night.passed and len(calls) == 5 and len(set(night.runs.values())) == 2


def test_each_recipe_of_the_gpu_suite_asks_for_its_own_gpus(monkeypatch):
    monkeypatch.setenv("GYM_PYTHON", "python")
    counts = {entry.label: gpus_of_flow(load_recipe(entry.recipe, entry.overrides)) for entry in load_suite("gpu")}
    assert (counts["qwen3-0.6b"], counts["qwen3-0.6b-async"], counts["qwen3-8b"]) == (1, 2, 8)
