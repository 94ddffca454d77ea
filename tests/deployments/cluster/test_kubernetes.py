"""Prefect's own worker submits Winnow's jobs to a real API server. Prefect and MLflow are on PostgreSQL."""

import json
import time
from contextlib import ExitStack, closing

import pytest
from prefect.client.orchestration import SyncPrefectClient

from rl_core.cluster.children import Child, ProcessMonitor
from rl_core.model.tiny import tiny_model
from tests.deployments.cluster import servers
from tests.deployments.cluster.kubelet import Kubelet
from tests.deployments.stack import PREFECT, Up
from tests.running import SHORT, reward, until

pytestmark = pytest.mark.cluster

SLOW = [*SHORT, reward("slow"), "grpo={max_num_steps: 12, num_prompts_per_step: 2}"]
TWO_NODES = "cluster={num_nodes: 2, trainer_pool: nodes}"


class Cluster(Up):
    def __init__(self, api, mlflow, home, kubelet):
        self.home, self.mlflow_url, self.kubelet = home, mlflow, kubelet
        self.client = SyncPrefectClient(api)
        with_password = mlflow.replace("://", "://team:a-long-password@")
        self.environment = {"PREFECT_API_URL": api, "WINNOW_HOME": str(home), "MLFLOW_TRACKING_URI": with_password}

    def states_of(self, flow_run):
        return [state.name for state in sorted(self.client.read_flow_run_states(flow_run), key=lambda s: s.timestamp)]

    def mlflow_runs_of(self, run):
        from mlflow import MlflowClient

        client, mine = MlflowClient(self.mlflow_url), f"tags.`winnow.run_dir` = '{run.path}'"
        return client, client.search_runs([run.mlflow.experiment_id], mine, run_view_type=3)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("cluster"), tmp_path_factory.mktemp("shared")
    (home / "models").symlink_to(tiny_model().parent)
    with ExitStack() as stack:
        data = stack.enter_context(servers.unprivileged_folder())
        monitor = stack.enter_context(closing(ProcessMonitor()))
        api, mlflow = servers.start_prefect_and_mlflow(monitor, folder, servers.start_postgres(monitor, data))
        kubernetes = stack.enter_context(closing(servers.start_kubernetes(monitor, folder)))
        cluster = Cluster(api, mlflow, home, stack.enter_context(closing(Kubelet(kubernetes, folder))))
        secret = {"MLFLOW_TRACKING_URI": cluster.environment["MLFLOW_TRACKING_URI"]}
        kubernetes.post("/secrets", json={"metadata": {"name": "team"}, "stringData": secret}).raise_for_status()
        pools = "--pool-type=kubernetes", "--image=winnow", "--volume-claim=home", "--engine-pool=nodes"
        done = cluster.winnow("deploy", *pools, "--secret=team", "--cron=0 0 29 2 *")
        assert done.status == 0, done.err

        def start_worker(pool):
            environment = {"PREFECT_API_URL": api, "KUBECONFIG": str(folder / "kubeconfig")}
            environment["PREFECT_WORKER_QUERY_SECONDS"] = "2"
            command = [PREFECT, "--no-prompt", "worker", "start", "--pool", pool]
            return Child(pool, command, folder / f"worker-{pool}.log", environment)

        cluster.start_worker = start_worker
        monitor.add(start_worker("winnow-gpu"))
        yield cluster


@pytest.fixture
def nodes(cluster):
    with closing(ProcessMonitor()) as monitor:
        yield monitor.add(cluster.start_worker("nodes"))


def training_of(cluster, flow_run):
    return until(lambda: (run := cluster.folder_of(flow_run)) and run.ledger.steps() and run, 400, 0.5)


def assert_completed_as_one_run(cluster, flow_run, steps):
    assert (state := cluster.ending(flow_run, 600)).is_completed(), state.message
    run = cluster.folder_of(flow_run)
    client, (record,) = cluster.mlflow_runs_of(run)
    history = client.get_metric_history(record.info.run_id, "train/reward")
    assert record.info.status == "FINISHED" and sorted(point.step for point in history) == list(range(1, steps + 1))
    assert "Crashed" not in cluster.states_of(flow_run) and not list(run.path.glob("undone/*/*"))


@pytest.mark.parametrize("wait_for_room", [0, pytest.param(180, marks=pytest.mark.verify)])
def test_a_deleted_pods_run_saves_waits_for_room_and_completes_as_one_mlflow_run(cluster, wait_for_room):
    arguments = "-p", "recipe=smoke", "-p", f"overrides={json.dumps(SLOW)}", "--job-variable", "memory_request=3Gi"
    earlier = {run.id for run in cluster.client.read_flow_runs()}
    assert cluster.prefect("deployment", "run", "grpo/gpu", *arguments).status == 0
    (flow_run,) = {run.id for run in cluster.client.read_flow_runs() if not run.auto_scheduled} - earlier
    run = training_of(cluster, flow_run)
    (pod,) = cluster.kubelet.pods_of(flow_run)
    assert pod["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "8", "memory": "3Gi", "nvidia.com/gpu": "1"}
    assert "a-long-password" not in json.dumps(pod)

    cluster.kubelet.is_full = True
    cluster.kubelet.delete(pod)
    until(lambda: run.status == "interrupted")
    assert run.checkpoints.all()[-1].progress.step == run.journal.history()[-1]["step"] < 12
    time.sleep(wait_for_room)
    cluster.kubelet.is_full = False
    assert_completed_as_one_run(cluster, flow_run, 12)
    assert "AwaitingRetry" in cluster.states_of(flow_run)


@pytest.mark.verify
def test_a_run_on_two_nodes_outlasts_the_loss_of_one(cluster, nodes):
    flow_run = cluster.start("grpo/gpu", {"gpus": 0}, recipe="smoke", overrides=[*SLOW, TWO_NODES])
    run = training_of(cluster, flow_run)
    (second,) = [each.id for each in cluster.client.read_flow_runs() if each.name == f"trainer-1-{run.path.name}"]
    assert (run.path / "exchange/trainer-1.json").read_text().count("127.0.0.2") == 2  # This is the flow's pod.
    cluster.kubelet.delete(*cluster.kubelet.pods_of(second))
    assert_completed_as_one_run(cluster, flow_run, 12)
    assert "AwaitingRetry" in cluster.states_of(flow_run)


@pytest.mark.verify
def test_a_run_without_its_secret_does_not_log_to_a_file(cluster):
    state = cluster.ending(cluster.start("grpo/gpu", {"secret": "absent"}, recipe="smoke"))
    assert state.is_failed() and "MLFLOW_TRACKING_URI is not set here" in state.message
    assert not (cluster.home / "mlflow").exists()
