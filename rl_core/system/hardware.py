"""Names this host's hardware, so that a run can record what it ran on."""

import os
import platform
from contextlib import suppress
from pathlib import Path

import torch


def describe_hardware() -> str:
    if gpus := torch.cuda.device_count():
        return f"{gpus} × {torch.cuda.get_device_properties(0).name}"
    return f"{os.cpu_count()} cores of {cpu_name()}"


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
