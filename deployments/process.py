"""Sets up a training process: its allocator and its imports."""

import gc
import os
import platform
import sys
from importlib import import_module
from pathlib import Path

# On a CPU, activations come from malloc, and touching fresh pages costs 40 times as much as reusing old ones.
ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", "trim_threshold=17179869184", "hugetlb=1", "arena_max=1")
)


def tune_allocator() -> None:
    """Restarts this program with glibc's allocator tuned, unless there is a GPU or `GLIBC_TUNABLES` is set.

    It must be called before the program has done any work.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    if "GLIBC_TUNABLES" in os.environ or Path("/dev/nvidiactl").exists():
        return
    command = [sys.executable, *sys.orig_argv[1:]]
    os.execve(sys.executable, command, os.environ | {"GLIBC_TUNABLES": ALLOCATOR})


def import_for_good(*modules: str) -> None:
    """Imports modules, and hides all objects that then exist from the garbage collector.

    The engines' libraries create a million objects that last as long as the process.
    The collector would spend seconds on them during the import, at the end of each run, and at exit.
    """
    if all(module in sys.modules for module in modules):
        return
    gc.collect()  # Garbage that is hidden would never be freed.
    gc.disable()
    try:
        for module in modules:
            import_module(module)
        gc.freeze()
    finally:
        gc.enable()
