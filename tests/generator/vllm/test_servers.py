"""The process of a server that Winnow starts. Any command can play the server."""

import sys

import psutil
import pytest

from rl_core.cluster.children import ProcessMonitor
from rl_core.cluster.jobs import Job, Jobs
from rl_core.errors import RunFailed
from rl_core.generator.vllm import access
from rl_core.generator.vllm.servers import LaunchedServer
from tests.builders import recipe
from tests.running import until


def test_a_restart_that_the_end_of_the_run_overtakes_starts_nothing(tmp_path):
    job = Job(name="vllm-0", role="generator", node=0, gpus=(), command=["true"])
    server = LaunchedServer(job, 1, Jobs(tmp_path, tmp_path, recipe().cluster, ProcessMonitor()), startup_timeout=5)
    server.retire()
    with pytest.raises(RunFailed, match="The run has ended"):
        server.restart()
    assert not list(tmp_path.iterdir())


def launched(folder, *command, python_path=None):
    job = Job(name="vllm-0", role="generator", node=0, gpus=(), command=list(command), python_path=python_path)
    server = LaunchedServer(job, 1, Jobs(folder, folder, recipe().cluster, ProcessMonitor()), startup_timeout=5)
    server.start_first_node()
    return server


def test_a_python_without_winnow_gets_the_token_check(tmp_path):
    module, _, name = access.CHECK_FLAGS[1].rpartition(".")
    script = f"import {module} as module; module.{name}(None); print(module.__file__)"
    server = launched(tmp_path, sys.executable, "-SPc", script, python_path=access.copy_plugin(tmp_path / "plugin"))
    try:
        assert "status 0" in until(server.why_ended) and server.can_restart
    finally:
        server.stop()
    assert (tmp_path / "vllm-0.log").read_text().startswith(str(tmp_path / "plugin"))


def test_a_server_whose_node_is_being_taken_away_is_not_restarted(tmp_path):
    before = set(psutil.Process().children())
    server = launched(tmp_path, "sh", "-c", "exec sleep 600", "sh")
    try:
        until((tmp_path / "vllm-0.address").exists)
        (supervisor,) = set(psutil.Process().children()) - before
        supervisor.terminate()
        assert "SIGTERM" in until(server.why_ended) and not server.can_restart
    finally:
        server.stop()


def test_a_secret_in_a_servers_command_is_in_no_file_once_it_has_started(tmp_path):
    server = launched(tmp_path, "true", "--hf-token=made-up-token")
    try:
        until(server.why_ended)
    finally:
        server.stop()
    assert not [file for file in tmp_path.iterdir() if "made-up-token" in file.read_text()]
