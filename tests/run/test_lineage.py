"""What the names of other runs mean to a run that has begun."""

import pytest

from flows import stages
from rl_core import BadInput
from rl_core.analysis.regrade.changes import keep
from rl_core.run.resume import ResumePlan, changed_settings, recipe_for, rewind
from rl_core.store.code import KeptCode
from rl_core.store.folder import new_run
from rl_core.store.ledger import Ledger
from rl_core.store.manifest import Manifest

REPLIES = ["data.train.run=latest", "data.train.query=SELECT id FROM samples"]


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("WINNOW_HOME", str(tmp_path))


def begin(*overrides, **fields):
    """Writes the folder of a run that has not trained."""
    recipe = recipe_for("smoke", overrides, None)
    run = new_run()
    run.write_recipe(recipe)
    unused = dict.fromkeys(["host", "hardware", "precision", "backend"], "") | {"versions": {}, "reward_hashes": {}}
    run.write_manifest(Manifest(run_id=run.path.name, name="smoke", datasets=[], **unused, **fields))
    return run


@pytest.mark.parametrize("name", ["latest", "latest@best", "20270101-000000", "20270101-000000-abcdef@7"])
def test_a_run_that_starts_again_keeps_the_weights_that_a_name_gave_it(tmp_path, name):
    weights = tmp_path / "exports" / "20270101-000000-abcdef-step-000007"
    weights.mkdir(parents=True)
    run = begin(f"policy.model_name={weights}", models_from={"policy.model_name": "20270101-000000-abcdef@7"})
    overrides = [f"policy.model_name={name}"]
    assert changed_settings(recipe_for("smoke", overrides, run), run) == []
    assert changed_settings(recipe_for(None, overrides, run, again=True), run) == []
    with pytest.raises(BadInput, match="There is no run"):
        recipe_for("smoke", ["policy.model_name=20270101-000000-abcdef@8"], run)


def test_a_models_folder_with_a_recipe_of_its_own_is_no_run(tmp_path):
    (tmp_path / "recipe.yaml").write_text("quant_stage: {}")
    assert recipe_for("smoke", [f"policy.model_name={tmp_path}"], None).policy.model_name == str(tmp_path)


def test_the_latest_runs_replies_stay_that_runs():
    source = begin()
    run = begin(*REPLIES)
    for recipe in (recipe_for(None, [], run), recipe_for("smoke", REPLIES, run)):
        assert recipe.data.train[0].run == source.path.name
    with pytest.raises(BadInput, match="could mean other replies for each"):
        recipe_for("smoke", [*REPLIES, "logger.mlflow.tags={winnow.trial: a}"], None)


def test_a_finished_stage_is_skipped_without_a_checkpoint_and_whatever_has_changed(monkeypatch):
    warnings = []
    monkeypatch.setattr(stages, "say", print)
    monkeypatch.setattr(stages, "warn", warnings.append)
    stages._skip(begin(status="finished"), {"recipe": "smoke", "overrides": ["data.shuffle=false"]})
    assert warnings == ["It is not trained again, although it now has another data.shuffle."]


def test_a_regrade_is_as_open_as_its_run_and_is_undone_with_its_steps(tmp_path):
    run = begin()
    scratch = Ledger(tmp_path / "scratch")
    scratch.folder.mkdir(mode=0o700)
    scratch.path(1).touch()
    keep(run, scratch)
    assert (run.regraded.steps(), run.regraded.folder.stat().st_mode) == ([1], run.path.stat().st_mode)
    rewind(ResumePlan(run, run))
    assert run.regraded.steps() == []


def test_the_copy_of_a_private_file_is_private(tmp_path):
    file = tmp_path / "keys.py"
    file.touch(0o600)
    code = KeptCode(tmp_path / "code")
    code.write({"env.judge": {file: b"KEY = 'made-up'"}})
    assert code.copy_of("env.judge", file).stat().st_mode & 0o777 == 0o600
