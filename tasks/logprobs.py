"""The trainer's passes over a step's samples that come before the gates."""

from typing import TYPE_CHECKING

from prefect import task

from rl_core.config.recipe import Recipe
from rl_core.samples.sample import Samples
from rl_core.step import stages
from rl_core.step.clock import timed
from rl_core.step.stages import HeldGradient
from tasks.runtime.options import RUN_ONCE

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


@task(**RUN_ONCE)
@timed("timing/train/logprobs")
def score_reference(engines: "Engines", samples: Samples, recipe: Recipe) -> Samples:
    """Adds the reference policy's logprobs, if the recipe has a KL penalty."""
    return stages.score_reference(engines.for_training(), samples, recipe)


@task(**RUN_ONCE)
@timed("timing/train/logprobs")
def precompute_gradient(engines: "Engines", samples: Samples, recipe: Recipe) -> HeldGradient | None:
    """Runs the backward pass early, unless logprobs could change the update. Its forward pass saves a scoring pass."""
    return stages.precompute_gradient(engines.for_training(), samples, recipe)


@task(**RUN_ONCE)
@timed("timing/train/logprobs")
def score_logprobs(engines: "Engines", samples: Samples, gradient: HeldGradient | None) -> Samples:
    """Adds the policy's logprobs. It scores only the samples that `precompute_gradient` did not see."""
    return stages.score_logprobs(engines.for_training(), samples, gradient)
