"""Each folder in `formats/` was written by a release. It is never changed, and must work with every later one."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from rl_core.store.folder import RunFolder
from rl_core.store.manifest import FORMAT_VERSION
from tests.running import rows, weights

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    """Two steps of `smoke` on `rows.csv`, with overlong_filtering on and a checkpoint after the second."""
    with tarfile.open(FORMATS / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return RunFolder(next(tmp_path.glob("*/manifest.json")).parent)


def test_it_is_explained_replayed_and_reported(cli, stored):
    books = cli("explain", stored.path, "--reason", "masked", "--json").json
    assert books["total"] == {"generated": 128, "trained": 122, "masked": {"overlong": 6}, "dropped": {}}
    assert books["samples"][0]["passages"][0]["text"].startswith("<|user|>")
    steps = cli("replay", stored.path, "--json").json["steps"]
    assert sum(len(step["masked"]) for step in steps) == 6
    assert max(step["largest_advantage_change"] for step in steps) < 1e-12
    assert cli("report", stored.path).status == 0


def test_its_checkpoint_holds_its_final_weights(cli, stored, tmp_path):
    assert cli("export", stored.path, tmp_path / "model", "--step", 2).status == 0
    exported, final = (
        AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (tmp_path / "model", stored.final)
    )
    assert all(exported[name].equal(tensor) for name, tensor in final.items())


def test_it_resumes_as_the_same_run(train, stored, tmp_path):
    before, old = rows(stored), weights(stored)
    run = train(f"data.train.data_path={tmp_path}/rows.csv", "grpo.max_num_steps=3", resume=stored)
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
