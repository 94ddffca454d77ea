"""A sample and its facts. Nothing about it is inferred from position, role, padding or text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from rl_core.samples.arrays import TokenArrays, check_arrays
from rl_core.samples.images import PlacedImage

type Floats = NDArray[np.floating]
type Ints = NDArray[np.integer]
type Flags = NDArray[np.bool_]
type FinishReason = Literal["stop", "length"]
type GateResult = float | bool | str
"""What a user's gate function made of a sample: a number, a verdict, or as text the reason why it failed."""

MAX_REWARD = 1e9
"""The largest magnitude of a real reward.

No estimator gives an advantage above 2e6 times this, and the gradient's norm overflows float32 at about 2e19.
"""
_SAFE_EXPONENT = 60.0  # Below this, a sum of exponentials fits float32.


@dataclass(frozen=True)
class Turn:
    """The tokens `start:end` of a sample, generated in one request. In a stored sample, they are trained on."""

    start: int
    end: int
    finish_reason: FinishReason = "stop"
    weight_version: int = 0
    """How many steps the generator's weights had been trained when the request began."""
    invalid_tool_call: bool = False
    malformed_thinking: bool = False
    context_start: int = 0
    """The first token that the model saw. It is above 0 after the agent has rewritten the history."""


@dataclass(frozen=True)
class Disagreement:
    """How far the trainer's logprobs are from the generator's. NaN if there are none, or one is not finite."""

    error: float = math.nan
    """The mean of exp|gap| over generated tokens."""
    worst_gap: float = math.nan
    """The largest |gap|, in nats. A single bad token barely moves the mean of a long sample."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One rollout, or one stored conversation. Each logprob array has an entry for every token of its turns."""

    id: str
    group_id: str
    token_ids: Ints
    turns: tuple[Turn, ...]
    generation_logprobs: Floats | None = None
    """The generator's logprobs. A stored sample has none."""
    reward: float = math.nan
    """The reward as the environment gave it, or NaN if it gave none."""
    truncated: bool = False
    """A turn was cut off at its token limit, or the conversation overflowed the context."""
    flagged: bool = False
    """The environment asked for this sample to be masked."""
    failure: str | None = None
    """Why the rollout failed, if it did."""
    dropped: str | None = None
    """Why dynamic sampling left the sample out of the batch, if it did."""
    policy_logprobs: Floats | None = None
    """The trainer's logprobs under the current weights, once the sample has been scored."""
    reference_logprobs: Floats | None = None
    task: str = ""
    prompt_id: str = ""
    seed: int = 0
    arrays: TokenArrays = field(default_factory=dict)
    images: tuple[PlacedImage, ...] = ()
    environment: str | None = None
    data_source: str | None = None
    stated_correct: bool | None = None
    """Whether the reward code called the reply correct, if it said so."""
    reward_parts: Mapping[str, float | None] = field(default_factory=dict)
    """The unweighted parts of the reward. A part that does not apply to this sample is None."""
    reward_info: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the reward code returned."""
    gate_results: Mapping[str, GateResult] = field(default_factory=dict)
    """The results of the user's own gates, once they have measured the sample."""
    reward_error: str | None = None
    """How the reward's code failed on this reply, if no outage explains it. Any `reward` is then a penalty."""
    had_outage: bool = False
    """A service that the environment needs was down, so the failure says nothing about the reply."""
    preferred: bool | None = None
    """For a reply of a preference pair, whether it is the chosen one. The pair is its group."""
    prompt: str | None = None
    """The text before the first turn. It is only for those who read the ledger, who decode the tokens without it."""
    completion: str | None = None
    """The text of the turns, one to a line. It is only for those readers too."""
    reference: str | None = None
    """The row's reference answer. Of several accepted answers, it is the first."""
    row: Mapping[str, Any] | None = None
    """The dataset's row. The ledger does not keep it."""
    prompt_key: int | None = None
    """It is equal for samples whose rows ask the same. The ledger does not keep it."""

    def __post_init__(self) -> None:
        if self.arrays:
            check_arrays(self.arrays, input_tokens=self.turns[-1].end - 1, generated_tokens=self.length)

    @cached_property
    def length(self) -> int:
        """The number of tokens in its turns."""
        return sum(turn.end - turn.start for turn in self.turns)

    @property
    def is_stored(self) -> bool:
        """It comes from a dataset, so it has neither a generator's logprobs nor a reward."""
        return self.generation_logprobs is None

    @property
    def positions(self) -> Ints:
        """Where the generated tokens are in `token_ids`."""
        return np.concatenate([np.arange(0), *(np.arange(turn.start, turn.end) for turn in self.turns)])

    @property
    def context_starts(self) -> tuple[int, ...]:
        """`token_ids` holds each context in which turns were sampled, one after another. They begin here."""
        return tuple(sorted({0, *(turn.context_start for turn in self.turns)}))

    @property
    def has_reward(self) -> bool:
        return self.failure is None and abs(self.reward) <= MAX_REWARD

    @property
    def correct(self) -> bool:
        if self.stated_correct is None:
            return self.failure is None and self.reward == 1
        return self.failure is None and self.stated_correct

    @property
    def weight_version(self) -> int | None:
        """The version of the weights that generated the oldest turn."""
        if self.is_stored:
            return None
        return min((turn.weight_version for turn in self.turns), default=None)

    @cached_property
    def disagreement(self) -> Disagreement:
        if self.generation_logprobs is None or self.policy_logprobs is None or not self.length:
            return Disagreement()
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = self.generation_logprobs - self.policy_logprobs
            np.abs(gaps, out=gaps)
            worst = float(gaps[gaps.argmax()])  # argmax finds a NaN first.
            if not math.isfinite(worst):
                return Disagreement()
            if worst > _SAFE_EXPONENT:
                gaps = gaps.astype(np.float64)
            total = float(np.add.reduce(np.exp(gaps, out=gaps)))
        return Disagreement(error=total / len(gaps), worst_gap=worst)


class Samples(Sequence[Sample]):
    """A read-only list of samples.

    Prefect walks through every list and dataclass in a task's arguments, which takes seconds for a large batch. It
    does not look inside a plain class such as this one.
    """

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples = tuple(samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...

    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        return self._samples[index]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)

    def __len__(self) -> int:
        return len(self._samples)
