"""Dataset preparation, with the rest of the preflight. A run exists once it has passed."""

import socket
from importlib.metadata import distributions

from prefect.runtime import flow_run
from prefect.utilities.urls import url_for

from rl_core.config.loading import recipe_label
from rl_core.config.secrets import scrub
from rl_core.errors import BadInput
from rl_core.run.plan import Plan
from rl_core.run.preflight import preflight
from rl_core.run.resume import check_same_data, rewind
from rl_core.store.manifest import Manifest
from rl_core.system.files import atomic
from tasks.runtime.messages import say, warn
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.tracking.tracker import Tracker

_PACKAGES = ("winnow-rl", "torch", "megatron-core", "transformers", "vllm", "prefect", "mlflow", "math-verify")


@stage()
def prepare_dataset(run: Run) -> None:
    """Reads, checks and tokenises the data, and tries the rewards and the gates."""
    folder, source = run.folder, run.start.source
    run.checked = preflight(run.recipe, run.loop, folder.logs)
    plan = run.checked.plan
    assert plan
    if source:
        check_same_data(source, run.checked.datasets.reports)
        if source.manifest.reward_hashes != run.checked.environments.code_hashes:
            warn("The reward code has changed since this run began.")
    run.checkpoint = rewind(run.start)
    run.progress = run.checkpoint.progress if run.checkpoint else run.progress
    if run.start.changes and not run.has_steps_left:
        raise BadInput(
            f"The run has no step left after its checkpoint at step {run.progress.step}. Raise grpo.max_num_steps."
        )
    with atomic(folder.tokenizer) as partial:
        plan.chat.tokenizer.save_pretrained(partial)
    folder.write_recipe(run.recipe)
    folder.write_manifest(_manifest(run, plan))
    run.tracker = Tracker(folder, run.recipe.logger.mlflow.tracking_uri)
    _announce(run, plan)


def _manifest(run: Run, plan: Plan) -> Manifest:
    start = run.start
    manifest = Manifest(
        run_id=run.folder.path.name,
        name=recipe_label(run.name),
        host=socket.gethostname(),
        hardware=plan.hardware,
        precision=plan.model.precision,
        backend=plan.layout.backend,
        versions={name: package.version for name in _PACKAGES for package in distributions(name=name)},
        datasets=run.checked.datasets.reports,
        reward_hashes=run.checked.environments.code_hashes,
        parent=start.source.manifest.run_id if start.source else None,
        first_step=run.progress.step + 1,
        prefect_run_id=str(flow_run.id),
        prefect_url=scrub(url) if (url := url_for("flow-run", obj_id=flow_run.id)) else None,
    )
    if start.is_new:
        return manifest
    kept = run.folder.manifest.model_dump(include={"run_id", "name", "created", "parent", "first_step"})
    return manifest.model_copy(update=kept)


def _announce(run: Run, plan: Plan) -> None:
    model, source, step = run.recipe.policy.model_name, run.start.source, run.progress.step
    say(f"Run {run.folder.path.name}: {model}, {plan.model.precision}, {plan.layout.backend} generator")
    if source and run.start.changes:
        say(f"It goes on from step {step} of {source.path.name}, with another {', '.join(run.start.changes)}.")
    elif source:
        say(f"Resuming after step {step}." if run.checkpoint else "There is no checkpoint, so it starts again.")
    for report in run.checked.datasets.reports:
        say(report.summary())
    for warning in run.checked.warnings:
        warn(warning)
