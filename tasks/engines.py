"""Starts the trainer and the generator."""

import logging
from contextlib import closing

from tasks.runtime.pools import pool_launcher
from tasks.runtime.run import Run
from tasks.runtime.stage import stage


@stage()
def start_engines(run: Run) -> None:
    """Loads the weights, or the checkpoint, into both engines and proves that they agree."""
    from rl_core.run.engines import Engines  # loads Megatron, which registering a deployment does not need
    from rl_core.run.rollout_queue import RolloutQueue

    assert run.checked.plan
    engines = Engines(run.recipe, run.checked.plan, run.loop, run.folder.path, pool_launcher(run.recipe.cluster))
    run.engines = run.resources.enter_context(closing(engines))
    error = engines.start(run.checked.prompts.total_steps * run.recipe.updates_per_step, run.checkpoint)
    logging.getLogger("prefect.winnow").info("The probe's logprob error is %.6f.", error)
    run.rollouts = RolloutQueue(engines, run.checked, run.progress)
