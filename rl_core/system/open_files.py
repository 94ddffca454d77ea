"""Keeps a run's connections within the limit on open files."""

import resource
from contextlib import suppress

_WANTED_FILES = 2**16
_OTHER_FILES = 256
"""Logs, databases, weight files and the connections of control calls get this many."""
_CONNECTIONS_PER_ROLLOUT = 3
"""A rollout in Gym has the most: to its agent, from its agent, and to the generator."""
_FEWEST_ROLLOUTS = 8


def connected_rollouts() -> int:
    """Raises the limit as far as it may, and returns how many rollouts can then hold connections at once."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if soft == resource.RLIM_INFINITY:
        soft = wanted
    if soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return max(_FEWEST_ROLLOUTS, (soft - _OTHER_FILES) // _CONNECTIONS_PER_ROLLOUT)
