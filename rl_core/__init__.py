"""Winnow's library. `open_run`, `replay_samples` and the errors are its public surface; the rest may change."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from rl_core.errors import BadInput, RunFailed, WinnowError

if TYPE_CHECKING:
    from rl_core.algorithm.replay import Replay
    from rl_core.analysis.opened import OpenedRun

__all__ = ["BadInput", "RunFailed", "WinnowError", "open_run", "replay_samples"]


def open_run(run: str | PathLike[str]) -> "OpenedRun":
    """Opens a run by its id, a prefix of that, its folder or `latest`. See docs/python.md."""
    from rl_core.analysis.opened import OpenedRun
    from rl_core.store.folder import find_run

    return OpenedRun(find_run(fspath(run)))


def replay_samples(samples: Sequence[Mapping[str, Any]], config: Mapping[str, Any] | None = None) -> "Replay":
    """Applies Winnow's gates, advantages and loss to one batch from any trainer. See docs/gates.md."""
    from rl_core.algorithm.replay import replay  # It loads torch, which importing the package must not.

    return replay(samples, config or {})
