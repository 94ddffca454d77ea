"""Finds the flow runs of a running `winnow up`, and what they have done."""

from prefect.client.schemas.filters import FlowRunFilter

from tests.running import SHORT, reward, until

ENDLESS = [*SHORT, reward("slow"), "grpo.max_num_steps=10000"]


def runs_of(up, name):
    deployment = up.client.read_deployment_by_name(name).id
    return up.client.read_flow_runs(flow_run_filter=FlowRunFilter(deployment_id={"any_": [deployment]}))


def training_of(up, flow_run):
    """The run's folder, once it has finished a step."""
    return until(lambda: (run := up.folder_of(flow_run)) and run.journal.history() and run, 400, 0.5)


def events_of(up, flow_run, prefix):
    only = {"event": {"prefix": [prefix]}, "resource": {"id": [f"prefect.flow-run.{flow_run}"]}}
    return up.client._client.post("/events/filter", json={"filter": only}).json()["events"]
