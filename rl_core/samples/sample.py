"""A sample and its facts. Nothing about it is inferred from position, role, padding or text."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating]
type Ints = NDArray[np.integer]
type Flags = NDArray[np.bool_]
type FinishReason = Literal["stop", "length"]

_SAFE_EXPONENT = 60.0  # below this, a sum of exponentials fits float32


@dataclass(frozen=True)
class Turn:
    """The tokens `start:end` of a sample, generated in one request."""

    start: int
    end: int
    finish_reason: FinishReason = "stop"
    weight_version: int = 0
    """How many steps the generator's weights had been trained when the request began."""
    invalid_tool_call: bool = False
    malformed_thinking: bool = False


@dataclass(frozen=True)
class Disagreement:
    """How far the trainer's logprobs are from the generator's. NaN if there are none, or one is not finite."""

    error: float = math.nan
    """The mean of exp|gap| over generated tokens."""
    worst_gap: float = math.nan
    """The largest |gap|, in nats. One bad token hides in a long sample's mean."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One rollout. Each logprob array has an entry for every generated token, and for no other."""

    id: str
    group_id: str
    token_ids: Ints
    turns: tuple[Turn, ...]
    generation_logprobs: Floats
    reward: float
    """As the environment gave it; NaN if it gave none."""
    truncated: bool = False
    flagged: bool = False
    """The environment asked for this sample to be masked."""
    failure: str | None = None
    """Why the rollout failed, if it did."""
    dropped: str | None = None
    """Why dynamic sampling left the sample out of the batch, if it did."""
    policy_logprobs: Floats | None = None
    reference_logprobs: Floats | None = None
    task: str = ""
    prompt_id: str = ""
    seed: int = 0

    @property
    def length(self) -> int:
        """The number of generated tokens."""
        return len(self.generation_logprobs)

    @property
    def positions(self) -> Ints:
        """Where the generated tokens are in `token_ids`."""
        return np.concatenate([np.arange(0), *(np.arange(turn.start, turn.end) for turn in self.turns)])

    @property
    def has_reward(self) -> bool:
        return self.failure is None and math.isfinite(self.reward)

    @property
    def correct(self) -> bool:
        return self.failure is None and self.reward == 1

    @property
    def weight_version(self) -> int | None:
        return min((turn.weight_version for turn in self.turns), default=None)

    @cached_property
    def disagreement(self) -> Disagreement:
        if self.policy_logprobs is None or not self.length:
            return Disagreement()
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = self.generation_logprobs - self.policy_logprobs
            worst = float(gaps[np.abs(gaps, out=gaps).argmax()])  # argmax finds a NaN first
            if not math.isfinite(worst):
                return Disagreement()
            if worst > _SAFE_EXPONENT:
                gaps = gaps.astype(np.float64)
            return Disagreement(float(np.add.reduce(np.exp(gaps, out=gaps))) / len(gaps), worst)
