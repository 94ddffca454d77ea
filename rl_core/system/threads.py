"""Lets the trainer and the embedded generator, each on a thread of its own, take turns on the CPU's cores."""

import ctypes

_OMP_PAUSE_SOFT = 1


def release_openmp_threads() -> None:
    """Ends this thread's OpenMP workers, until it next computes.

    With more workers than cores, even idle ones, GNU OpenMP puts them to sleep between any two operations,
    which slows the thread that is computing.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)
