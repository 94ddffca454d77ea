"""The process of a server that Winnow starts. Any command can play the server."""

import pytest

from rl_core.cluster.children import ProcessMonitor
from rl_core.cluster.jobs import Job, Jobs
from rl_core.errors import RunFailed
from rl_core.generator.vllm.servers import LaunchedServer
from tests.builders import recipe


def test_a_restart_that_the_end_of_the_run_overtakes_starts_nothing(tmp_path):
    job = Job(name="vllm-0", role="generator", node=0, gpus=(), command=["true"])
    server = LaunchedServer(job, 1, Jobs(tmp_path, tmp_path, recipe().cluster, ProcessMonitor()), startup_timeout=5)
    server.retire()
    with pytest.raises(RunFailed, match="The run has ended"):
        server.restart()
    assert not list(tmp_path.iterdir())
