"""What Slurm does to a job, done here to the processes that each test starts."""

import os
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest

from rl_core.cluster.children import ProcessMonitor
from rl_core.cluster.jobs import Job, Jobs
from rl_core.cluster.supervisor import GRACE_SECONDS
from tasks.runtime.interruption import Cause, Interruption
from tests.builders import recipe
from tests.generator.vllm.real_vllm import ON_CPU
from tests.running import SHORT, WINNOW, alive, named_run, reward, until


def terminate_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def test_a_trainers_node_outlasts_sigterm_tells_its_run_and_still_stops_at_once(tmp_path):
    script = f"import time; open('{tmp_path}/began', 'w'); time.sleep(600)"
    job = Job(name="trainer-0", role="trainer", node=0, gpus=(), command=[sys.executable, "-c", script])
    with closing(ProcessMonitor()) as monitor:
        Jobs(tmp_path / "exchange", tmp_path, recipe().cluster, monitor).start(job)
        until((tmp_path / "began").exists)
        supervisor = psutil.Process(monitor.processes[0].process.pid)
        family = [supervisor, *supervisor.children()]
        terminate_all(family)
        assert until(lambda: Interruption(tmp_path, None).cause) is Cause.TERMINATED
        time.sleep(0.3)
        assert alive(family) == family
        began = time.monotonic()
    assert not alive(family) and time.monotonic() - began < GRACE_SECONDS


@pytest.mark.verify
@pytest.mark.parametrize("generator", [(), pytest.param(ON_CPU, marks=pytest.mark.vllm)], ids=["embedded", "vllm"])
def test_a_run_whose_processes_all_get_sigterm_saves_its_last_step(tmp_path, generator):
    """The run has two ranks, and a Prefect server of its own."""
    settings = *SHORT, *generator, reward("slow"), "grpo.max_num_steps=1000", "cluster.gpus_per_node=2"
    command = [WINNOW, "train", "smoke", *settings, f"logger.mlflow.run_name={tmp_path.name}"]
    with psutil.Popen(command, env=os.environ | {"PREFECT_API_URL": ""}) as process:
        try:
            until(lambda: (run := named_run(tmp_path.name)) and run.journal.history(), 600, 0.5)
        finally:
            family = [*process.children(recursive=True), process]
            terminate_all(family)
    run = named_run(tmp_path.name)
    assert process.wait() == 75 and run.status == "interrupted" and not alive(family)
    assert [checkpoint.progress.step for checkpoint in run.checkpoints.all()] == [run.journal.history()[-1]["step"]]
