"""Winnow's library. `open_run`, `replay_samples`, `run_sandboxed` and the errors are public; the rest may change."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from rl_core.errors import BadInput, RunFailed, WinnowError

if TYPE_CHECKING:
    from rl_core.algorithm.replay import Replay
    from rl_core.analysis.opened import OpenedRun
    from rl_core.envs.workers.sandbox.run import run_sandboxed

__all__ = ["BadInput", "RunFailed", "WinnowError", "open_run", "replay_samples", "run_sandboxed"]


def open_run(run: str | PathLike[str]) -> "OpenedRun":
    """Opens a run by its id, a prefix of that, its folder or `latest`. See docs/python.md."""
    from rl_core.analysis.opened import OpenedRun
    from rl_core.store.folder import find_run

    return OpenedRun(find_run(fspath(run)))


def replay_samples(samples: Sequence[Mapping[str, Any]], config: Mapping[str, Any] | None = None) -> "Replay":
    """Applies Winnow's gates, advantages and loss to one batch from any trainer. See docs/gates.md."""
    from rl_core.algorithm.replay import replay  # It loads torch, which importing the package must not.

    return replay(samples, config or {})


if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> Any:
        """Probes the sandbox when `run_sandboxed` is imported, so that `winnow check` refuses code that needs it."""
        if name != "run_sandboxed":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rl_core.envs.workers.sandbox.run import require_sandbox, run_sandboxed

        require_sandbox()
        return run_sandboxed
