"""`winnow up`, driven from outside."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
from prefect.client.orchestration import SyncPrefectClient

from tests.running import WINNOW, alive, command, until

PREFECT = str(Path(sys.executable).with_name("prefect"))


class Up:
    """A running `winnow up`, as its user sees it."""

    def __init__(self, process, home, project):
        self.process, self.home, self.project = process, home, project
        ready = json.loads(process.stdout.readline())
        self.api, self.mlflow_url = ready["prefect_api_url"], ready["mlflow_url"]
        self.exports = ready["env"]
        self.password = self.exports["PREFECT_API_AUTH_STRING"]
        self.client = SyncPrefectClient(self.api, auth_string=self.password)
        self.environment = {
            **self.exports,
            "WINNOW_HOME": str(home),
            "MLFLOW_TRACKING_URI": self.mlflow_url,
        }

    def prefect(self, *arguments):
        return command(PREFECT, "--no-prompt", *arguments, **self.environment)

    def winnow(self, *arguments):
        return command(WINNOW, *arguments, **self.environment)

    def start(self, name, job_variables=None, **parameters):
        deployment = self.client.read_deployment_by_name(name)
        return self.client.create_flow_run_from_deployment(
            deployment.id, parameters=parameters, job_variables=job_variables
        ).id

    def ending(self, flow_run, timeout=400):
        return until(lambda: (state := self.client.read_flow_run(flow_run).state).is_final() and state, timeout, 0.5)

    def folder_of(self, flow_run):
        from rl_core.store.folder import RunFolder

        runs = (RunFolder(file.parent) for file in self.home.glob("runs/*/manifest.json"))
        return next((run for run in runs if run.manifest.prefect_run_id == str(flow_run)), None)

    def processes_of(self, flow_run):
        def belongs(process):
            try:
                return process.environ().get("PREFECT__FLOW_RUN_ID") == str(flow_run)
            except psutil.Error:
                return False

        return list(filter(belongs, psutil.Process(self.process.pid).children(recursive=True)))


@contextmanager
def winnow_up(home, project, *arguments, program=WINNOW):
    """On leaving, Ctrl-C must end every process that it started."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_API")} | {"WINNOW_HOME": str(home)}
    start = [program, "up", "--prefect-port=0", "--mlflow-port=0", "--json", *arguments]
    with subprocess.Popen(start, cwd=project, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield Up(process, home, project)
        finally:
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(2)
        assert process.wait(90) == 0 and not alive(children)
