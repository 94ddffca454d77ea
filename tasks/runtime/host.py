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
from tasks.runtime.messages import say, warn

_CLAIMS = ExitStack()  # never closed: CUDA keeps its devices for the life of the process
_POLL_SECONDS = 2


def prepare_host(*, cpu_will_do: bool = False) -> None:
    """Does nothing outside a deployment, or when it has been done."""
    turn_telemetry_off()
    if deployment.id and not Path(os.environ.get("WINNOW_HOME", "")).expanduser().is_absolute():
        raise BadInput(
            "A deployed run needs an absolute WINNOW_HOME, or it would be lost with the worker's temporary folder. "
            "Set it, and deploy again."
        )
    if is_git_url(project := os.environ.get("WINNOW_PROJECT", "")):
        folder = check_out(project, str(flow_run.id))
        os.environ["WINNOW_PROJECT"] = str(folder)
        say(f"The project is at commit {folder.name[:12]}.")
    elif project and not Path(project).expanduser().is_dir():
        raise BadInput(f"The project folder {project} is not on this host.")
    if count := int(os.environ.pop("WINNOW_GPUS", None) or 0):
        _claim_gpus(count, cpu_will_do)


def _claim_gpus(count: int, cpu_will_do: bool) -> None:
    devices = host_gpus()
    if not devices and cpu_will_do:
        warn("This host has no GPU, so the engine runs on its CPU.")
        return
    if count > len(devices):
        raise BadInput(f"The job variable `gpus` is {count}, and this host has {len(devices)} GPUs.")
    if not (taken := try_claim(devices, count, _CLAIMS)):
        say(f"Waiting until {count} of this host's {len(devices)} GPUs are free.")
    while not taken:
        time.sleep(_POLL_SECONDS)
        taken = try_claim(devices, count, _CLAIMS)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(taken)
    say(f"Using the GPUs {', '.join(taken)}.")
