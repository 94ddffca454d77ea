"""Takes a run's nodes and addresses from the Slurm job that it is in."""

import os
import re
import socket
import subprocess

from rl_core.config.cluster import Cluster
from rl_core.errors import BadInput, RunFailed
from rl_core.system.files import hash_json

# With --overlap, the trainer and several servers can each have a step on the same node, and all see its GPUs.
_SRUN = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--cpu-bind=none", "--relative={node}"]


def is_in_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def was_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0


def job_key(*command: object) -> str | None:
    """Identifies one command of this job, across requeues. It is None outside a job."""
    if not is_in_job():
        return None
    return hash_json([os.environ.get("SLURM_CLUSTER_NAME"), os.environ["SLURM_JOB_ID"], *command])[:16]


def requeue() -> None:
    """Asks Slurm to end this job and start it again."""
    job = os.environ["SLURM_JOB_ID"]
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # One task has the array's own id, which names every task.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    _scontrol("requeue", job)


def in_allocation(cluster: Cluster) -> Cluster:
    """Replaces `launcher: slurm` with a command prefix, and gives the cluster this node's address."""
    if not is_in_job():
        raise BadInput("cluster.launcher is slurm, and this is not a Slurm job. Start the run with sbatch or salloc.")
    allocated = int(os.environ["SLURM_JOB_NUM_NODES"])
    if cluster.num_nodes != allocated:
        raise BadInput(f"cluster.num_nodes is {cluster.num_nodes}, and the Slurm job has {allocated}. Make them agree.")
    if allocated == 1 or cluster.changed("address"):
        return cluster.model_copy(update={"launcher": _SRUN})
    return cluster.model_copy(update={"launcher": _SRUN, "address": _own_address()})


def _own_address() -> str:
    node = os.environ.get("SLURMD_NODENAME")
    if not node:
        raise BadInput("cluster.launcher is slurm, so the run must start on the job's first node, as sbatch does.")
    address = re.search(r"NodeAddr=(\S+)", _scontrol("show", "node", node))
    return socket.gethostbyname(address[1] if address else node)


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=False)
    except OSError as error:
        raise RunFailed(f"Cannot run scontrol: {error.strerror}.") from None
    if done.returncode:
        raise RunFailed(f"scontrol {' '.join(arguments)} failed: {done.stderr.strip()}")
    return done.stdout
