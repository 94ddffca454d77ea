"""Makes a worker's process ready for a flow: its home, its project and its GPUs."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

from prefect.runtime import deployment, flow_run

from rl_core.cluster.gpus import host_gpus, try_claim
from rl_core.cluster.project import check_out, is_git_url
from rl_core.errors import BadInput
from rl_core.system.machine import turn_telemetry_off
from tasks.runtime.messages import leave_out_finished_tasks, say, warn

_CLAIMS = ExitStack()  # never closed: CUDA keeps its devices for the life of the process
_POLL_SECONDS = 2


def prepare_host(*, allow_cpu: bool = False, needs_gpus: bool = True) -> str | None:
    """Fetches the project and claims the GPUs that a deployment asks for. It returns what `fetch_project` does.

    Outside a deployment there is nothing to fetch or claim, and a second call repeats neither.
    With `allow_cpu`, a host that has no GPU gets a warning instead of an error.
    """
    project_url = fetch_project()
    gpu_count = int(os.environ.pop("WINNOW_GPUS", None) or 0)  # removed, so that a second call claims nothing
    if gpu_count and needs_gpus:
        _claim_gpus(gpu_count, allow_cpu)
    return project_url


def fetch_project() -> str | None:
    """Checks `WINNOW_HOME` and the project. If that is a git URL, it checks the project out and returns the URL."""
    turn_telemetry_off()
    leave_out_finished_tasks()
    home = Path(os.environ.get("WINNOW_HOME", ""))
    if deployment.id and not home.expanduser().is_absolute():
        raise BadInput(
            "A deployed run needs an absolute WINNOW_HOME, or it would be lost with the worker's temporary folder. "
            "Set it, and deploy again."
        )
    project = os.environ.get("WINNOW_PROJECT", "")
    if is_git_url(project):
        folder = check_out(project, str(flow_run.id))
        os.environ["WINNOW_PROJECT"] = str(folder)
        say(f"The project is at commit {folder.name[:12]}.")
    elif project and not Path(project).expanduser().is_dir():
        raise BadInput(f"The project folder {project} is not on this host.")
    return project if is_git_url(project) else None


def _claim_gpus(count: int, allow_cpu: bool) -> None:
    """Waits until `count` of the host's GPUs are free, claims them, and hides the others from CUDA."""
    devices = host_gpus()
    if not devices and allow_cpu:
        warn("This host has no GPU, so the engine runs on its CPU.")
        return
    if count > len(devices):
        raise BadInput(f"The job variable `gpus` is {count}, and this host has {len(devices)} GPUs.")
    claimed = try_claim(devices, count, _CLAIMS)
    if not claimed:
        say(f"Waiting until {count} of this host's {len(devices)} GPUs are free.")
    while not claimed:
        time.sleep(_POLL_SECONDS)
        claimed = try_claim(devices, count, _CLAIMS)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(claimed)
    say(f"Using the GPUs {', '.join(claimed)}.")
