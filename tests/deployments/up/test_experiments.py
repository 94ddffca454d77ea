"""Deployed flows that start other runs."""

import json
import re

import psutil
import pytest

from tests.deployments.up.runs import ENDLESS, events_of, runs_of, training_of
from tests.running import SHORT, until

pytestmark = pytest.mark.deployed


@pytest.mark.verify
def test_a_deployed_nightly_runs_side_by_side_and_one_crash_fails_one_recipe(up):
    recipes = [{"name": name, "recipe": "smoke", "overrides": SHORT} for name in ("first", "second", "third")]
    recipes[1]["overrides"] = ENDLESS
    (up.project / "three.yaml").write_text(json.dumps({"recipes": recipes}))
    flow_run = up.start("nightly/cpu", suite="three.yaml")
    second = until(lambda: [run.id for run in runs_of(up, "grpo/cpu") if run.name == "second"], 240, 1)[0]
    training_of(up, second)
    min(up.processes_of(second), key=psutil.Process.create_time).kill()
    assert re.search(r"failed 1 of 3 checks. The first is second: .* is Crashed", up.ending(flow_run).message)
    first, third = (next(run for run in runs_of(up, "grpo/cpu") if run.name == name) for name in ("first", "third"))
    assert third.start_time < first.end_time
    assert until(lambda: events_of(up, flow_run, "winnow.nightly.regression"), 60, 1)


@pytest.mark.verify
def test_a_deployed_sweep_trains_side_by_side_and_a_deployed_evaluation_reads_its_run(up):
    flow_run = up.start(
        "sweep/cpu", recipe="smoke", vary=["grpo.overlong_filtering=false,true"], seeds=1, overrides=SHORT
    )
    assert (state := up.ending(flow_run)).is_completed(), state.message
    (file,) = up.home.glob("sweeps/*/sweep.json")
    runs = json.loads(file.read_text())["runs"]
    children = [up.client.read_flow_run(run["flow_run_id"]) for run in runs]
    assert max(child.start_time for child in children) < min(child.end_time for child in children)

    flow_run = up.start("eval/cpu", recipe="smoke", model=runs[0]["run_dir"], samples=2)
    assert (state := up.ending(flow_run)).is_completed(), state.message
    (file,) = up.home.glob("evaluations/*/evaluation.json")
    assert json.loads(file.read_text())["models"][0]["mlflow"]["tracking_uri"] == up.mlflow_url
