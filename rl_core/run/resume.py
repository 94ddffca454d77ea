"""Decides where a run starts from, and whether a resumed run is still the same run."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from rl_core.analysis.best import resolve_step
from rl_core.cluster import slurm
from rl_core.cluster.event_loop import EventLoop
from rl_core.config.base import changed_keys, flatten
from rl_core.config.loading import load_recipe
from rl_core.config.meaning import OnResume
from rl_core.config.recipe import Recipe, on_resume
from rl_core.config.references import REFERENCE, variable_digests
from rl_core.config.secrets import HIDDEN, redact
from rl_core.data.prepare import prompt_files_hash
from rl_core.data.report import DatasetReport
from rl_core.envs.registry import is_grader_version, start_environments
from rl_core.errors import BadInput
from rl_core.run.lineage.models import with_models_of_runs
from rl_core.run.lineage.replies import with_ids_of_runs
from rl_core.store.checkpoints import Checkpoint
from rl_core.store.folder import RunFolder, all_runs, new_id, new_run
from rl_core.store.manifest import NESTING_TAG, STAGE_TAG, STAGES_TAG, TRIAL_TAG
from rl_core.store.migrations import is_same_code, rules_of
from rl_core.system.files import remove_partials, share
from rl_core.system.machine import home

_IDENTITY_TAGS = (TRIAL_TAG, STAGES_TAG, STAGE_TAG, NESTING_TAG, "winnow.arm")
_BRANCH_ADVICE = "To go on with other data, start a branch with --step."


@dataclass(frozen=True)
class ResumePlan:
    """The folder that a run writes to, and the run that it resumes, if any."""

    folder: RunFolder
    source: RunFolder | None = None
    """The run that is resumed. It is `folder` unless something has changed."""
    changes: Sequence[str] = ()
    """The changed keys, code and prompt files that make this a new run."""
    branch_step: int | None = None
    """The step from whose checkpoint a branch starts. With None, the run goes on from the latest checkpoint."""

    @property
    def is_new(self) -> bool:
        return self.source is not self.folder

    @property
    def is_branch(self) -> bool:
        return self.branch_step is not None


def recipe_for(
    name: str | None,
    overrides: Sequence[str],
    resumed: RunFolder | None,
    *,
    branching: bool = False,
    again: bool = False,
) -> Recipe:
    """Loads the named recipe, or else the one that the resumed run stored. A resumed run keeps its rules.

    `again` says that these very arguments began the resumed run, as after a requeue.
    """
    if name:
        return _with_runs(load_recipe(name, overrides, rules_of(resumed.settings) if resumed else None), resumed)
    if resumed is None:
        raise BadInput("Name a recipe, or a run to resume.")
    recipe = load_recipe(_without_identity(resumed.settings) if branching else resumed.settings, overrides)
    for key, value in flatten(recipe.model_dump()).items():
        if "template" in key or key.startswith("logger.mlflow.tags."):  # A template may have asterisks of its own.
            continue
        if reference := REFERENCE.search(str(value)):
            raise BadInput(f"The run did not store the credential in {key}. Set {reference[1]}, or set that key.")
        if HIDDEN in str(value):
            raise BadInput(f"The run did not store the credential in {key}. Name the recipe again, or set that key.")
    return _with_runs(recipe, resumed if again else None)


def _with_runs(recipe: Recipe, begun: RunFolder | None) -> Recipe:
    return with_ids_of_runs(with_models_of_runs(recipe, begun), begun)


def _without_identity(settings: dict[str, Any]) -> dict[str, Any]:
    """A branch takes neither its parent's name, nor its place in an experiment or among stages."""
    mlflow = settings["logger"]["mlflow"]
    mlflow["run_name"] = None
    mlflow["tags"] = {tag: value for tag, value in mlflow["tags"].items() if tag not in _IDENTITY_TAGS}
    return settings


def branch_step_of(resumed: RunFolder | None, step: int | str | None) -> int | None:
    """Resolves `--step`, and refuses a step that has no checkpoint."""
    if step is None:
        return None
    if resumed is None:
        raise BadInput("A step names a checkpoint of the run to resume, so name that run too.")
    number = resolve_step(resumed, step)
    saved = [checkpoint.progress.step for checkpoint in resumed.checkpoints.all()]
    if number not in saved:
        kept = f"only those of the steps {', '.join(map(str, saved))}" if saved else "none at all"
        raise BadInput(
            f"The run {resumed.path.name} has no checkpoint of step {number}, and {kept}. "
            "checkpointing.save_period and keep_top_k say which are kept."
        )
    return number


def requeued_run(slurm_job: str | None) -> RunFolder | None:
    """Finds the run that this Slurm job had begun before it was requeued."""
    if not slurm.was_requeued():
        return None
    return next((run for run in reversed(all_runs()) if run.manifest.slurm_job == slurm_job), None)


def changed_settings(recipe: Recipe, resumed: RunFolder) -> list[str]:
    """Returns the changed keys with which the resumed run would not be the same run."""
    stored_recipe = load_recipe(resumed.settings)  # This fills in keys that are newer than the run.
    changed = changed_keys(*(redact(each.model_dump(mode="json")) for each in (stored_recipe, recipe)))
    digests = resumed.manifest.variable_digests  # The stored recipe has taken the variables as they are now.
    changed += [key for key, now in variable_digests(recipe).items() if digests.get(key, now) != now]
    return [key for key in dict.fromkeys(changed) if on_resume(key) is not OnResume.SAME_RUN]


def plan_changes(recipe: Recipe, resumed: RunFolder, *, branching: bool = False) -> list[str]:
    """Returns the changed keys that make the resumed run a new run. It refuses keys that cannot change at all.

    Only a branch may change its data.
    """
    changes = changed_settings(recipe, resumed)
    fixed = [key for key in changes if on_resume(key) is OnResume.FIXED]
    if of_model := [key for key in fixed if not key.startswith("data.")]:
        raise BadInput(f"{', '.join(of_model)} cannot change when a run is resumed. Start a new run.")
    if fixed and not branching:
        raise BadInput(f"{', '.join(fixed)} cannot change when a run is resumed. {_BRANCH_ADVICE}")
    if not resumed.checkpoints.all() and (changes or resumed.status == "finished"):
        raise BadInput(f"The run {resumed.path.name} has no checkpoint to go on from. See checkpointing.enabled.")
    return changes


def choose_start(recipe: Recipe, resumed: RunFolder | None, branch_step: int | None = None) -> ResumePlan:
    """Chooses the run's folder: the resumed run's if it is still the same run, and otherwise a new one."""
    branching = branch_step is not None
    changes = plan_changes(recipe, resumed, branching=branching) if resumed else []
    if resumed and not changes and resumed.checkpoints.all():  # Without a checkpoint, it starts again anyway.
        changes = [*_edited_code(recipe, resumed), *_edited_prompt_files(recipe, resumed)]
    folder = resumed if resumed and not (changes or branching) else new_run()
    return ResumePlan(folder, resumed, changes, branch_step)


def _edited_code(recipe: Recipe, resumed: RunFolder) -> Iterator[str]:
    """Names the user's rewards, tools and enabled gates whose files have changed since the run began."""
    if not (recipe.env.custom or recipe.course.gates):
        return
    with closing(EventLoop()) as loop:
        environments = loop.enter(start_environments(recipe, home() / "logs", gym=False))
    manifest = resumed.manifest
    for name, current in environments.code_versions.items():
        if not is_grader_version(current) and not is_same_code(manifest.reward_hashes.get(name), current):
            yield f"code of env.{name}"
    for name, current in environments.gates.hashes.items():
        if recipe.course.gates[name].enabled and not is_same_code(manifest.gate_hashes.get(name), current):
            yield f"code of {recipe.course.key}.gates.{name}"


def _edited_prompt_files(recipe: Recipe, resumed: RunFolder) -> Iterator[str]:
    reports = [report for report in resumed.manifest.datasets if report.split == "train"]
    for dataset, report in zip(recipe.data.train, reports, strict=False):
        if report.prompt_files_hash and report.prompt_files_hash != prompt_files_hash(dataset):
            yield f"prompt file of {report.name}"


def has_other_data(start: ResumePlan, datasets: Sequence[DatasetReport]) -> bool:
    """Tells whether the content or the order of the training sets has changed. It refuses that except in a branch."""
    if start.source is None:
        return False
    old = [dataset for dataset in start.source.manifest.datasets if dataset.split == "train"]
    new = [dataset for dataset in datasets if dataset.split == "train"]
    changed = [after.source for before, after in zip(old, new, strict=False) if not _has_same_rows(before, after)]
    if not changed and len(old) == len(new):
        return any(on_resume(key) is OnResume.FIXED for key in start.changes)
    if not start.is_branch:
        raise BadInput(
            f"The training data has changed ({', '.join(changed) or 'its list of datasets'}), so the position of the "
            f"run {start.source.path.name} in it means nothing. Restore the data, with any validation set that takes "
            f"rows from it. {_BRANCH_ADVICE}"
        )
    return True


def _has_same_rows(before: DatasetReport, after: DatasetReport) -> bool:
    is_same_file = (before.content_hash, before.rows) == (after.content_hash, after.rows)
    has_same_images = before.image_files_hash == after.image_files_hash
    return is_same_file and has_same_images and before.rows_hash in (None, after.rows_hash)


def prompts_have_changed(resumed: RunFolder, datasets: Sequence[DatasetReport]) -> bool:
    """Tells whether the same rows now give other prompts, as they may after an upgrade."""
    old, new = (
        [dataset.prompt_tokens for dataset in reports if dataset.split == "train"]
        for reports in (resumed.manifest.datasets, datasets)
    )
    return old != new


def rewind(start: ResumePlan, *, other_data: bool = False) -> Checkpoint | None:
    """Brings the run's folder to the state of the checkpoint from which it starts, and returns that checkpoint.

    A new run gets a copy of the resumed run's checkpoint. A run that continues undoes the steps after its checkpoint.
    """
    folder = start.folder
    checkpoints = start.source.checkpoints.all() if start.source else []
    if start.is_branch:
        checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.progress.step == start.branch_step]
        if not checkpoints:
            raise BadInput(f"The checkpoint of step {start.branch_step} has just been removed by its run.")
    latest = checkpoints[-1] if checkpoints else None
    if latest:
        from rl_core.trainer.state.checkpoint_checks import check_intact  # It loads torch.

        check_intact(latest.trainer_folder)
    if start.is_new and latest:
        share(latest.path, folder.checkpoints.folder / latest.path.name)
        (copy,) = folder.checkpoints.all()
        copy.set_score(None)  # It was measured under other settings.
        if other_data:
            copy.forget_data()
    elif not start.is_new:
        _keep_final_weights(folder)
        step = latest.progress.step if latest else -1
        remove_partials(folder.path)
        undone = folder.path / "undone" / new_id()
        folder.ledger.set_aside_after(step, undone)
        folder.validation.set_aside_after(step, undone / "validation")
        folder.regraded.set_aside_after(step, undone / "regraded")  # Other samples will get the same ids.
        folder.journal.forget_after(step)
    return folder.checkpoints.all()[-1] if latest else None


def _keep_final_weights(run: RunFolder) -> None:
    """Keeps a finished run's weights, because it will write others in their place."""
    if run.manifest.status != "finished":
        return
    for final in (run.final, run.final_adapter):
        if final.exists():
            share(final, run.earlier_finals / f"step-{run.last_step:06}" / final.name)
