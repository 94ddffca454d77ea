"""Declares the gates. Each one's switch, metrics, ledger columns, preflight probe and docs follow from its entry."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from pydantic import BaseModel

from rl_core.samples.arrays import TEACHER_LOGPROBS
from rl_core.samples.sample import MAX_REWARD, Flags, Floats, Sample


@dataclass(frozen=True)
class Gate:
    """A rule that masks samples.

    It fires when a sample's measure is above the threshold, and masks only if it is on.
    """

    name: str
    summary: str
    measure: Callable[[Sample], float]
    plant: Callable[[Sample], Sample]
    """Returns a copy of a healthy sample with a fault on which this gate, and no other, fires."""
    key: str | None = None
    """The recipe key that holds its switch or its threshold. A gate without one is always on."""
    default_threshold: float = 0.0
    """The threshold when the key holds no number. It lets a gate that is off say what it would have masked."""
    needs_rollouts: bool = False
    """It reads what only a generator or an environment can say, so it is off for stored samples."""

    def applies(self, config: BaseModel) -> bool:
        return not self.needs_rollouts or attrgetter("generates")(config)

    def enabled(self, config: BaseModel) -> bool:
        if not self.applies(config):
            return False
        if self.key is None:
            return True
        return attrgetter(self.key)(config) not in (None, False)

    def threshold(self, config: BaseModel) -> float:
        setting = attrgetter(self.key)(config) if self.key else None
        return setting if isinstance(setting, float) else self.default_threshold

    def read(self, samples: Sequence[Sample], config: BaseModel) -> "Reading":
        """Measures every sample, whether or not the gate is on."""
        values = np.fromiter(map(self.measure, samples), np.float64, len(samples))
        return Reading(self.enabled(config), self.threshold(config), values)


@dataclass(frozen=True)
class Reading:
    """One gate's measure of every sample in a batch."""

    enabled: bool
    threshold: float
    values: Floats
    is_verdict: Flags | bool = False
    """Marks the values that stand for true or false, to which the threshold does not apply."""

    @property
    def fired(self) -> Flags:
        return self.values > np.where(self.is_verdict, 0, self.threshold)

    @property
    def masks(self) -> Flags:
        return self.fired & self.enabled


@dataclass(frozen=True)
class OwnGate(Gate):
    """One of the user's `gates`. Its function has run in a worker before, and has left its result in the sample."""

    def enabled(self, config: BaseModel) -> bool:
        return bool(_own_settings(config)[self.name].enabled)

    def threshold(self, config: BaseModel) -> float:
        return float(_own_settings(config)[self.name].threshold)

    def read(self, samples: Sequence[Sample], config: BaseModel) -> Reading:
        is_verdict = np.array([isinstance(sample.gate_results.get(self.name), bool) for sample in samples], dtype=bool)
        return replace(super().read(samples, config), is_verdict=is_verdict)


_own_settings = attrgetter("course.gates")


def _own_gate(section: str, name: str) -> OwnGate:
    def measure(sample: Sample) -> float:
        result = sample.gate_results.get(name, math.nan)
        return math.nan if isinstance(result, str) else result

    return OwnGate(
        name=name,
        key=f"{section}.gates.{name}.enabled",
        summary="The recipe's own function returned true, or a number above the threshold.",
        measure=measure,
        plant=lambda sample: replace(sample, gate_results={name: True}),
    )


def _count_non_finite(sample: Sample) -> int:
    """Counts a sample's logprobs that are not finite, and its reward if it needs one and that is unusable."""
    count = 0
    if not (sample.has_reward or sample.is_stored or sample.failure is not None):
        count += 1
    unchecked = [sample.reference_logprobs, sample.arrays.get(TEACHER_LOGPROBS)]
    # A finite disagreement already shows that the generator's and the policy's logprobs are all finite.
    if not math.isfinite(sample.disagreement.worst_gap):
        unchecked += [sample.generation_logprobs, sample.policy_logprobs]
    for logprobs in unchecked:
        if logprobs is not None:
            count += len(logprobs) - int(np.count_nonzero(np.isfinite(logprobs)))
    return count


def _with_nan(sample: Sample) -> Sample:
    logprobs = np.full(sample.length, np.nan, np.float32)
    if sample.is_stored:
        return replace(sample, policy_logprobs=logprobs)
    return replace(sample, generation_logprobs=logprobs)


def _with_disagreement(sample: Sample) -> Sample:
    if sample.generation_logprobs is None:
        return sample
    return replace(sample, generation_logprobs=sample.generation_logprobs - 10)


GATES = (
    Gate(
        name="rollout_failed",
        summary="The rollout has no reward, because of an outage or an error that is not penalised.",
        measure=lambda sample: sample.failure is not None,
        plant=lambda sample: replace(sample, failure="planted failure", reward=math.nan),
    ),
    Gate(
        name="non_finite",
        summary=f"The reward is NaN or beyond ±{MAX_REWARD:,.0f}, or a generated token's logprob is NaN or infinite.",
        measure=_count_non_finite,
        plant=_with_nan,
    ),
    Gate(
        name="overlong",
        key="grpo.overlong_filtering",
        summary="A turn was cut off at its token limit, or the conversation overflowed the context.",
        measure=attrgetter("truncated"),
        plant=lambda sample: replace(sample, truncated=True),
        needs_rollouts=True,
    ),
    Gate(
        name="env_flag",
        key="env.should_mask_flagged_samples",
        summary="The environment set `mask_sample`.",
        measure=attrgetter("flagged"),
        plant=lambda sample: replace(sample, flagged=True),
        needs_rollouts=True,
    ),
    Gate(
        name="seq_logprob_error",
        key="grpo.seq_logprob_error_threshold",
        default_threshold=2.0,
        summary="Generator and trainer disagree: the mean over tokens of exp(abs(logprob gap)) is above the threshold.",
        measure=attrgetter("disagreement.error"),
        plant=_with_disagreement,
        needs_rollouts=True,
    ),
)
GATE_NAMES = tuple(gate.name for gate in GATES)
PAIR_GATE = "other_reply"
"""The reason for which a reply of a preference pair is masked when a gate has masked only the other one."""


def gates_for(config: BaseModel) -> tuple[Gate, ...]:
    """Returns the built-in gates, and then the recipe's own."""
    section = attrgetter("course.key")(config)
    return (*GATES, *(_own_gate(section, name) for name in _own_settings(config)))
