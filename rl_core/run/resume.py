"""Where a run starts from, and whether it is the same run as before."""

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
    folder: RunFolder
    source: RunFolder | None = None
    """The run that is resumed. It is `folder` unless settings have changed."""
    changes: Sequence[str] = ()

    @property
    def is_new(self) -> bool:
        return self.source is not self.folder


def recipe_for(name: str | None, overrides: Sequence[str], resumed: RunFolder | None) -> Recipe:
    if name:
        return load_recipe(name, overrides)
    if resumed is None:
        raise BadInput("Name a recipe, or a run to resume.")
    recipe = load_recipe(resumed.settings, overrides)
    if hidden := [
        key for key, value in flatten(recipe.model_dump()).items() if HIDDEN in str(value) and "template" not in key
    ]:
        raise BadInput(f"The run did not store the credential in {hidden[0]}. Name the recipe again, or set that key.")
    return recipe


def plan_changes(recipe: Recipe, resumed: RunFolder) -> list[str]:
    """The changed settings that make it another run. Those that cannot change at all are refused."""
    stored = stored_settings(Recipe.model_validate(resumed.settings))  # fills in keys that are newer than the run
    changes = [key for key in changed_keys(stored, stored_settings(recipe)) if on_resume(key) is not OnResume.SAME_RUN]
    if fixed := [key for key in changes if on_resume(key) is OnResume.FIXED]:
        raise BadInput(f"{', '.join(fixed)} cannot change when a run is resumed. Start a new run.")
    if not resumed.checkpoints.all() and (changes or resumed.status == "finished"):
        raise BadInput(f"The run {resumed.path.name} has no checkpoint to go on from. See checkpointing.enabled.")
    return changes


def choose_start(recipe: Recipe, resumed: RunFolder | None) -> ResumePlan:
    changes = plan_changes(recipe, resumed) if resumed else []
    return ResumePlan(resumed if resumed and not changes else new_run(), resumed, changes)


def check_same_data(resumed: RunFolder, datasets: Sequence[DatasetReport]) -> None:
    old, new = (
        [(d.content_hash, d.rows) for d in reports if d.split == "train"]
        for reports in (resumed.manifest.datasets, datasets)
    )
    if old != new:
        changed = [d.source for d in datasets if d.split == "train" and (d.content_hash, d.rows) not in old]
        raise BadInput(
            f"The training data has changed ({', '.join(changed) or 'its list of datasets'}), so the position of the "
            f"run {resumed.path.name} in it means nothing. Restore the data, or start anew from the exported model."
        )


def rewind(start: ResumePlan) -> Checkpoint | None:
    """Brings the folder to the state of its latest checkpoint, and returns that."""
    folder = start.folder
    checkpoints = start.source.checkpoints.all() if start.source else []
    if start.is_new and checkpoints:
        with atomic(folder.checkpoints.folder / checkpoints[-1].path.name) as partial:
            shutil.copytree(checkpoints[-1].path, partial, copy_function=_link_or_copy)
    elif not start.is_new:
        step = checkpoints[-1].progress.step if checkpoints else -1
        remove_partials(folder.path)
        folder.ledger.set_aside_after(step, folder.path / "undone" / new_id())
        folder.journal.forget_after(step)
    return folder.checkpoints.all()[-1] if checkpoints else None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
