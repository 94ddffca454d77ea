"""The start of the trainer and the generator."""

import logging
from typing import TYPE_CHECKING

from prefect import task

from rl_core.cluster.jobs import Jobs
from rl_core.store.checkpoints import Checkpoint
from tasks.runtime.messages import say, warn, warn_from_any_thread
from tasks.runtime.options import RUN_ONCE
from tasks.runtime.pools import pool_launcher
from tasks.runtime.run import Run

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


@task(**RUN_ONCE)
def start_engines(run: Run, checkpoint: Checkpoint | None) -> "Engines":
    """Loads the weights, or the checkpoint, into the engines, proves that they agree, and records what they chose."""
    # These load Megatron, which must not happen before a deployed run has claimed its GPUs.
    from rl_core.run.agreement import check_agreement
    from rl_core.run.starting import open_engines

    recipe = run.recipe
    data = run.data
    launcher = pool_launcher(recipe.cluster)
    jobs = Jobs(run.folder.path / "exchange", run.folder.logs, recipe.cluster, data.loop.monitor, launcher)
    manifest = run.folder.manifest
    total_updates = manifest.schedule_updates
    assert total_updates
    opening = open_engines(recipe, data.plan, data.loop, jobs, total_updates, checkpoint, warn_from_any_thread())
    engines = run.cleanup.enter_context(opening)
    plan = engines.plan
    choices = {"budget": str(plan.budget)}
    fallbacks = dict(plan.fallbacks)
    if recipe.generates:
        error = check_agreement(engines, recipe.policy.generation)
        logging.getLogger("prefect.winnow").info("On the same weights, the engines' logprob error is %.6f.", error)
        choices |= engines.generator.choices
        fallbacks |= engines.generator.fallbacks
    info = engines.for_training().info()
    if plan.layout.backend == "vllm":
        choices["weight_transport"] = plan.layout.weight_transport
    recorded = info.model_dump(exclude={"free_gib"}) | {"choices": choices, "fallbacks": fallbacks}
    run.folder.write_manifest(manifest.model_copy(update=recorded))
    say(f"The trainer computes in {info.precision}, on {info.hardware}.")
    if info.free_gib:
        say(f"The budget has {plan.budget}.")
    for kernel, reason in info.kernel_fallbacks.items():
        warn(f"The fused {kernel} is not used, and the slower plain path is: {reason}")
    for choice, reason in fallbacks.items():
        warn(f"The {choice} fell back to {choices[choice]}, because the faster way failed its proof: {reason}")
    return engines
