"""Decides the fate and the advantage of every sample in a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from rl_core.algorithm.advantages import Advantages
from rl_core.algorithm.objectives import objective_of
from rl_core.algorithm.rewards import group_rows, shaped_rewards
from rl_core.config.recipe import Algorithm
from rl_core.samples.gates import PAIR_GATE, Reading, gates_for
from rl_core.samples.sample import Flags, Floats, Sample, Samples

type Fate = Literal["trained", "masked", "dropped"]


@dataclass(frozen=True)
class MaskedBatch:
    """Every generated sample of a step. Each row is exactly one of trained, masked and dropped."""

    samples: Samples
    rewards: Floats
    """The rewards after scaling and shaping. A sample without a real reward has NaN."""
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
        """Marks the rows whose first reason is this gate. The sample counts charge each masked row to that one."""
        return np.array([reasons[:1] == [gate] for reasons in self.reasons], dtype=bool)

    def fate(self, row: int) -> Fate:
        if self.dropped[row]:
            return "dropped"
        return "masked" if self.masked[row] else "trained"


def mask_batch(samples: Sequence[Sample], config: Algorithm, masked_upstream: Flags | None = None) -> MaskedBatch:
    """Applies the gates, and estimates the advantages.

    The rows in `masked_upstream` were masked by another trainer. They stay masked, for the reason `unknown`.
    """
    objective = objective_of(config)
    if not config.has_reference:  # A reference that nothing uses must not mask anything.
        samples = list(map(_without_reference, samples))
    if config.course.masks_by_own_gates:
        samples = [_failed_by_own_gate(sample, config) for sample in samples]
    rewards = shaped_rewards(samples, config.grpo)

    gates = {}
    if masked_upstream is not None:
        gates["unknown"] = Reading(enabled=True, threshold=0, values=masked_upstream.astype(np.float64))
    for gate in gates_for(config):
        gates[gate.name] = gate.read(samples, config)
    if objective.needs_whole_groups:
        gates[PAIR_GATE] = _rest_of_masked_groups(samples, _masked_by(gates))

    dropped = np.array([sample.dropped is not None for sample in samples], dtype=bool)
    masked = _masked_by(gates) & ~dropped
    in_baseline = ~(np.isnan(rewards) | dropped)
    for name in config.grpo.exclude_from_baseline:
        in_baseline &= ~gates[name].masks
    trained = ~(masked | dropped)
    advantages = objective.advantages(samples, rewards, in_baseline, trained)
    return MaskedBatch(Samples(samples), rewards, gates, dropped, masked, advantages)


def _masked_by(gates: Mapping[str, Reading]) -> Flags:
    masked: Flags = np.any([reading.masks for reading in gates.values()], axis=0)
    return masked


def _rest_of_masked_groups(samples: Sequence[Sample], masked: Flags) -> Reading:
    """Fires on each sample that is not masked itself, while another of its group is."""
    values = np.zeros(len(samples))
    for rows in group_rows(samples):
        values[rows] = masked[rows].any() & ~masked[rows]
    return Reading(enabled=True, threshold=0, values=values)


def _without_reference(sample: Sample) -> Sample:
    return sample if sample.reference_logprobs is None else replace(sample, reference_logprobs=None)


def _failed_by_own_gate(sample: Sample, config: Algorithm) -> Sample:
    """Fails a sample that an enabled gate of the user's could not measure. A gate that is off changes nothing."""
    for name, gate in config.course.gates.items():
        result = sample.gate_results.get(name)
        if gate.enabled and isinstance(result, str):
            return replace(sample, failure=sample.failure or result)
    return sample
