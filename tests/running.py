"""Helpers for tests that run flows and commands."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from rl_core.config.loading import BUNDLED
from rl_core.store.folder import all_runs

ROOT = Path(__file__).parents[1]
WINNOW = str(Path(sys.executable).with_name("winnow"))
STARTUP = ROOT / "tests" / "startup"
USER_CODE = ROOT / "tests" / "user_code.py"
BROUGHT = ROOT / "tests" / "envs" / "brought.py"


def reward(name):
    return f"env.own.function={USER_CODE}:{name}"


UNRELIABLE = f"env.own.function={BUNDLED}/suites/unreliable.py:reward"
NO_REWARD = ("grpo.max_num_steps=2", "data.validation=null", "checkpointing.enabled=false")
SHORT = (reward("digit"), *NO_REWARD)
ASYNC = ("grpo.async_grpo.enabled=true", "loss_fn.use_importance_sampling_correction=true")


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def command(*arguments, cwd=None, timeout=600, **environment):
    done = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return Done(done.returncode, done.stdout, done.stderr)


def until(condition, timeout=240, pause=0.1):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain"
        time.sleep(pause)
    return result


def named_run(name):
    """The latest run with this `logger.mlflow.run_name`, if it has begun."""
    return next((run for run in reversed(all_runs()) if run.settings["logger"]["mlflow"]["run_name"] == name), None)


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    return list(filter(running, processes))


def rows(run, step=None):
    return [row for n in ([step] if step else run.ledger.steps()) for row in run.ledger.table(n).to_pylist()]


def ledger_text(run):
    """As text, so that NaN equals NaN."""
    return list(map(repr, rows(run)))


def weights(run):
    return b"".join(file.read_bytes() for file in sorted(run.final.glob("*.safetensors")))


def mlflow_of(run):
    from tasks.tracking.mlflow_client import connect

    client = connect(run.mlflow.tracking_uri)
    return client, client.get_run(run.mlflow.run_id)


def logged(run, metric):
    """What MLflow has of a metric, as (step, value) pairs."""
    client, record = mlflow_of(run)
    return sorted((m.step, m.value) for m in client.get_metric_history(record.info.run_id, metric))


def write_rows(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


def artifacts_of(client, flow_run_id):
    """Asks for one flow run's artifacts. Without a filter, Prefect returns any 200 of the server's."""
    from prefect.client.schemas.filters import FlowRunFilter

    return client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [flow_run_id]}))
