import gc
import os
import sys
from contextlib import closing, nullcontext
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
from hypothesis import settings

from rl_core.cluster.children import ProcessMonitor, free_port
from rl_core.store.folder import RunFolder
from rl_core.system.machine import turn_telemetry_off
from tests.running import SHORT, STARTUP, UNRELIABLE, Done
from tests.startup import sitecustomize  # noqa: F401

turn_telemetry_off()
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
os.environ["WANDB_MODE"] = "offline"
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and servers need the other cores
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))
for name in [name for name in os.environ if name.startswith(("WINNOW_", "PREFECT_API_", "MLFLOW_TRACKING_"))]:
    del os.environ[name]

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("quick")

# Only the deployed tests read tasks and events back from Prefect, and their server has all of its services.
UNREAD_SERVICES = ("TASK_RUN_RECORDER", "EVENT_PERSISTER", "TRIGGERS")
# This folder's files share their servers, so they count as one file.
SHARING_SERVERS = "tests/deployments/up/"
# These files go first, in this order, so that neither of pytest's two workers is left with a long one at the end.
LONGEST_FIRST = (
    SHARING_SERVERS,
    "tests/generator/vllm/test_vllm.py",
    "tests/trainer/test_families.py",
    "tests/generator/vllm/test_own_servers.py",
    "tests/deployments/cluster/test_kubernetes.py",
    "tests/flows/test_interruption.py",
    "tests/weight_sync/test_nccl.py",
    "tests/weight_sync/test_ipc.py",
    "tests/trainer/ranks/test_remote.py",
    "tests/flows/test_nightly.py",
    "tests/flows/test_resume.py",
    "tests/trainer/state/test_lora.py",
    "tests/envs/test_forms.py",
    "tests/generator/vllm/test_families.py",
    "tests/generator/vllm/test_loader.py",
    "tests/flows/test_grpo.py",
    "tests/envs/workers/test_worker.py",
    "tests/pretend_gpu/test_ranks.py",
    "tests/pretend_gpu/test_trainer.py",
    "tests/trainer/kernels/test_interpreter.py",
    "tests/trainer/test_megatron.py",
)
modules_at_last_freeze = 0


def file_of(test):
    return SHARING_SERVERS if test.startswith(SHARING_SERVERS) else test.partition("::")[0]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ByFile(LoadFileScheduling):
        _split_scope = staticmethod(file_of)

    return ByFile(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_collection_modifyitems(items):
    places = {file: place for place, file in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(file_of(item.nodeid), len(places)))


def freeze_imports():
    """Hides newly imported libraries from the garbage collector, which every trainer calls as it closes."""
    global modules_at_last_freeze
    if len(sys.modules) > modules_at_last_freeze + 100:
        gc.collect()
        gc.freeze()
        modules_at_last_freeze = len(sys.modules)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    freeze_imports()


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """One WINNOW_HOME for all tests, so that they share the tiny model and the databases."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["WINNOW_HOME"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def prefect_server(home):
    """One real server, for every flow that runs in this process or in a `winnow` command."""
    from prefect.settings import PREFECT_FLOWS_HEARTBEAT_FREQUENCY, temporary_settings

    from deployments.prefect_server import start_prefect, using_api

    def import_engines():
        import_module("rl_core.run.starting")
        freeze_imports()

    os.environ["PREFECT_HOME"] = str(home / "prefect")
    with closing(ProcessMonitor()) as monitor:
        with pytest.MonkeyPatch.context() as patch:
            for service in UNREAD_SERVICES:
                patch.setenv(f"PREFECT_SERVER_SERVICES_{service}_ENABLED", "false")
            api = start_prefect(monitor, free_port(), lasting=False, meanwhile=import_engines)
        # Nothing watches for heartbeats here, and a flow that sends them waits up to a second for their thread.
        with using_api(api), temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: None}):
            yield api.url
            for worker in ("prefect.events.worker.EventsWorker", "prefect.logging.handlers.APILogWorker"):
                resolve_name(worker).drain_all(timeout=10)


@pytest.fixture(scope="session")
def train(prefect_server):
    """Runs the real flow, and returns its folder. Unless a recipe is named, it is a short `smoke`.

    Drawing the report's charts is a third of a short run, so they are left out unless `charts` is set.
    """
    from flows.grpo import grpo

    def train(*overrides, recipe=None, resume=None, step=None, charts=False):
        changes = list(overrides) if recipe or resume else [*SHORT, *overrides]
        freeze_imports()
        with nullcontext() if charts else mock.patch("rl_core.reports.report.run_charts", return_value=[]):
            path = grpo(recipe or (None if resume else "smoke"), changes, resume and str(resume.path), step=step)
        return RunFolder(Path(path))

    return train


@pytest.fixture(scope="session")
def gated_run(train):
    """Three steps in which every gate but seq_logprob_error fires. `overlong` is off."""
    checkpoints = "checkpointing={enabled: true, save_period: 1, keep_top_k: 3}"
    return train(UNRELIABLE, "grpo.max_num_steps=3", checkpoints, charts=True)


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

    with mock.patch.dict(os.environ):  # A command may change it, as `rehearse` does to hide the GPUs.
        yield cli
