"""Real servers, real workers, and the commands that people type."""

import json
import os
import re
import socket
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelling, Crashed, Late, Scheduled, Suspended
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from deployments import automations
from deployments.prefect_server import PrefectApi, find_api, using_api
from deployments.register import DEFINITION
from deployments.stack import start_mlflow
from rl_core.cluster.children import ProcessMonitor, answers, free_port
from rl_core.store.folder import all_runs
from tasks import training
from tasks.tracking.mlflow_client import embedded_uri
from tests.deployments.stack import winnow_up
from tests.generator.vllm.real_vllm import ON_CPU
from tests.listeners import open_routes
from tests.running import ASYNC, SHORT, alive, artifacts_of, logged, mlflow_of, reward, rows, until
from tests.serving import serving

pytestmark = pytest.mark.deployed

RELEASED = sorted(Path(__file__).with_name("released").glob("*.json"))
ENDLESS = [*SHORT, reward("slow"), "grpo.max_num_steps=10000"]
ON_POOLS = [*ON_CPU, "cluster={trainer_pool: trainers, generator_pool: generators}"]


def runs_of(up, name):
    deployment = up.client.read_deployment_by_name(name).id
    return up.client.read_flow_runs(flow_run_filter=FlowRunFilter(deployment_id={"any_": [deployment]}))


def finished_runs():
    return [run for run in all_runs() if run.status == "finished"]


def training_of(up, flow_run):
    """The run's folder, once it has finished a step."""
    return until(lambda: (run := up.folder_of(flow_run)) and run.journal.history() and run, 400, 0.5)


def test_the_advertised_command_fills_mlflow_and_each_side_links_to_the_other(up):
    overrides = 'overrides=["grpo.overlong_filtering=true"]'
    done = up.prefect("deployment", "run", "grpo/cpu", "-p", "recipe=smoke", "-p", overrides, "--watch")
    assert done.status == 0, done.out
    (flow_run,) = [
        run.id
        for run in runs_of(up, "grpo/cpu")
        if "checkpointing" not in str(run.parameters) and "overlong_filtering" in str(run.parameters)
    ]
    run = up.folder_of(flow_run)
    record = mlflow_of(run)[1]
    assert run.mlflow.tracking_uri == up.mlflow_url and record.info.status == "FINISHED"
    assert record.data.metrics["train/gates/overlong/enabled"] == 1
    assert sum(count for _, count in logged(run, "train/gates/overlong/masked")) > 0
    assert record.data.tags["prefect.url"] == f"{up.api.removesuffix('/api')}/runs/flow-run/{flow_run}"
    links = [artifact.data for artifact in artifacts_of(up.client, flow_run)]
    assert any(
        f"{up.mlflow_url}/#/experiments/{run.mlflow.experiment_id}/runs/{run.mlflow.run_id}" in str(link)
        for link in links
    )


def test_beside_the_servers_only_the_workers_listen_and_they_hang_up_on_a_wrong_token(up):
    family = alive(psutil.Process(up.process.pid).children(recursive=True))
    idle = [process for process in family if "PREFECT__FLOW_RUN_ID" not in process.environ()]
    listening = {each.laddr for process in idle for each in process.net_connections() if each.status == "LISTEN"}
    workers = listening - {("127.0.0.1", urlsplit(url).port) for url in (up.api, up.mlflow_url)}
    assert {address.ip for address in listening} == {"127.0.0.1"} and len(workers) <= 4
    for address in workers:
        with socket.create_connection(address, timeout=60) as connection:
            connection.sendall(b"wrong\n")
            assert connection.recv(1) == b""


def test_prefect_needs_its_password_and_answers_only_its_own_pages(up):
    schema = up.client._client.get("/openapi.json").json()
    assert len(schema["paths"]) > 100 and open_routes(up.api, schema) == {"GET /health", "GET /ready"}
    with connect(f"{up.api.replace('http', 'ws')}/events/in", subprotocols=["prefect"]) as events:
        events.send(json.dumps({"type": "auth", "token": None}))
        with pytest.raises(ConnectionClosed, match="Auth required"):
            events.recv(60)
    for origin, status in ((up.api.removesuffix("/api"), 200), ("https://example.com", 400)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert httpx.options(f"{up.api}/flow_runs/", headers=headers).status_code == status


def test_commands_find_the_password_and_send_it_to_no_other_server(up, monkeypatch):
    monkeypatch.setenv("WINNOW_HOME", str(up.home))
    for configured in (None, up.api, up.api.replace("127.0.0.1", "localhost")):
        with temporary_settings({PREFECT_API_URL: configured}):
            assert find_api() == PrefectApi(up.api, up.password)
    with temporary_settings({PREFECT_API_URL: up.mlflow_url}):
        assert find_api() == PrefectApi(up.mlflow_url, None)


def test_mlflow_answers_only_its_own_pages_and_runs_no_commands(up):
    def search(**headers):
        url = f"{up.mlflow_url}/api/2.0/mlflow/experiments/search"
        return httpx.post(url, json={"max_results": 1}, headers=headers).status_code

    assert search() == search(Origin=up.mlflow_url) == search(Host="localhost:8", Origin="http://localhost:8") == 200
    assert search(Origin="https://example.com") == search(Origin="http://127.0.0.1:8") == 403
    assert search(Host="example.com") == search(Host="10.0.0.1") == 403
    assert httpx.post(f"{up.mlflow_url}/ajax-api/3.0/mlflow/assistant/message", json={}).status_code == 403


def test_compare_and_deliver_use_the_running_mlflow_for_runs_that_it_has(up, cli, monkeypatch):
    monkeypatch.setenv("WINNOW_HOME", str(up.home))
    if not finished_runs():
        assert up.ending(up.start("grpo/cpu", recipe="smoke", overrides=list(SHORT))).is_completed()
    run = finished_runs()[0]
    link = run.mlflow
    cases = [
        ({"tracking_uri": embedded_uri()}, up.mlflow_url),
        ({"tracking_uri": "http://127.0.0.1:1"}, up.mlflow_url),
        ({"tracking_uri": "http://127.0.0.1:1", "run_id": "a" * 32}, "http://127.0.0.1:1"),
    ]
    try:
        for changes, server in cases:
            run.write_mlflow(link.model_copy(update=changes))
            assert cli("compare", run.path, run.path, "--json").json["mlflow_curves"].startswith(f"{server}/#/")
        run.write_mlflow(link.model_copy(update={"tracking_uri": "http://127.0.0.1:1", "delivered": False}))
        assert cli("deliver").status == 0 and run.mlflow == link
    finally:
        run.write_mlflow(link)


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


def events_of(up, flow_run, prefix):
    only = {"event": {"prefix": [prefix]}, "resource": {"id": [f"prefect.flow-run.{flow_run}"]}}
    return up.client._client.post("/events/filter", json={"filter": only}).json()["events"]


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


def children_of(up, flow_run):
    runs = {pool: runs_of(up, f"engine/{pool}") for pool in ("trainers", "generators")}
    return {
        pool: next(r.id for r in found if r.name.endswith(up.folder_of(flow_run).path.name))
        for pool, found in runs.items()
    }


@pytest.mark.verify
@pytest.mark.vllm
def test_engines_on_two_other_pools_train_and_are_cancelled_at_the_end(up):
    flow_run = up.start("grpo/cpu", recipe="smoke", overrides=[*SHORT, *ON_POOLS])
    assert (state := up.ending(flow_run, 600)).is_completed(), state.message
    assert all(error < 1.001 for _, error in logged(up.folder_of(flow_run), "train/token_mult_prob_error"))
    for child in children_of(up, flow_run).values():
        assert up.ending(child).name in ("Cancelled", "Completed")
        until(lambda child=child: not up.processes_of(child), 40)


@pytest.mark.long
def test_a_dead_child_run_fails_its_parent(up):
    flow_run = up.start("grpo/cpu", recipe="smoke", overrides=[*ENDLESS, "cluster.trainer_pool=trainers"])
    name = training_of(up, flow_run).path.name
    (child,) = [run.id for run in runs_of(up, "engine/trainers") if run.name.endswith(name)]
    processes = up.processes_of(child)
    min(processes, key=psutil.Process.create_time).kill()
    assert (
        state := up.ending(flow_run, 90)
    ).is_failed() and "trainer-0 on the pool trainers is Crashed" in state.message
    until(lambda: not alive(processes), 40)


def test_only_a_private_file_holds_the_password(up):
    """It comes after the runs and child runs, whose folders, logs and rows in Prefect's database it searches."""
    secret = up.password.partition(":")[2].encode()
    files = [file for file in up.home.rglob("*") if file.is_file() and not file.is_relative_to(up.home / "prefect/ui")]
    (holder,) = [file for file in files if secret in file.read_bytes()]
    assert holder == up.home / "prefect/password" and holder.stat().st_mode & 0o777 == 0o600


@pytest.mark.verify
def test_a_schedule_really_starts_a_nightly(up):
    suite = {"recipes": [{"recipe": "smoke", "overrides": SHORT, "checks": ['min(data["train/reward"]) > 2']}]}
    (up.project / "suite.yaml").write_text(json.dumps(suite))
    assert up.winnow("deploy", "--project", up.project, "--suite", "suite.yaml", "--cron", "* * * * *").status == 0
    try:
        started = until(lambda: [r for r in runs_of(up, "nightly/cpu") if r.auto_scheduled and r.start_time], 240, 1)
    finally:
        deployment = up.client.read_deployment_by_name("nightly/cpu")
        (schedule,) = deployment.schedules
        up.client.delete_deployment_schedule(deployment.id, schedule.id)
    assert "failed 1 of 2 checks" in up.ending(started[0].id).message


@pytest.mark.verify
def test_the_server_notifies_of_a_nightly_that_crashes_or_never_starts(up, monkeypatch):
    def notified(state, subject):
        """Three runs, because on SQLite a busy server may drop an event. None is due, so no worker takes one."""
        runs = [
            up.client.create_flow_run_from_deployment(nightly, state=Scheduled(scheduled_time=far)) for _ in range(3)
        ]
        for run in runs:
            up.client.set_flow_run_state(run.id, state, force=True)
        until(lambda: f"Winnow's nightly {subject}" in heard, 120)
        for run in runs:
            up.client.delete_flow_run(run.id)

    heard, far = [], datetime.now(UTC) + timedelta(days=30)
    with (
        serving(lambda method, path, body: (200, heard.append(body["subject"]))) as url,
        mock.patch.dict(os.environ),
        using_api(PrefectApi(up.api, up.password)),
    ):
        CustomWebhookNotificationBlock(name="team", url=url, json_data={"subject": "{{subject}}"}).save("team")
        for _ in range(2):
            assert up.winnow("deploy", "--cron", "0 0 29 2 *", "--notify", "custom-webhook/team").status == 0
        assert len(up.client.read_automations()) == 3
        nightly = up.client.read_deployment_by_name("nightly/cpu").id
        notified(Crashed(), "failed or crashed")
        monkeypatch.setattr(automations, "LATENESS", timedelta(seconds=10))
        automations.notify_of_bad_nights(up.client, nightly, automations.find_block(up.client, "custom-webhook/team"))
        notified(Late(scheduled_time=far), "has not started")


def test_training_goes_on_while_mlflow_is_down_and_every_step_arrives_once(train, cli, monkeypatch):
    port, steps = free_port(), []
    with closing(ProcessMonitor()) as monitor:

        def start():
            monitor.add(start_mlflow(port))
            monitor.wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"), 200, "MLflow")

        def interfere(*arguments, real=training.train_batch):
            steps.append(1)
            {3: monitor.close, 6: start, 11: monitor.close}.get(len(steps), list)()
            return real(*arguments)

        start()
        monkeypatch.setattr(training, "train_batch", interfere)
        server = f"logger.mlflow.tracking_uri=http://127.0.0.1:{port}"
        recovered = train(server, "grpo.max_num_steps=8")
        assert [step for step, _ in logged(recovered, "train/reward")] == list(range(1, 9))
        waiting = train(server, "grpo.max_num_steps=5")
        assert waiting.status == "finished" and cli("deliver").status == 1
        start()
        assert waiting.path.name in cli("deliver", "--json").json["delivered"]
        assert [step for step, _ in logged(waiting, "train/reward")] == [1, 2, 3, 4, 5]
        assert mlflow_of(waiting)[1].info.status == "FINISHED"


@pytest.mark.verify
def test_prefect_deploy_registers_the_same_and_a_second_start_keeps_the_history(tmp_path):
    def registered(up):
        fields = {"entrypoint", "work_pool_name", "tags", "parameters"}
        found = up.client.read_deployments()
        return {
            d.id: (
                d.model_dump(include=fields),
                d.job_variables["env"]["WINNOW_HOME"],
                d.parameter_openapi_schema["properties"],
                len(d.schedules),
            )
            for d in found
        }

    with winnow_up(tmp_path / "home", tmp_path) as up:
        ours = registered(up)
        password = up.password
        assert up.winnow("up").status == 2
        assert (done := up.prefect("deploy", "--all", "--prefect-file", DEFINITION)).status == 0, done.out + done.err
        assert registered(up) == ours and len(ours) == 11
        assert (
            state := up.ending(up.start("grpo/cpu", recipe="absent"))
        ).is_failed() and "absent is not a file" in state.message
    with winnow_up(tmp_path / "home", tmp_path) as up:
        assert registered(up) == ours and len(runs_of(up, "grpo/cpu")) > 0 and up.password == password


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


@pytest.mark.verify
def test_a_run_waits_for_its_rehearsal_and_a_rehearsal_can_submit_its_run(up):
    faulty = [*SHORT, "policy.megatron_cfg.tensor_model_parallel_size=3"]
    flow_run = up.start("grpo/gpu", recipe="smoke", overrides=faulty, rehearse=True)
    assert re.search(r"no GPU was claimed.*must divide", up.ending(flow_run).message) and not up.folder_of(flow_run)

    earlier = {run.id for run in runs_of(up, "grpo/cpu")}
    assert up.ending(up.start("rehearse/cpu", recipe="smoke", overrides=SHORT, then="grpo/cpu")).is_completed()
    (submitted,) = {run.id for run in runs_of(up, "grpo/cpu")} - earlier
    assert up.ending(submitted).is_completed() and not up.folder_of(submitted).manifest.rehearsal
