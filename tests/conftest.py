import os
from contextlib import closing
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
from hypothesis import settings

from rl_core.cluster.children import ProcessMonitor, free_port
from rl_core.store.folder import RunFolder
from rl_core.system.machine import turn_telemetry_off
from tests.running import SHORT, UNRELIABLE, Done

turn_telemetry_off()
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and servers need the other cores
for name in [name for name in os.environ if name.startswith(("WINNOW_", "PREFECT_API_", "MLFLOW_TRACKING_"))]:
    del os.environ[name]

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """One WINNOW_HOME for all tests, so that they share the tiny model and the databases."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["WINNOW_HOME"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def prefect_server(home):
    """One real server, for every flow that runs in this process or in a `winnow` command."""
    from deployments.prefect_server import start_prefect, using_api

    os.environ["PREFECT_HOME"] = str(home / "prefect")
    with closing(ProcessMonitor()) as monitor:
        url = start_prefect(monitor, free_port(), lasting=False, meanwhile=lambda: import_module("rl_core.run.engines"))
        with using_api(url):
            yield url
            for worker in ("prefect.events.worker.EventsWorker", "prefect.logging.handlers.APILogWorker"):
                resolve_name(worker).drain_all(timeout=10)


@pytest.fixture(scope="session")
def train(prefect_server):
    """Runs the real flow, and returns its folder. Unless a recipe is named, it is a short `smoke`."""
    from flows.grpo import grpo

    def train(*overrides, recipe=None, resume=None):
        changes = list(overrides) if recipe or resume else [*SHORT, *overrides]
        return RunFolder(Path(grpo(recipe or (None if resume else "smoke"), changes, resume and str(resume.path))))

    return train


@pytest.fixture(scope="session")
def gated_run(train):
    """Three steps in which every gate but seq_logprob_error fires. `overlong` is off."""
    return train(UNRELIABLE, "grpo.max_num_steps=3", "checkpointing={enabled: true, save_period: 1, keep_top_k: 3}")


@pytest.fixture
def cli(capfd, monkeypatch):
    """The `winnow` command in this process, for commands that start no flow."""
    from deployments.cli import main

    def cli(*arguments):
        capfd.readouterr()
        monkeypatch.setattr("sys.argv", ["winnow", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Done(int(ending.value.code or 0), *capfd.readouterr())

    return cli
