"""Decides where a run starts from, and whether a resumed run is still the same run."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from rl_core.config.base import changed_keys, flatten
from rl_core.config.loading import load_recipe
from rl_core.config.meaning import OnResume
from rl_core.config.recipe import Recipe, on_resume
from rl_core.config.secrets import HIDDEN
from rl_core.data.report import DatasetReport
from rl_core.errors import BadInput
from rl_core.store.checkpoints import Checkpoint
from rl_core.store.folder import RunFolder, new_id, new_run, stored_settings
from rl_core.system.files import atomic, remove_partials


@dataclass(frozen=True)
class ResumePlan:
    """The folder that a run writes to, and the run that it resumes, if any."""

    folder: RunFolder
    source: RunFolder | None = None
    """The run that is resumed. It is `folder` unless settings have changed."""
    changes: Sequence[str] = ()
    """The changed keys that make this a new run."""

    @property
    def is_new(self) -> bool:
        return self.source is not self.folder


def recipe_for(name: str | None, overrides: Sequence[str], resumed: RunFolder | None) -> Recipe:
    """Loads the named recipe, or else the one that the resumed run stored."""
    if name:
        return load_recipe(name, overrides)
    if resumed is None:
        raise BadInput("Name a recipe, or a run to resume.")
    recipe = load_recipe(resumed.settings, overrides)
    for key, value in flatten(recipe.model_dump()).items():
        if HIDDEN in str(value) and "template" not in key:  # A template may have asterisks of its own.
            raise BadInput(f"The run did not store the credential in {key}. Name the recipe again, or set that key.")
    return recipe


def plan_changes(recipe: Recipe, resumed: RunFolder) -> list[str]:
    """Returns the changed keys that make the resumed run a new run. It refuses keys that cannot change at all."""
    stored_recipe = Recipe.model_validate(resumed.settings)  # This fills in keys that are newer than the run.
    changed = changed_keys(stored_settings(stored_recipe), stored_settings(recipe))
    changes = [key for key in changed if on_resume(key) is not OnResume.SAME_RUN]
    fixed = [key for key in changes if on_resume(key) is OnResume.FIXED]
    if fixed:
        raise BadInput(f"{', '.join(fixed)} cannot change when a run is resumed. Start a new run.")
    if not resumed.checkpoints.all() and (changes or resumed.status == "finished"):
        raise BadInput(f"The run {resumed.path.name} has no checkpoint to go on from. See checkpointing.enabled.")
    return changes


def choose_start(recipe: Recipe, resumed: RunFolder | None) -> ResumePlan:
    """Chooses the run's folder: the resumed run's if it is still the same run, and otherwise a new one."""
    changes = plan_changes(recipe, resumed) if resumed else []
    folder = resumed if resumed and not changes else new_run()
    return ResumePlan(folder, resumed, changes)


def check_same_data(resumed: RunFolder, datasets: Sequence[DatasetReport]) -> None:
    """Refuses to resume a run if the content or the order of its training sets has changed."""
    old = [_fingerprint(dataset) for dataset in resumed.manifest.datasets if dataset.split == "train"]
    training_sets = [dataset for dataset in datasets if dataset.split == "train"]
    new = [_fingerprint(dataset) for dataset in training_sets]
    if old != new:
        changed = [dataset.source for dataset in training_sets if _fingerprint(dataset) not in old]
        raise BadInput(
            f"The training data has changed ({', '.join(changed) or 'its list of datasets'}), so the position of the "
            f"run {resumed.path.name} in it means nothing. Restore the data, or start anew from the exported model."
        )


def prompts_have_changed(resumed: RunFolder, datasets: Sequence[DatasetReport]) -> bool:
    """Tells whether the same rows now give other prompts, as after an edit to a prompt file or an upgrade."""
    old, new = (
        [dataset.prompt_tokens for dataset in reports if dataset.split == "train"]
        for reports in (resumed.manifest.datasets, datasets)
    )
    return old != new


def _fingerprint(dataset: DatasetReport) -> tuple[str, int]:
    return dataset.content_hash, dataset.rows


def rewind(start: ResumePlan) -> Checkpoint | None:
    """Brings the run's folder to the state of the latest checkpoint, and returns that checkpoint.

    A new run gets a copy of the resumed run's checkpoint. A run that continues undoes the steps after its checkpoint.
    """
    folder = start.folder
    checkpoints = start.source.checkpoints.all() if start.source else []
    latest = checkpoints[-1] if checkpoints else None
    if start.is_new and latest:
        with atomic(folder.checkpoints.folder / latest.path.name) as partial:
            shutil.copytree(latest.path, partial, copy_function=_link_or_copy)
    elif not start.is_new:
        step = latest.progress.step if latest else -1
        remove_partials(folder.path)
        undone = folder.path / "undone" / new_id()
        folder.ledger.set_aside_after(step, undone)
        folder.validation.set_aside_after(step, undone / "validation")
        folder.journal.forget_after(step)
    return folder.checkpoints.all()[-1] if latest else None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
