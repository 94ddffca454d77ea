"""Deployed runs: how they start, fail, stop and go on."""

import json
import re
import subprocess
from pathlib import Path
from pkgutil import resolve_name

import psutil
import pytest
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.states import Cancelling, Suspended

from tests.deployments.up.runs import ENDLESS, events_of, runs_of, training_of
from tests.running import ASYNC, SHORT, alive, logged, mlflow_of, rows, until

pytestmark = pytest.mark.deployed

RELEASED = sorted(Path(__file__).parent.with_name("released").glob("*.json"))


HOLDING_REWARD = """
import time
from pathlib import Path

def score(completion, row):
    while Path(__file__).with_name("hold").exists():
        Path(__file__).with_name("held").touch()
        time.sleep(0.1)
    return len(completion)
"""


def states_of_task(up, flow_run, name):
    of_run, named = FlowRunFilter(id={"any_": [flow_run]}), TaskRunFilter(name={"any_": [name]})
    return [each.state_name for each in up.client.read_task_runs(flow_run_filter=of_run, task_run_filter=named)]


@pytest.mark.parametrize("release", RELEASED, ids=lambda file: file.stem)
def test_a_deployment_that_a_release_registered_still_runs(up, release):
    """The file holds what the release's `winnow up` stored on its server. Only the site's paths are replaced."""
    registered = json.loads(release.read_text())
    for name, stored in registered.items():
        flow = resolve_name(stored["entrypoint"])
        assert flow.name == name.partition("/")[0]
        assert stored["parameter_openapi_schema"]["properties"].keys() <= flow.parameters.properties.keys()

    stored = registered["grpo/cpu"] | {"name": release.stem}
    stored["job_variables"]["env"] |= {"WINNOW_HOME": str(up.home), "WINNOW_PROJECT": str(up.project)}
    stored["job_variables"]["env"] |= {"MLFLOW_TRACKING_URI": up.mlflow_url}
    up.client.create_deployment(up.client.create_flow_from_name("grpo"), **stored)
    flow_run = up.start(f"grpo/{release.stem}", recipe="smoke", overrides=list(SHORT))
    assert (state := up.ending(flow_run)).is_completed(), state.message
    assert logged(up.folder_of(flow_run), "train/samples/trained") == [(1, 64), (2, 64)]


@pytest.mark.long
def test_a_users_own_recipe_data_and_reward_from_git_and_its_retry(up, tmp_path):
    (tmp_path / "mine.csv").write_text("Question;Answer\n" + "".join(f"Say {n};{n}\n" for n in range(10)))
    (tmp_path / "score.py").write_text(
        "import os\ndef score(completion, row):\n"
        f"    if not os.path.exists('{tmp_path}/up'):\n        raise ConnectionError('the grader is down')\n"
        "    return len(completion)\n"
    )
    (tmp_path / "mine.yaml").write_text(
        "defaults: smoke\ndata: {train: mine.csv, validation: null}\nenv: {mine: {function: 'score.py:score'}}\n"
        "grpo: {max_num_steps: 3}\nguards: {patience: 2}\n"
    )
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add a project"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    flow_run = up.start("grpo/cpu", {"env": {"WINNOW_PROJECT": tmp_path.as_uri()}}, recipe="mine.yaml")
    assert "64 of them by rollout_failed" in up.ending(flow_run).message
    link = up.folder_of(flow_run).mlflow.run_id
    (event,) = until(lambda: events_of(up, flow_run, "winnow.guard.tripped"), 60, 1)
    assert event["payload"]["step"] == 2

    (tmp_path / "up").touch()
    # Prefect marks a retry as Crashed if the failed attempt's process exits after it was asked for.
    until(lambda: not up.processes_of(flow_run), 120)
    assert up.prefect("flow-run", "retry", flow_run).status == 0
    assert up.ending(flow_run).is_completed()
    run = up.folder_of(flow_run)
    assert run.mlflow.run_id == link and logged(run, "train/samples/trained") == [(1, 0), (2, 0), (3, 64)]


@pytest.mark.verify
def test_the_logprob_gate_masks_in_a_deployed_asynchronous_run(up):
    flow_run = up.start("grpo/cpu", recipe="smoke", overrides=[*SHORT, *ASYNC, "grpo.seq_logprob_error_threshold=1.02"])
    assert up.ending(flow_run).is_completed()
    fates = {(row["seq_logprob_error_value"] > 1.02, row["fate"]) for row in rows(up.folder_of(flow_run))}
    assert fates == {(False, "trained"), (True, "masked")}


def test_bad_input_fails_the_run_with_the_command_lines_message(up, cli):
    (up.project / "here.yaml").write_text("defaults: smoke\n")
    misspelt = up.start("grpo/cpu", recipe="here.yaml", overrides=["grpo.overlong_filterin=true"])
    greedy = up.start("grpo/gpu", {"gpus": 999}, recipe="smoke")
    message = cli("check", "smoke", "grpo.overlong_filterin=true", "--json").json["error"]
    assert up.ending(misspelt).is_failed() and up.ending(misspelt).message.endswith(message)
    assert "The job variable `gpus` is 999" in up.ending(greedy).message


def test_cancelling_leaves_no_process_and_closes_the_mlflow_run(up):
    flow_run = up.start("grpo/cpu", recipe="smoke", overrides=[*ENDLESS, "cluster.gpus_per_node=2"])
    run, processes = training_of(up, flow_run), up.processes_of(flow_run)
    up.client.set_flow_run_state(flow_run, Cancelling())
    assert up.ending(flow_run).is_cancelled() and len(processes) > 5
    until(lambda: not alive(processes), 40)
    assert (run.status, mlflow_of(run)[1].info.status) == ("cancelled", "KILLED")
    assert not {"Crashed", "AwaitingRetry"} & {state.name for state in up.client.read_flow_run_states(flow_run)}


@pytest.mark.long
def test_suspend_saves_a_checkpoint_and_resume_goes_on_from_it(up, tmp_path):
    (tmp_path / "holding.py").write_text(HOLDING_REWARD)
    settings = [*ENDLESS, f"env.own.function={tmp_path}/holding.py:score", "grpo.num_prompts_per_step=2"]
    flow_run = up.start("grpo/cpu", recipe="smoke", overrides=settings)
    run = training_of(up, flow_run)
    (tmp_path / "hold").touch()
    until((tmp_path / "held").exists)
    waiting = f"step {run.journal.history()[-1]['step'] + 1}: draw samples"
    until(lambda: states_of_task(up, flow_run, waiting) == ["Running"], 60, 0.5)
    up.client.set_flow_run_state(flow_run, Suspended())
    until(lambda: not up.processes_of(flow_run), 120, 1)
    (checkpoint,) = run.checkpoints.all()
    assert run.status == "interrupted" and checkpoint.progress.step == run.journal.history()[-1]["step"]
    assert up.client.read_flow_run(flow_run).state.name == "Suspended"
    assert until(lambda: events_of(up, flow_run, "winnow."), 60, 1)[0]["payload"] == {"cause": "suspended"}
    assert states_of_task(up, flow_run, waiting) == ["Interrupted"]

    (tmp_path / "hold").unlink()
    up.client.resume_flow_run(flow_run)
    until(lambda: run.journal.history()[-1]["step"] > checkpoint.progress.step, 240, 1)
    up.client.set_flow_run_state(flow_run, Cancelling())
    assert up.ending(flow_run).is_cancelled() and not list(run.path.glob("undone/*/*"))
    assert states_of_task(up, flow_run, "step 1: train policy") == ["Completed"]


@pytest.mark.verify
def test_a_run_whose_worker_died_ends_as_crashed(up):
    flow_run = up.start("grpo/cpu", recipe="smoke", overrides=ENDLESS)
    run, processes = training_of(up, flow_run), up.processes_of(flow_run)
    flow = min(processes, key=psutil.Process.create_time)
    worker = flow.parent()
    worker.suspend()  # as good as dead, and the other tests can have it back
    try:
        flow.kill()
        state = up.ending(flow_run, 300)
    finally:
        worker.resume()
    assert state.is_crashed() and "heartbeats stopped" in state.message and not alive(processes)
    assert up.winnow("deliver").status == 0 and mlflow_of(run)[1].info.status == "KILLED"


@pytest.mark.verify
def test_a_run_waits_for_its_rehearsal_and_a_rehearsal_can_submit_its_run(up):
    faulty = [*SHORT, "policy.megatron_cfg.tensor_model_parallel_size=3"]
    flow_run = up.start("grpo/gpu", recipe="smoke", overrides=faulty, rehearse=True)
    assert re.search(r"no GPU was claimed.*must divide", up.ending(flow_run).message) and not up.folder_of(flow_run)

    earlier = {run.id for run in runs_of(up, "grpo/cpu")}
    assert up.ending(up.start("rehearse/cpu", recipe="smoke", overrides=SHORT, then="grpo/cpu")).is_completed()
    (submitted,) = {run.id for run in runs_of(up, "grpo/cpu")} - earlier
    assert up.ending(submitted).is_completed() and not up.folder_of(submitted).manifest.rehearsal
