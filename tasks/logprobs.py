"""The trainer's view of the sampled tokens."""

from rl_core.rollout.collector import Rollouts
from rl_core.trainer.stages import Scored, score_samples
from tasks.runtime.run import Run
from tasks.runtime.stage import stage


@stage("timing/train/logprobs")
def score_logprobs(run: Run, rollouts: Rollouts) -> Scored:
    """Scores every sample. Where no gate waits for the result, this is also the backward pass."""
    return score_samples(run.engines.for_training(), rollouts.samples, run.recipe)
