"""Training beside an MLflow server that comes and goes."""

from contextlib import closing
from functools import partial

import pytest
from mlflow.store.tracking import rest_store

from deployments.stack import start_mlflow
from rl_core.cluster.children import ProcessMonitor, answers, free_port
from tasks import training
from tests.running import logged, mlflow_of

pytestmark = pytest.mark.deployed


def serve(monitor, port):
    monitor.add(start_mlflow(port))
    monitor.wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"), 200, "MLflow")


def test_training_goes_on_while_mlflow_is_down_and_every_step_arrives_once(train, cli, monkeypatch):
    port, steps = free_port(), []
    with closing(ProcessMonitor()) as monitor:
        start = partial(serve, monitor, port)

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


def test_traces_arrive_although_the_first_request_for_the_servers_version_failed(train, cli, monkeypatch):
    faults = [TimeoutError()]

    def request(*arguments, real=rest_store.http_request, **options):
        if options.get("endpoint") == "/version" and faults:
            raise faults.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(rest_store, "http_request", request)
    port = free_port()
    with closing(ProcessMonitor()) as monitor:
        serve(monitor, port)
        run = train(f"logger.mlflow.tracking_uri=http://127.0.0.1:{port}")
        cli("deliver")
    assert not faults
    assert (run.mlflow.traced_step, run.mlflow.delivered) == (2, True)
