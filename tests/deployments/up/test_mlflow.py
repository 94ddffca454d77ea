"""The MLflow server of `winnow up`, and the links to it."""

import pytest

from rl_core.store.folder import all_runs
from tasks.tracking.mlflow_client import embedded_uri
from tests.deployments.up.runs import runs_of
from tests.running import SHORT, artifacts_of, logged, mlflow_of

pytestmark = pytest.mark.deployed


def finished_runs():
    return [run for run in all_runs() if run.status == "finished"]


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
