"""Winnow's library. `replay_samples` and the errors are its public surface; the rest may change."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rl_core.errors import BadInput, RunFailed, WinnowError

if TYPE_CHECKING:
    from rl_core.algorithm.replay import Replay

__all__ = ["BadInput", "RunFailed", "WinnowError", "replay_samples"]


def replay_samples(samples: Sequence[Mapping[str, Any]], config: Mapping[str, Any] | None = None) -> "Replay":
    """Applies Winnow's gates, advantages and loss to one batch from any trainer. See docs/gates.md."""
    from rl_core.algorithm.replay import replay  # It loads torch, which importing the package must not.

    return replay(samples, config or {})
