"""Decides the fate and the advantage of every sample in a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from rl_core.algorithm.advantages import Advantages, estimate_advantages
from rl_core.algorithm.rewards import shaped_rewards
from rl_core.config.recipe import Algorithm
from rl_core.samples.gates import GATES, Reading
from rl_core.samples.sample import Flags, Floats, Sample

type Fate = Literal["trained", "masked", "dropped"]


@dataclass(frozen=True)
class MaskedBatch:
    """Every generated sample of a step. Each row is exactly one of trained, masked and dropped."""

    samples: Sequence[Sample]
    rewards: Floats
    """Scaled and shaped; NaN where there is no real reward."""
    gates: Mapping[str, Reading]
    dropped: Flags
    masked: Flags
    advantages: Advantages

    @cached_property
    def trained(self) -> Flags:
        return ~(self.masked | self.dropped)

    @cached_property
    def reasons(self) -> list[list[str]]:
        """For each row, the gates that masked it, in the order of their declaration."""
        reasons: list[list[str]] = [[] for _ in self.samples]
        for name, reading in self.gates.items():
            for row in np.flatnonzero(reading.masks & self.masked):
                reasons[row].append(name)
        return reasons

    def masked_first_by(self, gate: str) -> Flags:
        """The books charge a masked sample to its first reason."""
        return np.array([reasons[:1] == [gate] for reasons in self.reasons], dtype=bool)

    def fate(self, row: int) -> Fate:
        return "dropped" if self.dropped[row] else "masked" if self.masked[row] else "trained"


def mask_batch(samples: Sequence[Sample], config: Algorithm, masked_upstream: Flags | None = None) -> MaskedBatch:
    """Rows that another trainer has already masked stay so, for the reason `unknown`."""
    if not config.loss_fn.reference_policy_kl_penalty:  # a reference that nothing uses must not mask anything
        samples = [s if s.reference_logprobs is None else replace(s, reference_logprobs=None) for s in samples]
    rewards = shaped_rewards(samples, config.grpo)
    gates = {} if masked_upstream is None else {"unknown": Reading(True, 0, masked_upstream.astype(np.float64))}
    gates |= {gate.name: gate.read(samples, config) for gate in GATES}
    dropped = np.array([sample.dropped is not None for sample in samples], dtype=bool)
    masked = np.any([reading.masks for reading in gates.values()], axis=0) & ~dropped
    excluded = np.any(
        [np.isnan(rewards), dropped, *(gates[n].masks for n in config.grpo.exclude_from_baseline)], axis=0
    )
    advantages = estimate_advantages(samples, rewards, ~excluded, ~(masked | dropped), config)
    return MaskedBatch(samples, rewards, gates, dropped, masked, advantages)
