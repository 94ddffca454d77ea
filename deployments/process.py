"""Settings that must be in place before a training process has allocated anything."""

import os
import platform
import sys
from pathlib import Path

# On a CPU, activations come from malloc, and touching fresh pages costs 40 times as much as reusing old ones.
ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", "trim_threshold=17179869184", "hugetlb=1", "arena_max=1")
)


def tune_allocator() -> None:
    """Restarts this program with glibc's allocator tuned, unless there is a GPU or `GLIBC_TUNABLES` is set."""
    if platform.libc_ver()[0] != "glibc":
        return
    if "GLIBC_TUNABLES" in os.environ or Path("/dev/nvidiactl").exists():
        return
    command = [sys.executable, *sys.orig_argv[1:]]
    os.execve(sys.executable, command, os.environ | {"GLIBC_TUNABLES": ALLOCATOR})
