"""The manual's batch file, on a real Slurm with two nodes on loopback."""

import os
import platform
import re
import shutil
import site
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from rl_core.cluster.children import Child, ProcessMonitor, free_port
from rl_core.store.folder import RunFolder
from tests.deployments.cluster.servers import UNPRIVILEGED, unprivileged_folder
from tests.running import ROOT, SHORT, reward, until

pytestmark = [pytest.mark.cluster, pytest.mark.verify]

UNPACKED = ROOT / ".cache" / "slurm" / "usr"
LIBRARIES = UNPACKED / "lib" / f"{platform.machine()}-linux-gnu"


def configuration(folder):
    user = "nobody" if UNPRIVILEGED else os.environ["USER"]
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "local",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        **dict.fromkeys(["SlurmUser", "SlurmdUser"], user),
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "AuthInfo": "cred_expire=10",  # A requeued job waits for this long.
        "PluginDir": LIBRARIES / "slurm-wlm",
        "ProctrackType": "proctrack/linuxproc",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=2",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}" for node in ("a", "b")]
    return "\n".join([*lines, "PartitionName=all Nodes=a,b Default=YES", ""])


def readable_python(folder):
    """Returns a Python prefix with `winnow` in it. This environment's interpreter may lie in root's own home."""
    prefix = folder / "python"
    library = f"lib/python{sys.version_info.major}.{sys.version_info.minor}"
    base = Path(sys.base_prefix)
    shutil.copytree(
        base / library, prefix / library, ignore=shutil.ignore_patterns("site-packages", "test", "config-*")
    )
    for shared in base.glob("lib/libpython*.so*"):
        shutil.copy(shared, prefix / "lib")
    (prefix / library / "site-packages").mkdir()
    (prefix / library / "site-packages/venv.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    (prefix / "bin").mkdir()
    shutil.copy(sys.executable, prefix / "bin/python")
    (prefix / "bin/winnow").write_text(f'#!/bin/sh\nexec {prefix}/bin/python -P -m deployments.cli "$@"\n')
    (prefix / "bin/winnow").chmod(0o755)
    return prefix


@pytest.fixture(scope="module")
def slurm():
    """Yields a function that runs one of Slurm's commands, and the folder that it runs in."""
    assert socket.gethostbyname(socket.gethostname()).startswith("127."), "Slurm would listen beyond loopback"
    with unprivileged_folder() as folder, closing(ProcessMonitor()) as monitor:
        (folder / "slurm.conf").write_text(configuration(folder))
        (folder / "cgroup").mkdir()
        (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\n")
        python = readable_python(folder)
        environment = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LD_LIBRARY_PATH": f"{LIBRARIES}:{LIBRARIES / 'slurm-wlm'}:{python / 'lib'}",
            "PATH": f"{UNPACKED / 'bin'}:{python / 'bin'}:/usr/bin:/bin",
            "HOME": str(folder),
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_API_URL": "",
        }
        for program in ("slurmctld", "slurmd", "slurmstepd"):
            (folder / program).symlink_to(UNPACKED / "sbin" / f"{program}-wlm")
        daemons = {"controller": [f"{folder}/slurmctld", "-D", "-i"]}
        daemons |= {node: [f"{folder}/slurmd", "-D", "-N", node, "-d", f"{folder}/slurmstepd"] for node in ("a", "b")}
        for name, command in daemons.items():
            monitor.add(Child(name, [*UNPRIVILEGED, *command], folder / f"{name}.log", environment, cwd=folder))

        def run(*command):
            options = {"env": os.environ | environment, "cwd": folder, "capture_output": True, "text": True}
            done = subprocess.run([*UNPRIVILEGED, *command], **options)
            return (done.stdout or done.stderr).strip()

        monitor.wait_for(lambda: run("sinfo", "--noheader", "--states=idle", "--format=%D") == "2", 120, "Slurm")
        yield run, folder


def test_a_warned_job_on_two_nodes_saves_is_requeued_and_finishes(slurm):
    run_slurm, folder = slurm
    script = (ROOT / "examples/cluster/train.sbatch").read_text()
    script = re.sub(r"#SBATCH --gpus-per-node.*\n", "", script).replace("/shared/winnow", f"{folder}/home")
    (folder / "train.sbatch").write_text(script)
    overrides = *SHORT, reward("slow"), "grpo={max_num_steps: 12, num_prompts_per_step: 2}"
    job = run_slurm("sbatch", "--parsable", "train.sbatch", "smoke", *overrides)
    assert job.isdigit(), job

    def described():
        return dict(re.findall(r"(\w+)=(\S*)", run_slurm("scontrol", "show", "job", job)))

    def is_over():
        return described()["JobState"] in ("COMPLETED", "FAILED", "CANCELLED")

    until(lambda: list(folder.glob("home/runs/*/ledger/step-*")) or is_over(), 400, 1)
    run_slurm("scancel", "--batch", "--signal=USR1", job)  # This is what `--signal=B:USR1` sends before the limit.
    until(is_over, 600, 1)
    output = (folder / f"slurm-{job}.out").read_text()
    assert (described()["JobState"], described()["Restarts"]) == ("COMPLETED", "1"), output
    (run,) = map(RunFolder, folder.glob("home/runs/*"))
    assert run.status == "finished" and run.settings["cluster"]["num_nodes"] == 2
    assert run.ledger.steps() == list(range(1, 13)) and not list(run.path.glob("undone/*/*"))
    assert "Resuming after step" in output and (run.logs / "trainer-1.log").exists()
