"""The `guards` section."""

from pydantic import Field, PositiveInt

from rl_core.config.base import Section


class Guards(Section):
    """The limits that stop a run whose steps keep going wrong."""

    max_masked_fraction: float | None = Field(0.95, ge=0, lt=1)
    """A step is bad if gates mask more than this share of its samples. Null turns this guard off."""
    max_logprob_error: float | None = Field(1.5, gt=1)
    """A step is bad if its median logprob error is above this. For a sample n steps old, the limit is this^(n + 1)."""
    patience: PositiveInt = 5
    """The run stops after this many steps in a row that are bad in the same way, or whose gradient is not finite."""
