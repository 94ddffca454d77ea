"""The `checkpointing` section."""

import re
from collections.abc import Iterator
from datetime import timedelta

from pydantic import NonNegativeInt, PositiveInt, field_validator

from rl_core.config.base import Section, require


class Checkpointing(Section):
    """When checkpoints are saved, and which are kept."""

    enabled: bool = True
    """Save checkpoints. Even if false, a run leaves its final weights, and one that ends early saves a checkpoint."""
    save_period: PositiveInt = 10
    """The number of steps between checkpoints. The last step is saved too."""
    keep_top_k: NonNegativeInt = 1
    """How many checkpoints to keep beside the latest: the best, and then the most recent. A validation that is among
    the best is always saved."""
    metric_name: str | None = None
    """The metric that ranks checkpoints. Null means `validation/accuracy`, or `train/reward` without validation. For
    SFT and DPO, it means `validation/loss` or `train/loss`."""
    higher_is_better: bool | None = None
    """Whether a higher value of `metric_name` makes a checkpoint better. Null means true, unless that is a loss."""
    checkpoint_must_save_by: str | None = None
    """A time as `DD:HH:MM:SS`. The run saves and stops before it has run so long, and its next start resumes it."""

    @field_validator("checkpoint_must_save_by", mode="before")
    @classmethod
    def _check_time_limit(cls, text: object) -> object:
        is_time = isinstance(text, str) and re.fullmatch(r"\d{1,3}(:\d{1,2}){3}", text) and text.strip("0:")
        require(text is None or is_time, 'write a time above zero as DD:HH:MM:SS, in quotes: "00:03:45:00".')
        return text

    @property
    def sign(self) -> int:
        """The factor that makes the better of two scores the higher one."""
        if self.higher_is_better is None:
            return -1 if (self.metric_name or "").endswith("loss") else 1
        return 1 if self.higher_is_better else -1

    @property
    def time_limit(self) -> timedelta | None:
        if self.checkpoint_must_save_by is None:
            return None
        days, hours, minutes, seconds = map(int, self.checkpoint_must_save_by.split(":"))
        return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        keys = ("save_period", "keep_top_k", "metric_name", "higher_is_better")
        return self.unused_unless(self.enabled, "unless `enabled` is true", *keys)
