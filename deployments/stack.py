"""Runs Prefect, MLflow and workers on loopback for `winnow up`, and keeps their history in `WINNOW_HOME`."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from prefect import get_client

from deployments.prefect_server import PrefectApi, start_prefect, using_api
from deployments.register import Site, register
from deployments.work_pools import CPU_POOL, GPU_POOL
from rl_core.cluster.children import Child, ProcessMonitor, answers
from rl_core.config.operation.logger import Mlflow
from rl_core.errors import BadInput, RunFailed
from rl_core.system.machine import home, python_module
from tasks.runtime.up import being_up, publish_address
from tasks.tracking.mlflow_client import TRAINING_VIEW, connect, embedded_folder, embedded_uri, experiment_id

_STARTUP_SECONDS = 300


@dataclass(frozen=True)
class Stack:
    """The addresses, deployments and processes of a running `winnow up`."""

    prefect: PrefectApi
    mlflow_url: str
    deployments: list[str]
    monitor: ProcessMonitor

    def runs_page(self) -> str:
        """Returns the address of the default experiment's training runs, or of MLflow if that was deleted."""
        try:
            experiment = experiment_id(connect(embedded_uri()), Mlflow().experiment_name)
        except RunFailed:
            return self.mlflow_url
        return f"{self.mlflow_url}/#/experiments/{experiment}?{TRAINING_VIEW}"


@contextmanager
def local_stack(site: Site, prefect_port: int, mlflow_port: int) -> Iterator[Stack]:
    """Starts the servers and the workers, registers the deployments, and stops everything when the block ends.

    A port of 0 picks a free port. Workers stop before the servers, so that their runs can still report their end.
    """
    with being_up(), ExitStack() as cleanup:
        prefect_port, mlflow_port = _choose_ports({"--prefect-port": prefect_port, "--mlflow-port": mlflow_port})
        monitor = cleanup.enter_context(closing(ProcessMonitor()))
        mlflow_url = f"http://127.0.0.1:{mlflow_port}"
        api = start_prefect(
            monitor, prefect_port, lasting=True, meanwhile=lambda: monitor.add(start_mlflow(mlflow_port))
        )
        with using_api(api):
            names = register(replace(site, mlflow_uri=mlflow_url))
            pools = [CPU_POOL, GPU_POOL, *site.engine_pools]
            for pool in pools:
                monitor.add(start_worker(pool, api))
            monitor.wait_for(partial(answers, f"{mlflow_url}/health"), _STARTUP_SECONDS, "the MLflow server")
            publish_address("mlflow", mlflow_url)
            for pool in pools:
                monitor.wait_for(partial(_has_worker, pool), _STARTUP_SECONDS, f"the worker of {pool}")
        yield Stack(api, mlflow_url, names, monitor)


def start_mlflow(port: int) -> Child:
    """Starts an MLflow server on the embedded database, so that it also shows the runs made without a server."""
    connect(embedded_uri())  # creates the tables under the lock that runs use
    command = [*python_module("deployments.mlflow_server"), str(port)]
    environment = {"WINNOW_HOME": str(home())}
    return Child("The MLflow server", command, home() / "logs" / "mlflow.log", environment, cwd=embedded_folder())


def start_worker(pool: str, api: PrefectApi) -> Child:
    command = [*python_module("prefect"), "--no-prompt", "worker", "start", "--pool", pool, "--type", "process"]
    environment = api.environment() | {"PREFECT_WORKER_QUERY_SECONDS": "5", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}
    return Child(f"The worker of {pool}", command, home() / "logs" / f"worker-{pool}.log", environment, cwd=home())


def _has_worker(pool: str) -> bool:
    with get_client(sync_client=True) as client:
        return any(worker.status == "ONLINE" for worker in client.read_workers_for_work_pool(pool))


def _choose_ports(ports: dict[str, int]) -> list[int]:
    """Checks that each flag's port is free, and replaces 0 with a free port.

    Every socket stays open until all are chosen, so that the ports differ.
    """
    with ExitStack() as listening:
        chosen = []
        for flag, port in ports.items():
            try:
                listener = listening.enter_context(socket.create_server(("127.0.0.1", port)))
                chosen.append(listener.getsockname()[1])
            except (OSError, OverflowError):
                raise BadInput(f"The port {port} cannot be used. Choose another with {flag}, or 0 for any.") from None
        return chosen
