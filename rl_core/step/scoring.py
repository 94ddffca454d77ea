"""Gives samples the trainer's logprobs. Masked samples get them too, but dropped and empty ones do not."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rl_core.algorithm.updates import Tokens, split_logprobs
from rl_core.samples.arrays import TEACHER_LOGPROBS, UNTRUNCATED_LOGPROBS
from rl_core.samples.sample import Floats, Sample, Samples
from rl_core.trainer.protocol import Logprobs, Trainer


def score_reference(trainer: Trainer, samples: Sequence[Sample]) -> Samples:
    """Adds the reference policy's logprobs."""
    logprobs = trainer.score(_sequences(samples), reference=True)
    return Samples(replace(sample, reference_logprobs=logprobs.get(number)) for number, sample in enumerate(samples))


def score_teacher(trainer: Trainer, samples: Sequence[Sample]) -> Samples:
    """Adds the teacher's logprobs."""
    taught = list(samples)
    for number, logprobs in trainer.score(_sequences(samples), teacher=True).items():
        taught[number] = replace(samples[number], arrays={**samples[number].arrays, TEACHER_LOGPROBS: logprobs})
    return Samples(taught)


def score_policy(trainer: Trainer, samples: Sequence[Sample], known: Logprobs) -> Samples:
    """Adds the policy's logprobs. `known` has those that a backward pass has already computed."""
    logprobs = score_remaining(trainer, _sequences(samples), known)
    return Samples(_scored(sample, logprobs.get(number)) for number, sample in enumerate(samples))


def score_remaining(trainer: Trainer, sequences: Mapping[int, Tokens], known: Logprobs) -> Logprobs:
    """Returns the logprobs of all sequences, and scores only those that are not known yet."""
    remaining = {number: tokens for number, tokens in sequences.items() if number not in known}
    if not remaining:
        return known
    return known | trainer.score(remaining)


def _sequences(samples: Sequence[Sample]) -> dict[int, Tokens]:
    return {number: Tokens.of(sample) for number, sample in enumerate(samples) if sample.length and not sample.dropped}


def _scored(sample: Sample, logprobs: Floats | None) -> Sample:
    arrays = {array: values for array, values in sample.arrays.items() if array is not UNTRUNCATED_LOGPROBS}
    if logprobs is None:
        return replace(sample, policy_logprobs=None, arrays=arrays)
    logprobs, untruncated = split_logprobs(logprobs)
    if untruncated is not None:
        arrays[UNTRUNCATED_LOGPROBS] = untruncated
    return replace(sample, policy_logprobs=logprobs, arrays=arrays)
