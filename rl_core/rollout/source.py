"""Defines where a run's samples come from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rl_core.algorithm.metrics import Metrics
from rl_core.samples.sample import Samples
from rl_core.store.checkpoints import Progress

type OnGroups = Callable[[Samples], None]
"""Takes the samples of one or more whole groups."""


@dataclass(frozen=True)
class Draw:
    """All the samples of one step."""

    samples: Samples
    position: int
    """How many prompts the run has drawn, this step's included."""
    last: bool
    """The run has no step after this one."""
    metrics: Metrics = field(default_factory=dict)
    state: Mapping[str, int] = field(default_factory=dict)
    """A copy of what the source must remember after this step, for its checkpoint."""
    error: str | None = None
    """Says why the step could not be filled. The run fails once these samples are in the ledger."""
    unfinished: tuple[int, ...] = ()
    """The positions of the prompts that were drawn, and that no step has taken yet."""


class SampleSource(Protocol):
    def has_step_after(self, progress: Progress) -> bool:
        """Tells whether the run goes on from here."""

    def draw(self, step: int, on_groups: OnGroups | None) -> Draw:
        """Waits for a step's samples. Meanwhile `on_groups` may get groups that have finished, each at most once."""

    def validate(self) -> Samples:
        """Waits for the validation samples."""

    def abandon(self) -> None:
        """Cancels the work that is under way, so that the trainer can have the GPUs."""
