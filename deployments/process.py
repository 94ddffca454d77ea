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
    """Starts this program again under glibc's tunables, unless there is a GPU or the user has set their own."""
    if platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ and not Path("/dev/nvidiactl").exists():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": ALLOCATOR})
