"""Each archive in `formats/` is from an earlier Winnow. It never changes, and every later one must open it.

A `.tar.xz` holds a run. A `.tar.gz` holds only a trainer's checkpoint, which the trainer's own tests load.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM

from rl_core.config.loading import load_recipe
from rl_core.envs.registry import GRADER_VERSIONS
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import FORMAT_VERSION
from tasks.runtime.messages import MARK
from tests.running import rows, weights

FORMATS = Path(__file__).with_name("formats")


def unpack(archive, folder):
    """Each archive has two steps of `smoke` on `rows.csv`, with overlong_filtering on and a checkpoint at the end."""
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return RunFolder(next(folder.glob("*/manifest.json")).parent)


@pytest.fixture(params=sorted(FORMATS.glob("*.tar.xz")), ids=lambda archive: archive.name.removesuffix(".tar.xz"))
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


def resume(train, run, steps):
    return train(f"data.train.data_path={run.path.parent}/rows.csv", f"grpo.max_num_steps={steps}", resume=run)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING" and hasattr(record, MARK)]


def test_every_format_has_an_archive():
    versions = {int(re.match(r"\d+", archive.name)[0]) for archive in FORMATS.iterdir()}
    assert versions == set(range(1, FORMAT_VERSION + 1))


def test_a_run_of_the_first_release_is_listed_read_exported_and_resumed_without_a_warning(
    train, cli, tmp_path, monkeypatch, caplog
):
    """The graders have changed since, which the next test covers. Here they keep that release's version."""
    monkeypatch.setitem(GRADER_VERSIONS, "math", 1)
    run = unpack(FORMATS / "1-9cced9c.tar.xz", tmp_path / "runs")
    with monkeypatch.context() as patch:
        patch.setenv("WINNOW_HOME", str(tmp_path))
        (listed,) = cli("runs", "--json").json["runs"]
        assert (listed["run_id"], listed["status"], listed["steps"]) == (run.path.name, "finished", 2)
        for arguments in (["explain", "latest"], ["replay", "latest"], ["export", "latest", tmp_path / "model"]):
            done = cli(*arguments)
            assert (done.status, done.err) == (0, "")
    assert resume(train, run, steps=3).ledger.steps() == [1, 2, 3]
    assert warnings_in(caplog) == []


@pytest.mark.slow
def test_a_run_of_the_first_release_warns_once_that_its_grader_has_changed(train, tmp_path, caplog):
    run = unpack(FORMATS / "1-9cced9c.tar.xz", tmp_path)
    for steps in (3, 4):
        resume(train, run, steps)
    assert warnings_in(caplog) == ["The built-in grader of env.math has changed since this run began."]


def test_it_keeps_its_rules_when_it_is_resumed_with_a_recipe_that_leaves_them_out(train, tmp_path):
    run = unpack(FORMATS / "1-2e14cdc.tar.xz", tmp_path)
    settings = (
        f"data={{train: {tmp_path}/rows.csv, validation: null}}",
        "grpo={overlong_filtering: true, max_num_steps: 3}",
    )
    assert train(*settings, recipe="smoke", resume=run).path == run.path
    recipe = load_recipe(run.settings)
    assert (recipe.data.rules_version, recipe.env.math.on_error) == (1, "mask")
    assert recipe.grpo.adv_estimator.std_of == "others" and run.ledger.steps() == [1, 2, 3]


def test_it_is_explained_replayed_and_reported(cli, stored):
    explained = cli("explain", stored.path, "--reason", "masked", "--json").json
    assert explained["total"] == {"generated": 128, "trained": 122, "masked": {"overlong": 6}, "dropped": {}}
    assert explained["samples"][0]["passages"][0]["text"].startswith("<|user|>")
    steps = cli("replay", stored.path, "--json").json["steps"]
    assert sum(len(step["masked"]) for step in steps) == 6
    assert max(step["largest_advantage_change"] for step in steps) < 1e-12
    assert cli("audit", stored.path, "--json").json["findings"][-1]["examples"][0]["prompt"].startswith("<|user|>")
    assert cli("report", stored.path).status == 0


def test_its_checkpoint_holds_its_final_weights(cli, stored, tmp_path):
    assert cli("export", stored.path, tmp_path / "model", "--step", 2).status == 0
    exported, final = (
        AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (tmp_path / "model", stored.final)
    )
    assert all(exported[name].equal(tensor) for name, tensor in final.items())


def test_it_resumes_as_the_same_run(train, stored):
    before, old = rows(stored), weights(stored)
    run = resume(train, stored, steps=3)
    assert (run.path, run.ledger.steps()) == (stored.path, [1, 2, 3]) and weights(run) != old
    assert list(map(repr, rows(run)[:128])) == list(map(repr, before))
    assert not {row["seed"] for row in before} & {row["seed"] for row in rows(run, 3)}


@pytest.mark.parametrize("name", ["explain", "replay", "report"])
def test_a_newer_format_is_refused(cli, stored, name):
    (stored.path / "manifest.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    assert "A newer Winnow wrote it" in (done := cli(name, stored.path)).err and done.status == 2


def test_a_damaged_ledger_file_is_named(cli, stored):
    shutil.copy(stored.recipe_file, stored.path / "ledger/step-000002.parquet")
    assert "step-000002.parquet is damaged" in (done := cli("explain", stored.path)).err and done.status == 2


def test_a_lora_run_that_excluded_by_last_names_keeps_its_adapters(stored):
    settings = yaml.safe_load((stored.path / "recipe.yaml").read_text())
    settings["policy"].setdefault("megatron_cfg", {})["peft"] = {"enabled": True, "exclude_modules": ["*.layers.0.*"]}
    (stored.path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    assert not load_recipe(RunFolder(stored.path).settings).policy.megatron_cfg.peft.match_paths


def test_a_stored_warning_about_decimal_commas_is_kept(tmp_path):
    run = unpack(FORMATS / "1-2e14cdc.tar.xz", tmp_path)
    fields = json.loads((run.path / "manifest.json").read_text())
    fields["datasets"][0]["first_ambiguous_answer"] = 7
    (run.path / "manifest.json").write_text(json.dumps(fields))
    assert any("line 7: an answer such as 0,5" in warning for warning in run.manifest.datasets[0].warnings())
