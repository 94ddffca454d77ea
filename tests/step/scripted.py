"""A step's logic without Prefect, a generator or a reward: scripted samples go through the real trainer."""

from dataclasses import dataclass, field

import numpy as np

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.rewards import group_rows
from rl_core.rollout.source import Draw
from rl_core.samples.sample import Samples
from rl_core.step.passes import Passes


@dataclass
class ScriptedSource:
    """`early` lists the numbers of the groups that finish before the step does, in their order."""

    samples: list
    early: list = field(default_factory=list)

    def draw(self, step, on_groups):
        groups = group_rows(self.samples)
        for number in self.early if on_groups else []:
            on_groups(Samples(self.samples[row] for row in groups[number]))
        return Draw(Samples(self.samples), position=len(groups), last=True)


class ScoringNan:
    """A trainer whose logprobs of some samples are NaN, in every pass of the policy."""

    def __init__(self, trainer, samples):
        self.trainer = trainer
        self.spoiled = {id(sample.token_ids) for sample in samples}

    def __getattr__(self, name):
        return getattr(self.trainer, name)

    def score(self, sequences, reference=False):
        logprobs = self.trainer.score(sequences, reference=reference)
        return logprobs if reference else self.spoil(logprobs, sequences)

    def forward_backward(self, update):
        return self.spoil(self.trainer.forward_backward(update), tokens_of(update))

    def add_gradient(self, update, is_first):
        return self.spoil(self.trainer.add_gradient(update, is_first=is_first), tokens_of(update))

    def spoil(self, logprobs, sequences):
        return {row: own * np.nan if id(sequences[row].ids) in self.spoiled else own for row, own in logprobs.items()}


def tokens_of(update):
    return {number: row.tokens for number, row in update.rows.items()}


def up_to_the_update(trainer, source, schedule, config):
    """The loop's stages before the update. Returns the masked batch and the held gradient."""
    passes = Passes(lambda: trainer, schedule, config)
    draw = source.draw(1, passes.while_waiting)
    samples, gradient = passes.finish(draw.samples)
    return mask_batch(samples, config), gradient
