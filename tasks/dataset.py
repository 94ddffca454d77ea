"""The preflight, which prepares the data, and the start of the run's record once the preflight has passed."""

import socket
from contextlib import closing
from importlib.metadata import distributions
from uuid import UUID

from prefect import get_client, task
from prefect.runtime import flow_run
from prefect.utilities.urls import url_for

from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.project import commit_of
from rl_core.config.loading import recipe_label
from rl_core.config.references import variable_digests
from rl_core.config.secrets import scrub
from rl_core.envs.registry import is_grader_version
from rl_core.errors import BadInput
from rl_core.run.lineage.models import origins_of_models
from rl_core.run.pins import check_same_model, frozen_versions, local_fingerprint, schedule_length, schedule_warnings
from rl_core.run.preflight import preflight
from rl_core.run.prepared import PreparedData
from rl_core.run.resume import ResumePlan, has_other_data, prompts_have_changed, rewind
from rl_core.store.checkpoints import Checkpoint, Progress
from rl_core.store.manifest import REHEARSAL_TAG, Manifest
from rl_core.system.files import atomic
from rl_core.system.machine import Places
from tasks.runtime.messages import say, warn
from tasks.runtime.options import RUN_ONCE
from tasks.runtime.run import Run, RunRequest

_PACKAGES = ("winnow-rl", "torch", "megatron-core", "transformers", "vllm", "prefect", "mlflow")


@task(**RUN_ONCE)
def prepare_dataset(run: Run, request: RunRequest) -> PreparedData:
    """Reads, checks and tokenises the data, starts the environments, and tries the rewards and the gates."""
    loop = run.cleanup.enter_context(closing(EventLoop()))
    checked = preflight(run.recipe, loop, run.folder.logs, resuming=request.resume.source is not None)
    return PreparedData(run.recipe, checked, loop)


@task(**RUN_ONCE)
def record_run_start(run: Run, request: RunRequest) -> Checkpoint | None:
    """Writes the run's recipe and manifest, and starts tracking it. Returns the checkpoint that it resumes from."""
    from rl_core.model.portable import write_tokenizer  # It loads transformers.

    data = run.data
    resume = request.resume
    other_data = has_other_data(resume, data.datasets.reports)
    if resume.source:
        check_same_model(resume.source, data.plan.model, run.recipe)
        recorded = resume.source.manifest.reward_hashes
        for name, version in data.environments.code_versions.items():
            earlier = recorded.get(name, version)
            if is_grader_version(version) and is_grader_version(earlier) and earlier != version:
                warn(f"The built-in grader of env.{name} has changed since this run began.")
        if not resume.is_new and prompts_have_changed(resume.source, data.datasets.reports):
            warn("The data is the same, but its prompts now have other lengths. A held-out split may differ too.")
    checkpoint = rewind(resume, other_data=other_data)
    progress = checkpoint.progress if checkpoint else Progress()
    earlier_steps = resume.source.manifest.steps_on_other_data if resume.source else 0
    steps_on_other_data = progress.step if other_data else earlier_steps
    data.prompts.begin_after(steps_on_other_data)
    if resume.source and resume.is_new and not data.prompts.has_step_after(progress.step, progress.used):
        raise BadInput(
            f"The run has no step left after its checkpoint at step {progress.step}. "
            f"Raise {run.recipe.course.key}.max_num_steps."
        )
    manifest = _manifest(request, data, progress, steps_on_other_data)
    with atomic(run.folder.tokenizer) as partial:
        write_tokenizer(data.plan.chat.tokenizer, data.plan.tokenizer_source.folder, partial)
    run.folder.code.write(data.environments.sources | data.environments.gates.sources)
    run.folder.write_recipe(request.recipe)
    run.folder.write_manifest(manifest)
    run.tracker.start()
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(UUID(str(flow_run.id)), request.run_name)
    _announce(run, resume, data, checkpoint)
    for warning in schedule_warnings(run.recipe, data.prompts.total_steps, manifest.schedule_updates or 0):
        warn(warning)
    return checkpoint


def _manifest(request: RunRequest, data: PreparedData, progress: Progress, steps_on_other_data: int) -> Manifest:
    resume = request.resume
    prefect_url = url_for("flow-run", obj_id=flow_run.id)
    manifest = Manifest(
        run_id=resume.folder.path.name,
        name=recipe_label(request.recipe_name),
        run_name=request.run_name,
        project_commit=commit_of(Places().project),
        slurm_job=request.slurm_job,
        host=socket.gethostname(),
        hardware=data.plan.hardware,
        precision=data.plan.model.precision,
        backend=data.plan.layout.backend,
        versions={name: package.version for name in _PACKAGES for package in distributions(name=name)},
        datasets=data.datasets.reports,
        reward_hashes=data.environments.code_versions,
        gate_hashes=data.environments.gates.hashes,
        variable_digests=variable_digests(request.recipe),
        model_commit=data.plan.model.repository.commit,
        tokenizer_commit=data.plan.tokenizer_source.commit,
        model_fingerprint=local_fingerprint(data.plan.model, request.recipe),
        frozen_versions=frozen_versions(data.plan.model),
        total_steps=data.prompts.total_steps,
        schedule_updates=schedule_length(request.recipe, data.datasets, resume),
        parent=resume.source.manifest.run_id if resume.source else None,
        models_from=origins_of_models(request.recipe),
        steps_on_other_data=steps_on_other_data,
        rehearsal=REHEARSAL_TAG in request.recipe.logger.mlflow.tags,
        first_step=progress.step + 1,
        prefect_run_id=str(flow_run.id),
        prefect_url=scrub(prefect_url) if prefect_url else None,
    )
    if resume.is_new:
        return manifest
    identity = resume.folder.manifest.model_dump(include={"run_id", "name", "created", "parent", "first_step"})
    return manifest.model_copy(update=identity)


def _announce(run: Run, resume: ResumePlan, data: PreparedData, checkpoint: Checkpoint | None) -> None:
    model_name = run.recipe.policy.model_name
    method = f"{data.plan.layout.backend} generator" if run.recipe.generates else run.recipe.course.key.upper()
    say(f"Run {run.folder.path.name}: {model_name}, {method}")
    say(f"Its name is {run.folder.manifest.run_name}")
    if resume.source and checkpoint and resume.is_new:
        changes = f", with another {', '.join(resume.changes)}" if resume.changes else ""
        say(f"It goes on from step {checkpoint.progress.step} of {resume.source.path.name}{changes}.")
        if not checkpoint.progress.position:
            say("Its data is not its parent's, so it begins at the start of the data.")
    elif checkpoint:
        say(f"Resuming after step {checkpoint.progress.step}.")
    elif resume.source:
        say("There is no checkpoint, so it starts again.")
    for report in data.datasets.reports:
        say(report.summary())
    for warning in data.warnings:
        warn(warning)
